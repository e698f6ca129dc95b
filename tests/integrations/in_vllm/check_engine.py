"""vLLM's engine over fatattn's CPU tier, against transformers in float64."""

import gc

import cpu_platform  # noqa: F401
import latent_stand_ins  # noqa: F401
import pytest
from vllm import LLM, SamplingParams

import fatattn
from small_models import prompts_with_a_shared_start, saved_model, worst_log_probability


@pytest.fixture(autouse=True)
def ended_engines():
    """An engine that is collected during the next one's start would take its process groups."""
    gc.collect()


def start(folder, model, backend="FATATTN", **settings):
    reference = saved_model(folder, model)
    usual = {
        "attention_backend": backend,
        "block_size": 32,
        "compilation_config": {"mode": 0, "custom_ops": ["none"]},
        "distributed_executor_backend": "uni",
        "dtype": "float32",
        "enable_prefix_caching": True,
        "enforce_eager": True,
        "gpu_memory_utilization": 0.1,
        "kernel_config": {
            "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]}
        },
        "kv_cache_memory_bytes": 1 << 25,
        "max_model_len": 512,
        "max_num_batched_tokens": 200,
        "max_num_seqs": 4,
        "skip_tokenizer_init": True,
    }
    return LLM(str(folder), **usual | settings), reference


def largest_error(engine, reference):
    """In the log-probabilities of the tokens that the engine chose."""
    prompts, counts = prompts_with_a_shared_start()
    settings = [
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
        for count in counts
    ]
    results = engine.generate([{"prompt_token_ids": tokens} for tokens in prompts], settings)
    assert sum(result.num_cached_tokens for result in results) > 0
    chosen = [
        [(id, given[id].logprob) for id, given in zip(new.token_ids, new.logprobs, strict=True)]
        for (new,) in (result.outputs for result in results)
    ]
    return worst_log_probability(reference, prompts, chosen)


def run(folder, model, **settings):
    engine, reference = start(folder, model, **settings)
    with fatattn.call_log() as log:
        error = largest_error(engine, reference)
    return error, log.rows


@pytest.mark.parametrize("model", ["llama", "gemma2", "llama4", "bloom"])
def test_a_model_gives_the_log_probabilities_of_transformers(tmp_path, model):
    error, rows = run(tmp_path, model)
    assert error < 1e-4 and {row["operation"] for row in rows} == {"append_kv", "attention"}


LATENT_CACHES = [("auto", 0, 1e-4), ("fp8", 0.01, 0.3), ("fp8_ds_mla", 0.01, 0.3)]


@pytest.mark.parametrize(("name", "least", "most"), LATENT_CACHES)
def test_deepseek_needs_one_flag_too(tmp_path, name, least, most):
    error, rows = run(tmp_path, "deepseek", backend="FATATTN_MLA", kv_cache_dtype=name)
    assert least < error < most
    assert {row["operation"] for row in rows} == {"append_latent", "attention", "mla"}


@pytest.mark.parametrize(("name", "least", "most"), LATENT_CACHES)
def test_sparse_attention_sees_the_listed_keys(tmp_path, name, least, most):
    settings = {"backend": "FATATTN_MLA_SPARSE", "block_size": 64, "kv_cache_dtype": name}
    error, rows = run(tmp_path, "sparse", **settings)
    assert least < error < most
    assert {row["operation"] for row in rows} == {"append_latent", "sparse_mla"}


@pytest.mark.parametrize(
    ("name", "most", "row_bytes"), [("fp8", 0.3, 128), ("q8_0", 0.05, 136), ("q4_0", 0.9, 72)]
)
def test_a_quantized_cache_is_small_and_close(tmp_path, name, most, row_bytes):
    engine, reference = start(tmp_path, "llama", kv_cache_dtype=name)
    error = largest_error(engine, reference)
    assert most / 10 < error < most
    pages = engine.llm_engine.vllm_config.cache_config.num_gpu_blocks
    assert pages == (1 << 25) // (2 * 2 * 32 * row_bytes)


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("narrow", {"kv_cache_dtype": "q4_0"}, "multiples of 32"),
        ("llama", {"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ("llama", {"block_size": 8}, "block_size not supported"),
        ("deepseek", {}, "MLA not supported"),
        ("sparse", {"backend": "FATATTN_MLA"}, "sparse not supported"),
        ("deepseek", {"backend": "FATATTN_MLA", "kv_cache_dtype": "q8_0"}, "kv_cache_dtype not"),
    ],
)
def test_what_it_cannot_do_stops_the_start(tmp_path, model, settings, words):
    with pytest.raises((ValueError, fatattn.UnsupportedError), match=words):
        start(tmp_path, model, **settings)
