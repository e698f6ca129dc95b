"""Every kernel meets each optional argument alone. It refuses it, or matches the reference."""

import inspect

import numpy as np
import pytest

import fatattn
from conftest import backend_of, kda_backend_of, tiers
from fatattn import reference
from fatattn._accuracy import KDA_BOUND, promise, rms_error
from harness import assert_matches, ints, kda_problem, offsets, paged, randn, stored_as
from latent_problems import cache_of, random_lists

KEYS, LENGTHS = 300, [300, 70]
# Where results go and how a call is run, which are the same for every kernel; and bare hints.
NOT_FEATURES = {"out", "workspace", "stream", "options", "return_lse"}
HINTS = {"max_seqlen_q", "max_seqlen_k", "max_seqlen"}


def packed(x, lengths):
    return np.concatenate([rows[:count] for rows, count in zip(x, lengths, strict=True)])


def packed_queries(q):
    counts = [q.shape[1], 1]
    return {"q": packed(q, counts), "cu_seqlens_q": offsets(counts), "max_seqlen_q": counts[0]}


def attention_features(rng, q, k, v):
    table, k_pool, v_pool = paged(rng, [KEYS] * 2, 20, k, v)
    return {
        "causal": {"causal": True},
        "scale": {"scale": 0.3},
        "window": {"window": (40, 1)},
        "softcap": {"softcap": 1.0},
        "sinks": {"sinks": 5 + randn(rng, 4, dtype=np.float32)},
        "alibi_slopes": {"alibi_slopes": rng.random(4, np.float32)},
        "mask": {"mask": rng.random((q.shape[1], KEYS)) < 0.5},
        "cu_seqlens_q": packed_queries(q),
        "cu_seqlens_k": {
            "k": packed(k, LENGTHS),
            "v": packed(v, LENGTHS),
            "cu_seqlens_k": offsets(LENGTHS),
        },
        "kv_lens": {"kv_lens": ints(LENGTHS)},
        "page_table": {"k": k_pool, "v": v_pool, "page_table": table[:, :-1]},
        "k_format": {"k": stored_as(k, "q4_0"), "k_format": "q4_0"},
        "v_format": {"v": stored_as(v, "q4_0"), "v_format": "q4_0"},
        "k_scale": {"k_scale": 2.0},
        "v_scale": {"v_scale": np.float32([2, 3])},
    }


def mla_features(rng, q, cache):
    table, pool = paged(rng, [KEYS] * 2, 20, cache)
    apart = {
        "q": q[..., :512].copy(),
        "q_rope": q[..., 512:].copy(),
        "cache": cache[..., :512].copy(),
        "k_rope": cache[..., 512:].copy(),
    }
    return {
        "q_rope": apart,
        "k_rope": apart,
        "v_dim": {"v_dim": 256},
        "causal": {"causal": True},
        "cu_seqlens_q": packed_queries(q),
        "kv_lens": {"kv_lens": ints(LENGTHS)},
        "page_table": {"cache": pool, "page_table": table[:, :-1]},
    }


def gathering_features(rng, q, cache):
    """Those of mla that have kernels of their own."""
    lists = {"indices": random_lists(rng, 2 * KEYS, *q.shape[:2], 90)}
    extra = lists | {"extra_cache": cache[:1, :9], "extra_indices": lists["indices"] % 9}
    return {
        "indices": lists,
        "index_lens": lists | {"index_lens": ints([90, 7])},
        "sinks": {"sinks": 5 + randn(rng, q.shape[2], dtype=np.float32)},
        "cache_format": cache_of(cache.astype(np.float32), "fp8_ds_mla"),
        "cache_scale": {"cache_scale": 2.0},
        "extra_cache": extra,
        "extra_indices": extra,
        "extra_index_lens": extra | {"extra_index_lens": ints([3, 80])},
    }


def kda_features(rng, q, k, v, g, beta):
    rate, pool = {"a_log": randn(rng, 2, dtype=np.float32)}, np.float32(randn(rng, 3, 2, 64, 64))
    return {
        "scale": {"scale": 0.3},
        "a_log": rate,
        "dt_bias": rate | {"dt_bias": randn(rng, 2, 64, dtype=np.float32) - 3},
        "lower_bound": rate | {"lower_bound": -0.1},
        "beta_logits": {"beta_logits": True},
        "normalize_qk": {"normalize_qk": True},
        "initial_state": {"initial_state": pool[:1]},
        "final_state": {"initial_state": pool[:1], "final_state": pool[:1]},
        "state_indices": {"initial_state": pool, "final_state": pool, "state_indices": ints([2])},
        "accepted": {
            "initial_state": pool,
            "final_state": pool,
            "state_indices": ints([[-1, 2, 0] + [-1] * (q.shape[1] - 3)]),
            "accepted": ints([2]),
        },
        "cu_seqlens": {"cu_seqlens": offsets([q.shape[1] // 2, -(-q.shape[1] // 2)])},
    }


def each(operation, features):
    """An argument that the operation gains fails here, until it has a case."""
    parameters = inspect.signature(operation).parameters.values()
    optional = {p.name for p in parameters if p.default is not p.empty}
    assert set(features) == optional - NOT_FEATURES - HINTS
    return features.items()


def taken_by(group, backend, operation, arguments):
    """False if the group's kernel says no, and then the reason must be told."""
    placed = {name: backend.place(value) for name, value in arguments.items()}
    try:
        decision = fatattn.explain(operation, **placed, options=backend.options())
    except fatattn.UnsupportedError as error:
        assert f"{group}: it " in str(error)
        return False
    assert group in decision.kernel or f"refused: {group}: it " in str(decision)
    return group in decision.kernel


def cases(*rows):
    return [
        pytest.param(group, size, id=group, marks=tiers(group.rpartition("_")[2])[0].marks)
        for group, size in rows
    ]


@pytest.mark.parametrize(
    ("group", "queries"),
    cases(
        ("attention_cpu", 40),
        ("decode_simt", 4),
        ("decode_mma", 4),
        ("decode_wgmma", 12),
        ("prefill_simt", 100),
        ("prefill_mma", 100),
        ("prefill_wgmma", 100),
    ),
)
def test_attention(rng, group, queries):
    backend = backend_of(group.rpartition("_")[2])
    plain = {"q": randn(rng, 2, queries, 4, 64), **{x: randn(rng, 2, KEYS, 2, 64) for x in "kv"}}
    assert taken_by(group, backend, "attention", plain)
    ignoring = backend.check(**plain)[0]
    for name, extra in each(fatattn.attention, attention_features(rng, **plain)):
        if taken_by(group, backend, "attention", plain | extra):
            backend.check(**plain | extra)
        if name not in ("page_table", "cu_seqlens_q"):  # these change the arrays' shapes instead
            assert promise(**plain | extra).out_excess(ignoring) > 1, name


@pytest.mark.parametrize(
    ("group", "heads"),
    cases(("mla_cpu", 4), ("prefill_simt", 4), ("mla_mma", 8), ("mla_wgmma", 64)),
)
def test_mla(rng, group, heads):
    backend = backend_of(group.rpartition("_")[2])
    arrays = {"q": randn(rng, 2, 4, heads, 576), "cache": randn(rng, 2, KEYS, 576)}
    plain = arrays | {"scale": 0.07, "causal": False}
    assert taken_by(group, backend, "mla", plain)
    gathering = gathering_features(rng, **arrays)
    for name, extra in each(fatattn.mla, mla_features(rng, **arrays) | gathering):
        if name in gathering or taken_by(group, backend, "mla", plain | extra):
            results = backend.call(fatattn.mla, **plain | extra, return_lse=True)
            assert_matches(*results, **reference._mla_as_attention(**plain | extra))


@pytest.mark.parametrize(
    ("group", "tokens"), cases(("kda_cpu", 50), ("kda_simt", 50), ("kda_mma", 50))
)
def test_kda(rng, group, tokens):
    backend = kda_backend_of(group.rpartition("_")[2])
    given = kda_problem(rng, tokens, dim=64, gate="given", shift=-3)
    plain = {name: given[name] for name in ("q", "k", "v", "g", "beta")}
    plain["k"] = (plain["k"] / 12).astype(plain["q"].dtype)  # within the unit ball
    plain["beta"] = rng.random(plain["beta"].shape).astype(plain["q"].dtype)
    assert taken_by(group, backend, "kda", plain)
    ignoring = backend.check_kda(plain)[0]
    for name, extra in each(fatattn.kda, kda_features(rng, **plain)):
        if taken_by(group, backend, "kda", plain | extra):
            backend.check_kda(plain | extra)
        assert rms_error(ignoring, reference.kda(**plain | extra)[0]) > KDA_BOUND, name
