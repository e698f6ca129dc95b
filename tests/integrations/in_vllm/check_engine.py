"""vLLM's engine over fatattn's CPU tier, against transformers in float64."""

import gc

import cpu_platform  # noqa: F401
import pytest
import torch
import transformers
from vllm import LLM, SamplingParams

import fatattn

SIZES = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "max_position_embeddings": 512,
}
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
CHUNKS = {"attention_chunk_size": 64, "no_rope_layers": [1, 0]}
MODELS = {
    "llama": ("llama", SIZES | {"head_dim": 64}),
    "narrow": ("llama", SIZES | {"head_dim": 48}),
    "gemma2": (
        "gemma2",
        SIZES | {"head_dim": 32, "sliding_window": 24, "attn_logit_softcapping": 0.5},
    ),
    "llama4": (
        "llama4_text",
        SIZES
        | CHUNKS
        | {"head_dim": 32, "intermediate_size_mlp": 128, "interleave_moe_layer_step": 9},
    ),
    "bloom": (
        "bloom",
        {"vocab_size": 300, "hidden_size": 128, "n_head": 4, "initializer_range": 0.1},
    ),
    "deepseek": (
        "deepseek_v3",
        SIZES | LATENT | {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2},
    ),
}


@pytest.fixture(autouse=True)
def ended_engines():
    """An engine that is collected during the next one's start would take its process groups."""
    gc.collect()


def start(folder, model, backend="FATATTN", **settings):
    torch.manual_seed(0)
    family, sizes = MODELS[model]
    config = transformers.AutoConfig.for_model(family, **sizes)
    reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    reference.save_pretrained(folder)
    if family == "bloom":  # vLLM takes the exact function, where transformers approximates it
        for layer in reference.transformer.h:
            layer.mlp.gelu_impl = torch.nn.GELU()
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
    return LLM(str(folder), **usual | settings), reference.double().eval()


def largest_error(engine, reference):
    """In the log-probabilities of the tokens that the engine chose."""
    shared = torch.randint(3, 300, [100]).tolist()
    prompts = [
        shared * (index % 2) + torch.randint(3, 300, [length]).tolist()
        for index, length in enumerate([1, 7, 370, 150, 33, 5, 90, 160, 17])
    ]
    settings = [
        SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=0)
        for count in range(4, 4 + len(prompts))
    ]
    results = engine.generate([{"prompt_token_ids": tokens} for tokens in prompts], settings)
    assert sum(result.num_cached_tokens for result in results) > 0
    errors = []
    for prompt, result in zip(prompts, results, strict=True):
        (new,) = result.outputs
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + list(new.token_ids)])).logits[0]
        steps = zip(logits[len(prompt) - 1 : -1], new.token_ids, new.logprobs, strict=True)
        errors += [abs(row.log_softmax(-1)[id] - given[id].logprob) for row, id, given in steps]
    assert len(errors) == 72
    return max(errors)


def run(folder, model, **settings):
    engine, reference = start(folder, model, **settings)
    with fatattn.call_log() as log:
        error = largest_error(engine, reference)
    return error, log.rows


@pytest.mark.parametrize("model", ["llama", "gemma2", "llama4", "bloom"])
def test_a_model_gives_the_log_probabilities_of_transformers(tmp_path, model):
    error, rows = run(tmp_path, model)
    assert error < 1e-4 and {row["operation"] for row in rows} == {"append_kv", "attention"}


def test_deepseek_needs_one_flag_too(tmp_path):
    error, rows = run(tmp_path, "deepseek", backend="FATATTN_MLA")
    assert error < 1e-4 and {row["operation"] for row in rows} == {"append_kv", "attention", "mla"}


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
        ("deepseek", {"backend": "FATATTN_MLA", "kv_cache_dtype": "q8_0"}, "kv_cache_dtype not"),
    ],
)
def test_what_it_cannot_do_stops_the_start(tmp_path, model, settings, words):
    with pytest.raises((ValueError, fatattn.UnsupportedError), match=words):
        start(tmp_path, model, **settings)
