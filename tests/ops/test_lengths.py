"""Hints and masks that are shorter than the sequences, and packed rows of no sequence."""

import numpy as np
import pytest

import fatattn
from fatattn import reference
from harness import (
    BF16,
    assert_blind,
    assert_matches,
    ints,
    kda_problem,
    offsets,
    paged,
    randn,
    same_bits,
)


def packed(rng, queries, keys, heads=8, dim=64):
    q, (k, v) = randn(rng, sum(queries), heads, dim), randn(rng, 2, sum(keys), 2, dim)
    return {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets(queries), "cu_seqlens_k": offsets(keys)}


@pytest.mark.parametrize("options", [{}, {"splits": 3}, {"batch_invariant": True}], ids=str)
@pytest.mark.parametrize("hint", [1, 256])
@pytest.mark.parametrize("queries", [[40], [1], [1, 3, 40]], ids=str)
def test_a_low_max_seqlen_k_drops_no_key(backend, rng, queries, hint, options):
    keys = [300, 5000, 77][: len(queries)]
    hints = {"max_seqlen_q": max(queries), "max_seqlen_k": hint, "causal": True, "options": options}
    backend.check(**packed(rng, queries, keys), **hints)

    q, (k, v) = randn(rng, len(keys), queries[0], 8, 64), randn(rng, 2, len(keys), 5000, 2, 64)
    hints["max_seqlen_q"] = None
    backend.check(q, k, v, kv_lens=ints(keys), window=(4000, None), **hints)
    table, k, v = paged(rng, keys, 16, k, v)
    backend.check(q, k, v, kv_lens=ints(keys), page_table=table, **hints)


@pytest.mark.parametrize("options", [{}, {"splits": 3}, {"batch_invariant": True}], ids=str)
@pytest.mark.parametrize(
    ("queries", "hint"),
    [([3, 1], 2), ([1, 70, 0, 2], 1), ([40], 5), ([1, 300, 33, 2], 32), ([200, 90], 100)],
    ids=str,
)
def test_a_low_max_seqlen_q_drops_no_query(backend, rng, queries, hint, options):
    keys = [900, 3000, 10, 77][: len(queries)]
    settings = {"max_seqlen_q": hint, "causal": True}
    backend.check(**packed(rng, queries, keys), **settings, options=options)
    mask = rng.random((max(queries), max(keys))) < 0.7
    backend.check(**packed(rng, queries, keys), **settings, mask=mask, options=options)

    latent = {"q": randn(rng, sum(queries), 12, 576), "cache": randn(rng, len(keys), 500, 576)}
    latent |= {"cu_seqlens_q": offsets(queries), "scale": 0.05, **settings}
    results = backend.call(fatattn.mla, **latent, return_lse=True, options=options)
    assert_matches(*results, **reference._mla_as_attention(**latent))


@pytest.mark.parametrize("splits", [None, 4])
@pytest.mark.parametrize("hint", [1, 20, 200])
def test_a_low_max_seqlen_drops_no_token(kda_backend, rng, hint, splits):
    kda_backend.check_kda(
        kda_problem(rng, [1, 900, 0, 5], shift=-4) | {"max_seqlen": hint}, splits=splits
    )


def test_a_mask_that_the_host_knows_to_be_short_is_refused(backend, rng):
    q, k, table = randn(rng, 1, 2, 2, 64), randn(rng, 20, 16, 2, 64), ints([range(20)])
    for length in (None, 300):
        with pytest.raises(ValueError, match=r"mask has shape \[256\], which does not broadcast"):
            backend.attention(
                q, k, k, page_table=table, max_seqlen_k=length, mask=np.ones(256, bool)
            )
    backend.check(q, k, k, page_table=table, max_seqlen_k=200, mask=rng.random(256) < 0.5)


@pytest.mark.parametrize("dtype", [bool, BF16, np.float32])
@pytest.mark.parametrize(
    "covered", [(None, 256), (None, 200), (2, 900), (70, 130), (1, 256)], ids=str
)
@pytest.mark.parametrize("longest", [3, 300])
def test_a_short_mask_is_refused_if_checked_and_else_hides_nothing_past_it(
    backend, rng, longest, covered, dtype
):
    arguments = packed(rng, [longest, 1], [900, 40])
    rows, columns = min(covered[0] or longest, longest), covered[1]
    whole = np.ones((1 if rows == 1 else longest, 900), bool)
    whole[:rows, :columns] = (rng.random((rows, columns)) < 0.5) & (np.arange(columns) < 100)
    whole = whole if dtype is bool else np.where(whole, 0, -np.inf).astype(dtype)
    short = arguments | {"mask": whole[:rows, :columns].copy(), "max_seqlen_q": longest}
    with pytest.raises(ValueError, match="but the mask covers"):
        backend.attention(**short, options={"validate": True})
    if backend.is_gpu:
        assert_matches(*backend.attention(**short), **arguments, mask=whole)


@pytest.mark.parametrize("cuts", [[0, 1, 2], [2, 3, 50], [0, 0], [7]], ids=str)
def test_rows_of_no_sequence_are_zero_unless_out_is_given(backend, rng, cuts):
    cuts, outside = ints(cuts), np.r_[: cuts[0], cuts[-1] : 60]
    q, k = randn(rng, 60, 4, 576), randn(rng, len(cuts) - 1, 30, 1, 576)
    for operation, inputs in [
        (fatattn.attention, {"q": q[..., :64], "k": k[..., :64], "v": k[..., :72]}),
        (fatattn.mla, {"q": q, "cache": k[:, :, 0], "scale": 0.1}),
    ]:
        out, lse = backend.call(operation, **inputs, cu_seqlens_q=cuts, return_lse=True)
        assert_blind(out[outside], lse[outside])
        given = backend.call(operation, **inputs, cu_seqlens_q=cuts, out=np.full_like(out, 7))
        out[outside] = 7
        assert same_bits(given, out)


@pytest.mark.parametrize("splits", [None, 3])
@pytest.mark.parametrize(("cuts", "hint"), [([0, 1, 2], 1), ([70, 71, 400], None), ([7], None)])
def test_tokens_of_no_sequence_are_zero_unless_out_is_given(kda_backend, rng, cuts, hint, splits):
    arguments = kda_problem(rng, 700) | {"cu_seqlens": ints(cuts), "max_seqlen": hint}
    arguments["initial_state"] = None
    out, _ = kda_backend.check_kda(arguments, splits=splits)
    outside = np.r_[: cuts[0], cuts[-1] : 700]
    assert not out[0, outside].astype(np.float32).any()
    given, _ = kda_backend.call(
        fatattn.kda, **arguments, out=np.full_like(out, 7), options={"splits": splits}
    )
    out[0, outside] = 7
    assert same_bits(given, out)
