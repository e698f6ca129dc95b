"""Every option of attention, on every tier, against float64."""

import numpy as np
import pytest

from harness import BF16, USUAL_TYPE, ints, offsets, paged, randn


def problem(rng, queries, keys, heads=(8, 2), dim=64, batch=2, dtype=USUAL_TYPE, value_dim=None):
    return (
        randn(rng, batch, queries, heads[0], dim, dtype=dtype),
        randn(rng, batch, keys, heads[1], dim, dtype=dtype),
        randn(rng, batch, keys, heads[1], value_dim or dim, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_head_sizes_and_query_counts(backend, rng, dim, dtype):
    for queries in (1, 2, 4, 8, 70):
        backend.check(*problem(rng, queries, 333, dim=dim, dtype=dtype), causal=True)


@pytest.mark.parametrize("dim", [64, 128, 256, 300])
def test_fp32(general_backend, rng, dim):
    for queries in (1, 3, 70):
        general_backend.check(*problem(rng, queries, 333, dim=dim, dtype=np.float32), causal=True)


@pytest.mark.parametrize("heads", [(1, 1), (6, 6), (7, 1), (24, 4), (71, 1), (128, 2)])
def test_group_sizes(backend, rng, heads):
    for queries in (1, 3):
        backend.check(*problem(rng, queries, 150, heads=heads), causal=True)


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"scale": 0.3},
        {"scale": 0.0},
        {"scale": -0.2, "causal": True},
        {"window": (40, None)},
        {"window": (None, 1)},
        {"window": (0, 0)},
        {"window": (17, 2)},
        {"window": (100, 5), "causal": True},
        {"window": (10**15, 10**15)},
        {"softcap": 1.5, "causal": True},
        {"k_scale": 0.5, "v_scale": 3.0},
    ],
    ids=str,
)
def test_score_options(backend, rng, arguments):
    for queries in (1, 5, 90):
        backend.check(*problem(rng, queries, 260), **arguments)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_sinks_and_alibi(backend, rng, dtype):
    for queries in (1, 5, 90):
        inputs = problem(rng, queries, 260)
        backend.check(*inputs, sinks=4 * randn(rng, 8, dtype=dtype), causal=True)
        for shape in [(8,), (2, 8)]:
            backend.check(*inputs, alibi_slopes=(rng.random(shape) / 4).astype(dtype))


@pytest.mark.parametrize("dtype", [bool, np.float16, BF16, np.float32])
@pytest.mark.parametrize("axes", ["bhqk", "b11k", "1h1k", "qk", "k", "hq1"])
def test_masks(backend, rng, axes, dtype):
    for queries in (3, 70):
        sizes = {"b": 2, "h": 8, "q": queries, "k": 700, "1": 1}
        keeps = rng.random([sizes[axis] for axis in axes]) < 0.7
        keeps[..., 100:400] = False  # whole tiles hidden
        keeps[..., 500:600] = True
        bias = rng.standard_normal(keeps.shape)
        bias[..., 500:600] = 0  # and whole tiles untouched
        mask = keeps if dtype is bool else np.where(keeps, bias, -np.inf).astype(dtype)
        backend.check(*problem(rng, queries, 700), mask=mask, causal=True)


def test_long_mask_with_one_visible_run(backend, rng):
    keeps = np.zeros(20011, bool)
    keeps[13000:13500] = keeps[-1] = True
    for splits in (None, 1, 3):
        inputs = problem(rng, 2, len(keeps), heads=(2, 1), batch=1)
        backend.check(*inputs, mask=keeps, options={"splits": splits})


def test_mask_of_the_lowest_float_is_not_a_hidden_key(backend, rng):
    mask = np.zeros((4, 300), np.float32)
    mask[0], mask[1, :200] = np.finfo(np.float32).min, np.finfo(np.float32).min
    backend.check(*problem(rng, 4, 300), mask=mask)


@pytest.mark.parametrize("index_type", [np.int32, np.int64])
def test_packed_queries_over_each_cache_layout(backend, rng, index_type):
    key_counts = [77, 300, 0, 16, 513]
    for longest in (8, 100):
        query_counts = [1, longest, 2, 0, 5]
        q = randn(rng, sum(query_counts), 8, 64)
        _, k, v = problem(rng, 1, max(key_counts), batch=5)
        lengths = ints(key_counts, index_type)
        common = {
            "causal": True,
            "cu_seqlens_q": offsets(query_counts).astype(index_type),
            "max_seqlen_q": longest,
            "mask": rng.random((5, 1, longest, max(key_counts))) < 0.8,
        }
        backend.check(q, k, v, kv_lens=lengths, **common)
        table, *pools = paged(rng, key_counts, 16, k, v)
        backend.check(q, *pools, kv_lens=lengths, page_table=table.astype(index_type), **common)
        packed = [np.concatenate([x[b, :n] for b, n in enumerate(key_counts)]) for x in (k, v)]
        backend.check(q, *packed, cu_seqlens_k=offsets(key_counts).astype(index_type), **common)
        backend.check(q, *packed, cu_seqlens_k=offsets(key_counts), kv_lens=lengths // 2, **common)


def test_packed_queries_need_no_bound(general_backend, rng):
    counts = [3, 1, 130, 0, 9, 64]
    q, k, v = (randn(rng, sum(counts), heads, 64) for heads in (6, 2, 2))
    bounds = offsets(counts)
    general_backend.check(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=True)


@pytest.mark.parametrize("batch", [3, 40, 300, 1500])
def test_skewed_batches(backend, rng, batch):
    lengths = rng.integers(0, 60, batch)
    lengths[rng.integers(0, batch, 3)] = [5000, 900, 0]
    table = rng.integers(0, 400, (batch, 313)).astype(np.int32)
    q, k, v = randn(rng, batch, 1, 8, 64), randn(rng, 400, 16, 2, 64), randn(rng, 400, 16, 2, 64)
    backend.check(q, k, v, page_table=table, kv_lens=ints(lengths))


@pytest.mark.parametrize("splits", [1, 2, 7, 100])
def test_forced_splits(backend, rng, splits):
    for queries in (2, 70):
        inputs = problem(rng, queries, 1000)
        backend.check(*inputs, kv_lens=ints([1000, 90]), causal=True, options={"splits": splits})


def test_huge_scores(backend, rng):
    q, k, v = problem(rng, 2, 500, dtype=BF16)
    backend.check(q * BF16(1e15), k * BF16(1e15), v)


def test_rising_scores_move_the_softmax_reference(backend, rng):
    q, k, v = problem(rng, 1, 3000, dtype=np.float16)
    backend.check(q, k, v, alibi_slopes=np.geomspace(1e-3, 1, 8, dtype=np.float32))


def test_nan_in_a_visible_key_is_not_hidden(backend, rng):
    q, k, v = problem(rng, 1, 200)
    k[0, 150, 0, 3] = np.nan
    out, _ = backend.attention(q, k, v)
    assert np.isnan(out[0, 0, :4].astype(np.float32)).all()
    assert np.isfinite(out[1].astype(np.float32)).all()
