"""MLA as llama.cpp passes it: to attention, with fp32 queries, a mask, and v as a view of k."""

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream
from harness import USUAL_TYPE, Backend, assert_matches, ints, offsets, paged, randn
from test_mla import apart
from test_mla import check as check_mla

KEYS = 1536


def placed(backend, cache, arguments):
    k = backend.place(cache[:, :, None])
    others = {name: backend.place(value) for name, value in arguments.items()}
    return others | {"k": k, "v": k.viewed(lambda rows: rows[..., :512])}


def check(backend, cache, reaches_mla=True, **arguments):
    arguments = {"scale": 192**-0.5} | arguments
    there = placed(backend, cache, arguments)
    if backend.tier.endswith("mma"):
        assert backend.kernel(**there).startswith("mla_") == reaches_mla
    out, lse = backend.attention(**there)
    assert_matches(out, lse, k=cache[:, :, None], v=cache[:, :, None, :512], **arguments)


def mask_for(lengths, queries):
    """Causal, over keys that are padded."""
    last = np.array(lengths)[:, None, None, None] - np.arange(queries, 0, -1)[:, None]
    return np.where(np.arange(KEYS) <= last, 0, -np.inf).astype(np.float16)


@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (20, 1), (128, 1), (5, 3), (16, 8)])
@pytest.mark.parametrize("lengths", [[1300], [KEYS, 0, 9, 700]], ids=str)
def test_a_mask_that_gives_the_lengths(backend, rng, heads, queries, lengths):
    cache = randn(rng, len(lengths), KEYS, 576, dtype=np.float16)
    q = randn(rng, len(lengths), queries, heads, 576, dtype=np.float32)
    check(backend, cache, q=q, mask=mask_for(lengths, queries))


@pytest.mark.parametrize("heads", [8, 24, 70])
@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_with_holes_and_biases(backend, rng, heads, causal):
    mask = mask_for([1000, KEYS], 2)
    mask[0, 0, 1, 333:] += randn(rng, KEYS - 333, dtype=np.float16)
    mask[1, 0, :, :500] = np.where(rng.random((2, 500)) < 0.1, 0, -np.inf)
    cache = randn(rng, 2, KEYS, 576, dtype=np.float16)
    for dtype in np.float16, np.float32:
        check(backend, cache, q=randn(rng, 2, 2, heads, 576, dtype=dtype), mask=mask, causal=causal)


@pytest.mark.parametrize("heads", [16, 30, 64])
def test_queries_past_the_range_of_fp16(backend, rng, heads):
    cache = randn(rng, 1, KEYS, 576, dtype=np.float16)
    for size in 2.0**-30, 2.0**30:
        q = randn(rng, 1, 1, heads, 576, dtype=np.float32) * np.float32(size)
        q[:, :, 1] = 0
        q[:, :, 2] /= 2**25
        check(backend, cache, q=q, scale=0.07 / size)


def test_lists_of_rows_and_packed_queries(backend, rng):
    lengths = [900, 40, KEYS]
    table, pool = paged(rng, lengths, 1, randn(rng, 3, KEYS, 576, dtype=np.float16))
    check(
        backend,
        pool,
        q=randn(rng, 5, 16, 576, dtype=np.float32),
        cu_seqlens_q=offsets([2, 1, 2]),
        page_table=table,
        kv_lens=ints(lengths),
        mask=mask_for([800, 40, 1200], 5),
    )


@pytest.mark.parametrize("change", ["sinks", "bool mask", "prompt"])
def test_what_the_mla_kernels_lack_goes_to_prefill(backend, rng, change):
    queries = 40 if change == "prompt" else 1
    mask = mask_for([1000], queries)
    check(
        backend,
        randn(rng, 1, KEYS, 576, dtype=np.float16),
        reaches_mla=False,
        q=randn(rng, 1, queries, 16, 576, dtype=np.float32),
        mask=mask == 0 if change == "bool mask" else mask,
        sinks=randn(rng, 16, dtype=np.float32) if change == "sinks" else None,
    )


def test_the_usual_type_of_cache(backend, rng):
    q = randn(rng, 2, 1, 16, 576, dtype=np.float32)
    check(backend, randn(rng, 2, KEYS, 576, dtype=USUAL_TYPE), q=q, mask=mask_for([77, 1000], 1))


def test_fp32_queries_reach_the_kernels_of_mla_too(tensor_backend, rng):
    q, cache = randn(rng, 2, 3, 20, 576, dtype=np.float32), randn(rng, 2, 300, 576)
    for arguments in {"q": q, "cache": cache}, apart(q, cache):
        there = {name: tensor_backend.place(value) for name, value in arguments.items()}
        decision = fatattn.explain("mla", **there, scale=0.1, options=tensor_backend.options())
        assert decision.kernel.startswith("mla_")
        check_mla(tensor_backend, **arguments)


@pytest.mark.gpu
def test_a_workspace_without_room_for_the_queries_still_serves(rng):
    backend, cache = Backend(None), randn(rng, 1, 300, 576)
    there = placed(backend, cache, {"q": (q := randn(rng, 1, 1, 16, 576, dtype=np.float32))})
    size = fatattn.explain("attention", **there).workspace_bytes - 16 * 1168
    with pytest.warns(fatattn.FallbackWarning, match="workspace"):
        results = backend.attention(**there, workspace=DeviceArray.empty([size], np.uint8))
    assert_matches(*results, q, cache[:, :, None], cache[:, :, None, :512])


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 64])
def test_a_graph_replays_with_another_mask(rng, heads):
    backend, cache = Backend(None), randn(rng, 2, KEYS, 576, dtype=np.float16)
    q = randn(rng, 2, 1, heads, 576, dtype=np.float32)
    there = placed(backend, cache, {"q": q, "mask": mask_for([KEYS] * 2, 1)})
    size = fatattn.explain("attention", **there).workspace_bytes
    out, stream = backend.poisoned((2, 1, heads, 512), np.float32), Stream()
    scratch = {"out": out, "workspace": DeviceArray.empty([size], np.uint8), "stream": stream}
    graph = Graph(stream, lambda: fatattn.attention(**there, **scratch))
    # The second has the same lengths as the first, but is altered sooner.
    holed = mask_for([KEYS] * 2, 1)
    holed[..., 100:1400:3] = -np.inf
    for mask in mask_for([KEYS] * 2, 1), holed, mask_for([5, 1111], 1):
        there["mask"].set(mask)
        stream.laps([graph.replay])
        k = cache[:, :, None]
        assert_matches(out.get(), None, q, k, k[..., :512], mask=mask)
