"""SGLang's engine over fatattn's CPU tier, against transformers in float64."""

import argparse
import multiprocessing
from contextlib import contextmanager
from copy import copy

import cpu_engine  # noqa: F401
import pytest
import speculation
import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from fatattn.integrations.sglang import _backend, _limits
from fatattn.integrations.sglang._backend import Backend
from small_models import prompts_with_a_shared_start, saved_model, worst_log_probability

USUAL = {
    "attention_backend": "fatattn",
    "chunked_prefill_size": 208,
    "context_length": 512,
    "device": "cpu",
    "dtype": "float32",
    "grammar_backend": "none",
    "log_level": "warning",
    "max_running_requests": 4,
    "max_total_tokens": 4096,
    "page_size": 16,
    "skip_tokenizer_init": True,
}


def carry_on(*_):
    """SGLang's own handler would end this process along with a scheduler that fails."""


@pytest.fixture(autouse=True)
def no_leftovers():
    """A start that fails leaves its detokenizer running."""
    yield
    for child in multiprocessing.active_children():
        child.kill()


@contextmanager
def started(folder, model, **settings):
    reference = saved_model(folder, model)
    with Engine(
        model_path=str(folder), custom_sigquit_handler=carry_on, **USUAL | settings
    ) as engine:
        yield engine, reference


def before_the_back_end(monkeypatch, change):
    """The scheduler, which inherits this, calls `change(runner, layer)` for each layer."""
    create = Backend.__init__

    def changing(backend, runner):
        for layer in runner.model.model.layers:
            change(runner, layer.self_attn.attn)
        create(backend, runner)

    monkeypatch.setattr(Backend, "__init__", changing)


def largest_error(folder, model, **options):
    with started(folder, model, **options) as (engine, reference):
        prompts, counts = prompts_with_a_shared_start()
        settings = [{"temperature": 0, "max_new_tokens": n, "ignore_eos": True} for n in counts]
        results = engine.generate(input_ids=prompts, sampling_params=settings, return_logprob=True)
    assert sum(result["meta_info"]["cached_tokens"] for result in results) > 0
    if "speculative_algorithm" in options:  # two drafts of each step are right
        steps = sum(result["meta_info"]["spec_verify_ct"] for result in results)
        assert steps == sum(-(-(count - 1) // 3) for count in counts)
    chosen = [
        [(token, value) for value, token, _ in result["meta_info"]["output_token_logprobs"]]
        for result in results
    ]
    return worst_log_probability(reference, prompts, chosen)


def test_the_command_line_knows_the_name():
    load_plugins()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    given = parser.parse_args(["--model-path", "any", "--attention-backend", "fatattn"])
    assert given.attention_backend == "fatattn"


@pytest.mark.parametrize("settings", [{"page_size": 1}, {"enable_mixed_chunk": True}], ids=str)
def test_llama_gives_the_log_probabilities_of_transformers(tmp_path, capfd, settings):
    assert largest_error(tmp_path, "llama", **settings) < 1e-4
    assert ("faster with --page-size 16" in capfd.readouterr().err) == ("page_size" in settings)


@pytest.mark.parametrize("model", ["gemma2", "sinks"])
def test_windows_have_their_own_pool_and_decode_runs_as_if_captured(tmp_path, monkeypatch, model):
    def prepare(backend, batch):
        in_capture = batch.forward_mode.is_decode()
        backend.init_forward_metadata_out_graph(batch, in_capture)
        if in_capture:  # a graph cannot read the host's lengths
            batch = copy(batch)
            batch.seq_lens_cpu = None
        backend.init_forward_metadata_in_graph(batch)
        assert backend.forward_metadata.in_window_pool

    monkeypatch.setattr(Backend, "init_forward_metadata", prepare)  # the scheduler inherits it
    assert largest_error(tmp_path, model) < 1e-4


def test_an_fp8_cache_with_scales_is_close(tmp_path, monkeypatch):
    def give_scales(_, layer):
        layer.k_scale, layer.v_scale_float = torch.tensor(0.1), 3.0

    before_the_back_end(monkeypatch, give_scales)
    assert 0.03 < largest_error(tmp_path, "llama", kv_cache_dtype="fp8_e4m3") < 0.3


NGRAM = {
    "speculative_algorithm": "NGRAM",
    "speculative_ngram_max_trie_depth": 512,
    "speculative_num_draft_tokens": 5,
}


@pytest.mark.parametrize("page_size", [1, 16])
def test_trees_of_drafts_are_verified(tmp_path, monkeypatch, page_size):
    speculation.draft_with(monkeypatch, saved_model(tmp_path, "llama"), speculation.TREE)
    breadth = {"speculative_ngram_max_bfs_breadth": 2 if page_size == 1 else 1}
    assert largest_error(tmp_path, "llama", page_size=page_size, **NGRAM, **breadth) < 1e-4


def test_trees_of_drafts_under_a_window_stop_the_start(tmp_path, capfd, monkeypatch):
    speculation.draft_with(monkeypatch, None, speculation.TREE)
    with pytest.raises(RuntimeError), started(tmp_path, "gemma2", **NGRAM, page_size=1):
        pass
    assert "lacks trees of drafts under a window" in capfd.readouterr().err


def test_chains_of_drafts_are_verified_under_a_window(tmp_path, monkeypatch):
    """As EAGLE drafts them, whose own steps need a GPU."""
    speculation.draft_with(monkeypatch, saved_model(tmp_path, "sinks"), speculation.CHAIN)
    for module in _backend, _limits:
        monkeypatch.setattr(module, "drafts_trees", lambda _: False)
    settings = {"speculative_ngram_max_bfs_breadth": 1, "disable_hybrid_swa_memory": True}
    assert largest_error(tmp_path, "sinks", **NGRAM, **settings) < 1e-4


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        ("runner", "use_mla_backend", True, "MLA"),
        ("runner", "spec_algorithm", SpeculativeAlgorithm.DFLASH, "speculation by DFLASH"),
        ("runner", "is_draft_worker", True, "draft models"),
        ("layer", "is_cross_attention", True, "cross-attention"),
        ("layer", "xai_temperature_len", 1024, "Grok's temperature"),
        ("pool", "dtype", torch.int8, "caches of torch.int8"),
    ],
)
def test_what_it_cannot_do_stops_the_start(tmp_path, capfd, monkeypatch, owner, name, value, words):
    """Asked for in earnest, each of these would stop sooner, for want of a GPU."""

    def change(runner, layer):
        owners = {"runner": runner, "layer": layer, "pool": runner.token_to_kv_pool}
        setattr(owners[owner], name, value)

    before_the_back_end(monkeypatch, change)
    with pytest.raises(RuntimeError), started(tmp_path, "llama"):
        pass
    assert f"the attention back end fatattn lacks {words}" in capfd.readouterr().err
