"""What the engine's small models do not reach, through the back end's own interface."""

import subprocess
import sys
from types import SimpleNamespace

import cpu_platform  # noqa: F401
import numpy as np
import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import fatattn
from fatattn import reference

load_general_plugins()
BACKEND = AttentionBackendEnum.FATATTN.get_class()
HEADS, KV_HEADS, DIM, PAGE = 6, 2, 64, 16
# Drafts, a prompt, and a request that only pads a graph.
QUERIES, KEYS = [4, 4, 1, 30, 0], [70, 4, 33, 30, 0]
SPARE_TOKENS = 5


@pytest.fixture
def config():
    with set_current_vllm_config(config := VllmConfig()):
        yield config


def make(**settings):
    return BACKEND.get_impl_cls()(HEADS, DIM, 0.2, KV_HEADS, **settings)


def step(impl, value_dim=DIM, causal=True, scales=None):
    """Writes every key through the back end, and gives its result with each request's inputs."""
    torch.manual_seed(0)
    pages = 5 * len(KEYS)
    table = torch.randperm(pages, dtype=torch.int32).view(len(KEYS), -1)
    positions = [torch.arange(keys) for keys in KEYS]
    slots = [row[at // PAGE] * PAGE + at % PAGE for row, at in zip(table, positions, strict=True)]
    slots = torch.cat([*slots, torch.full([SPARE_TOKENS], -1)])
    k, v = (torch.randn(len(slots), KV_HEADS, dim) for dim in (DIM, value_dim))
    cache = torch.full([pages, KV_HEADS, PAGE, DIM + value_dim], torch.nan)
    layer = None
    if scales is not None:
        cache = cache.to(torch.float8_e4m3fn)
        layer = SimpleNamespace(_k_scale=scales[0], _v_scale=scales[1])
    impl.do_kv_cache_update(layer, k, v, cache, slots)
    if scales is not None:
        k, v = (
            (x / scale[:, None]).to(cache.dtype).float() * scale[:, None]
            for x, scale in zip((k, v), scales, strict=True)
        )

    starts = torch.tensor([0, *QUERIES]).cumsum(0).int()
    q = torch.randn(sum(QUERIES) + SPARE_TOKENS, HEADS, DIM)
    batch = CommonAttentionMetadata(
        *(starts, starts, torch.tensor(KEYS).int(), len(KEYS), len(q), max(QUERIES), max(KEYS)),
        *(table, slots, causal),
    )
    built = BACKEND.get_builder_cls()(None, [], None, "cpu").build(0, batch)
    out = torch.full([len(q), HEADS, value_dim], torch.nan)
    impl.forward(layer, q, None, None, cache, built, out)
    parts = [x[:-SPARE_TOKENS].split(sizes) for x, sizes in ((q, QUERIES), (k, KEYS), (v, KEYS))]
    return zip(out[:-SPARE_TOKENS].split(QUERIES), *parts, strict=True)


def assert_right(out, *inputs, **rules):
    expected = reference.attention(*(x[None].numpy() for x in inputs), scale=0.2, **rules)[0]
    np.testing.assert_allclose(out.numpy(), expected, atol=1e-5, equal_nan=False)


def test_sinks_and_narrower_values(config):
    sinks = torch.nn.Parameter(torch.randn(HEADS) + 2, requires_grad=False)
    for request in step(make(sinks=sinks), value_dim=32):
        assert_right(*request, causal=True, sinks=sinks.numpy())


def test_a_scale_for_each_head(config):
    scales = torch.tensor([[0.01, 0.7], [3, 0.02]])
    for request in step(make(kv_cache_dtype="fp8"), scales=scales):
        assert_right(*request, causal=True)


@pytest.mark.parametrize("causal", [False, torch.tensor([True, False, True, False, True])])
def test_requests_that_are_not_causal_see_a_window_on_both_sides(config, causal):
    each = torch.as_tensor(causal).expand(len(KEYS)).tolist()
    for request, is_causal in zip(step(make(sliding_window=3), causal=causal), each, strict=True):
        assert_right(*request, window=(2, 0 if is_causal else 2))


def test_an_unknown_argument_is_refused(config):
    with pytest.raises(fatattn.UnsupportedError, match="FATATTN lacks dual_chunk_attention_config"):
        make(dual_chunk_attention_config={})


def test_batch_invariance_needs_whole_prompts(config, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    scheduler, cache = config.scheduler_config, config.cache_config
    for cuts in (True, False), (False, True):
        scheduler.enable_chunked_prefill, cache.enable_prefix_caching = cuts
        with pytest.raises(fatattn.UnsupportedError, match="--no-enable-chunked-prefill"):
            make()
    cache.enable_prefix_caching = False
    given = []
    monkeypatch.setattr(fatattn, "attention", lambda *_, options, **__: given.append(options))
    step(make())
    assert given == [fatattn.Options(batch_invariant=True)]


def test_registering_loads_no_back_end_and_may_be_repeated():
    script = """
import sys, cpu_platform
from fatattn.integrations.vllm import register
register(), register()
print(*sorted(name for name in sys.modules if name.startswith("fatattn.integrations.vllm.")))
"""
    folder = __file__.rpartition("/")[0]
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=folder, text=True)
    assert loaded.splitlines()[-1] == "fatattn.integrations.vllm._names"
