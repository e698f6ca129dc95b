"""Inputs on which other attention libraries have given wrong numbers."""

import numpy as np
import pytest

import fatattn
from harness import (
    BF16,
    NARROW_FORMATS,
    assert_blind,
    ints,
    offsets,
    paged,
    poison,
    randn,
    same_bits,
    stored_as,
)

SOME_FORMATS = ["bf16", "fp8_e4m3", "q4_0", "q5_1", "q8_0"]


def caches(rng, format, *shape):
    return [stored_as(randn(rng, *shape), format) for _ in "kv"]


def both(format):
    return {"k_format": format, "v_format": format}


@pytest.mark.parametrize("format", SOME_FORMATS)
@pytest.mark.parametrize("splits", [None, 1, 4])
def test_rows_before_the_first_key_are_zero(backend, rng, splits, format):
    q, (k, v) = randn(rng, 1, 5, 4, 64), caches(rng, format, 1, 2, 2, 64)
    table, *pools = paged(rng, [2], 16, k, v)
    for inputs, layout in [((k, v), {}), (pools, {"page_table": table, "kv_lens": ints([2])})]:
        out, lse = backend.check(
            q, *inputs, causal=True, **layout, **both(format), options={"splits": splits}
        )
        assert_blind(out[:, :3], lse[:, :3])


@pytest.mark.parametrize("splits", [None, 4])
def test_rows_hidden_by_the_mask_are_zero(backend, rng, splits):
    for queries in (8, 256):
        hidden = min(14, queries - 2)
        mask = np.zeros((queries, 256), np.float32)
        mask[:hidden] = -np.inf
        q, (k, v) = randn(rng, 1, queries, 4, 64), caches(rng, "bf16", 1, 256, 2, 64)
        out, lse = backend.check(q, k, v, mask=mask, options={"splits": splits})
        assert_blind(out[:, :hidden], lse[:, :hidden])


def test_a_blind_row_has_its_sink_as_lse(backend, rng):
    q, sinks = randn(rng, 1, 1, 4, 64), randn(rng, 4, dtype=np.float32)
    _, lse = backend.check(q, *caches(rng, "bf16", 1, 9, 2, 64), kv_lens=ints([0]), sinks=sinks)
    assert same_bits(lse[0, 0], sinks)


@pytest.mark.parametrize("format", SOME_FORMATS)
def test_empty_sequences(backend, rng, format):
    q, (k, v) = randn(rng, 4, 1, 8, 64), caches(rng, format, 4, 4097, 2, 64)
    out, lse = backend.check(q, k, v, kv_lens=ints([0, 1, 0, 4097]), **both(format))
    assert_blind(out[::2], lse[::2])

    q, (k, v) = randn(rng, 8, 8, 64), caches(rng, format, 12, 2, 64)
    bounds = {"cu_seqlens_q": ints([0, 3, 3, 8]), "cu_seqlens_k": ints([0, 0, 7, 12])}
    out, lse = backend.check(q, k, v, **bounds, **both(format))
    assert_blind(out[:3], lse[:3])


def test_empty_arrays(backend, rng):
    k = randn(rng, 2, 5, 2, 64)
    out, lse = backend.attention(randn(rng, 0, 1, 8, 64), k[:0], k[:0])
    assert (out.shape, lse.shape) == ((0, 1, 8, 64), (0, 1, 8))
    assert backend.attention(randn(rng, 2, 0, 8, 64), k, k)[0].shape == (2, 0, 8, 64)
    assert_blind(*backend.attention(randn(rng, 2, 1, 8, 64), k[:, :0], k[:, :0]))
    no_pages = {"page_table": np.zeros((2, 3), np.int32), "kv_lens": ints([0, 0])}
    assert_blind(*backend.attention(randn(rng, 2, 1, 8, 64), k[:0], k[:0], **no_pages))


@pytest.mark.parametrize("format", NARROW_FORMATS)
def test_unused_slots_may_hold_nan(backend, rng, format):
    lengths = [32, 64, 96, 48, 13]
    for queries in (1, 12):
        q, (k, v) = randn(rng, 5, queries, 8, 64), caches(rng, format, 5, 128, 8, 64)
        arguments = {"kv_lens": ints(lengths), "causal": True, **both(format)}
        for b, length in enumerate(lengths):
            k[b, length:] = v[b, length:] = 0
        clean, _ = backend.check(q, k, v, **arguments)
        for b, length in enumerate(lengths):
            poison(k[b, length:])
            poison(v[b, length:])
        assert same_bits(backend.attention(q, k, v, **arguments)[0], clean)
        for spare_entry in (-1, 2147480000):
            table, *pools = paged(rng, lengths, 32, k, v, spare_entry=spare_entry)
            out, _ = backend.attention(q, *pools, page_table=table, **arguments)
            assert same_bits(out, clean)


@pytest.mark.parametrize("format", SOME_FORMATS)
def test_keys_left_of_the_window_may_hold_nan(backend, rng, format):
    for queries in (3, 12):
        q, (k, v) = randn(rng, 1, queries, 4, 64), caches(rng, format, 1, 300, 2, 64)
        table, k, v = paged(rng, [300], 16, k, v)
        arguments = {"kv_lens": ints([300]), "window": (50, 0), **both(format)}
        clean, _ = backend.check(q, k, v, page_table=table, **arguments)
        unseen = 300 - queries - 50
        for key in range(unseen):
            poison(k[table[0, key // 16], key % 16])
            poison(v[table[0, key // 16], key % 16])
        table[0, : unseen // 16] = -1
        assert same_bits(backend.attention(q, k, v, page_table=table, **arguments)[0], clean)


@pytest.mark.parametrize("format", SOME_FORMATS)
def test_a_neighbouring_sequence_may_hold_nan(backend, rng, format):
    for queries in (2, 12):
        q, (k, v) = randn(rng, 3 * queries, 4, 64), caches(rng, format, 70, 1, 64)
        arguments = {
            "cu_seqlens_q": offsets([queries] * 3),
            "max_seqlen_q": queries,
            "cu_seqlens_k": offsets([21, 27, 22]),
            **both(format),
        }
        clean, _ = backend.check(q, k, v, **arguments)
        for neighbour in (k[:21], k[48:], v[:21], v[48:]):
            poison(neighbour)
        out, _ = backend.attention(q, k, v, **arguments)
        assert same_bits(out[queries : 2 * queries], clean[queries : 2 * queries])


@pytest.mark.parametrize("splits", [None, 1])
def test_large_fp16_values_do_not_overflow(backend, rng, splits):
    k, v = randn(rng, 1, 65536, 1, 64, dtype=np.float16), np.full((1, 65536, 1, 64), 60000, "f2")
    for queries in (1, 512):
        q = np.zeros((1, queries, 1, 64), np.float16)
        out, _ = backend.attention(q, k, v, options={"splits": splits})
        assert (out == 60000).all()


@pytest.mark.parametrize("format", ["q4_0", "q4_1", "q8_0"])
def test_large_quantized_values_do_not_overflow(backend, rng, format):
    k, v = randn(rng, 1, 9000, 1, 64), stored_as(np.full((1, 9000, 1, 64), 65504), format)
    backend.check(np.zeros((1, 1, 1, 64), BF16), k, v, v_format=format)


@pytest.mark.parametrize("splits", [None, 1, 2, 16])
def test_a_sink_counts_once_and_a_window_is_exact(backend, rng, splits):
    q, k = np.zeros((1, 1, 64, 64), np.float16), randn(rng, 1, 1000, 8, 64, dtype=np.float16)
    common = {"window": (127, 0), "options": {"splits": splits}}
    sinks = np.full(64, np.log(128), np.float32)
    assert (backend.attention(q, k, np.ones_like(k), sinks=sinks, **common)[0] == 0.5).all()
    ramp = np.broadcast_to(np.arange(1000.0)[:, None, None], k.shape).astype(np.float16, order="C")
    assert (backend.attention(q, k, ramp, **common)[0] == 935.5).all()


@pytest.mark.parametrize("format", ["bf16", "q4_0"])
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=str)
def test_a_row_does_not_depend_on_its_batch_mates(backend, rng, options, format):
    request = randn(rng, 1, 1, 32, 128)
    k, v = caches(rng, format, 512, 16, 8, 128)
    results = []
    for batch, position in [(1, 0), (33, 0), (33, 17), (257, 0), (257, 17)]:
        q = randn(rng, batch, 1, 32, 128)
        lengths = rng.integers(0, 8191 if backend.is_gpu else 40, batch).astype(np.int32)
        table = rng.integers(0, 512, (batch, 512 + batch)).astype(np.int32)
        place_of = rng.permutation(512)
        q[position], lengths[position], table[position, :512] = request[0], 8191, place_of
        pools = [x[np.argsort(place_of)] for x in (k, v)]
        placed = backend.place([q, *pools, table, lengths])
        out = backend.place(np.empty_like(q))
        arguments = {"page_table": placed[3], "kv_lens": placed[4], **both(format), "out": out}
        arguments["options"] = backend.options(**options)
        needed = fatattn.explain("attention", *placed[:3], **arguments).workspace_bytes
        arguments["workspace"] = backend.place(np.full(needed, 0xFF, np.uint8))
        first = fatattn.attention(*placed[:3], **arguments).get().copy()
        for _ in range(200 if backend.is_gpu and batch == 1 else 2):
            assert same_bits(fatattn.attention(*placed[:3], **arguments).get(), first)
        results.append(first[position])
    if options:
        assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.parametrize("dim", [64, 256])
def test_invariance_holds_beside_longer_queries(backend, rng, dim):
    request, (k, v) = randn(rng, 1, 12, dim), caches(rng, "bf16", 2, 3000, 2, dim)
    common = {"causal": True, "options": {"batch_invariant": True}}
    alone, _ = backend.attention(request[None], k[:1], v[:1], **common)
    for others in (2, 8, 50):
        q = np.concatenate([request, randn(rng, others, 12, dim)])
        bounds = {"cu_seqlens_q": offsets([1, others]), "max_seqlen_q": others}
        assert same_bits(backend.attention(q, k, v, **bounds, **common)[0][:1], alone[0])
