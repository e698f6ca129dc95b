"""Strides, alignment, head sizes and pages."""

import numpy as np
import pytest

import fatattn
from harness import (
    BLOCK_FORMATS,
    USUAL_TYPE,
    assert_matches,
    ints,
    paged,
    randn,
    same_bits,
    stored_as,
)


def shifted(x, elements):
    """The same values, starting some elements into their buffer."""
    buffer = np.zeros(x.size + elements, x.dtype)
    buffer[elements:] = x.ravel()
    return buffer[elements:].reshape(x.shape)


def transposed_storage(x):
    return np.ascontiguousarray(x.swapaxes(1, 2)).swapaxes(1, 2)


# Hopper's own decode kernel leaves rows that are not aligned to another, which rounds differently.
ONE_KERNEL = {"batch_invariant": True}


@pytest.mark.parametrize("format", [None, "fp8_e5m2", "q4_0"])
def test_strided_views_give_the_same_bits(backend, rng, format):
    for queries in (2, 20):
        fused = randn(rng, 2, 200, 48, 128)
        q, k, v = fused[:, -queries:, :32], fused[:, :, 32:40], fused[:, :, 40:]
        if format:
            k, v = np.split(stored_as(fused[:, :, 32:], format), 2, axis=2)
        views = [
            (q, k, v),
            (q, np.repeat(k, 2, axis=1)[:, ::2], v.copy()),
            tuple(transposed_storage(x) for x in (q, k, v)),
            (q, np.broadcast_to(k[:1], k.shape), v),
            (q[:, ::-1, :, ::-1], k[:, ::-1], v[::-1]),
        ]
        arguments = {"causal": True, "k_format": format, "v_format": format}
        for inputs in views:
            given = arguments | {"options": {} if inputs[0].strides[-1] > 0 else ONE_KERNEL}
            expected, _ = backend.check(*(np.ascontiguousarray(x) for x in inputs), **given)
            assert same_bits(backend.attention(*inputs, **given)[0], expected)
        backend.check(*views[-1], **arguments)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("dim", [64, 128])
def test_keys_and_values_that_share_a_row_give_the_same_bits(backend, rng, format, dim):
    q = randn(rng, 2, 1, 8, dim)
    rows = stored_as(randn(rng, 2, 300, 4, 2 * dim), format)
    k, v = backend.place_split(rows, rows.shape[-1] // 2)
    formats = {"k_format": format, "v_format": format}
    expected, _ = backend.check(q, k.view.copy(), v.view.copy(), **formats)
    assert same_bits(backend.attention(q, k, v, **formats)[0], expected)


def test_a_strided_output_is_written_in_place(backend, rng):
    for queries in (2, 20):
        q, k, v = (
            randn(rng, 2, queries, 4, 64),
            randn(rng, 2, 900, 2, 64),
            randn(rng, 2, 900, 2, 64),
        )
        buffer = np.full((2, 4, queries, 130), 7, USUAL_TYPE)
        out = buffer.swapaxes(1, 2)[..., 1:129:2]
        backend.attention(q, k, v, out=out, options=ONE_KERNEL)
        assert same_bits(out, backend.check(q, k, v, options=ONE_KERNEL)[0])
        out[...] = np.nan
        _, lse = backend.attention(q, k, v, out=out)
        assert_matches(out, lse, q, k, v)
        assert (buffer[..., ::2] == 7).all()


def test_misaligned_rows(general_backend, rng):
    for queries in (1, 20):
        q, k, v = randn(rng, 1, queries, 13, 46), *(randn(rng, 1, 700, 1, 46) for _ in "kv")
        general_backend.check(q, k, v)
        q, k, v = randn(rng, 1, queries, 4, 128), *(randn(rng, 1, 700, 2, 128) for _ in "kv")
        general_backend.check(shifted(q, 1), shifted(k, 1), shifted(v, 1))
        general_backend.check(q, np.asfortranarray(k), v[..., ::-1])


@pytest.mark.parametrize(
    ("format", "dim"), [("q4_0", 96), ("q8_0", 64), ("q5_0", 32), ("q5_1", 160), ("q4_0", 256)]
)
def test_blocks_at_every_even_address(backend, rng, format, dim):
    q = randn(rng, 1, 2, 6, dim)
    k, v = (stored_as(randn(rng, 1, 99, 3, dim), format) for _ in "kv")
    for shift in range(0, 16, 2):
        backend.check(
            q, shifted(k, shift), shifted(v, 14 - shift), k_format=format, v_format=format
        )
    with pytest.raises(ValueError, match="even addresses"):
        backend.attention(q, shifted(k, 1), v, k_format=format, v_format=format)


@pytest.mark.parametrize("format", ["bf16", "fp8_e4m3"])
@pytest.mark.parametrize("dim", [8, 40, 72, 80, 96, 112, 136, 192, 248])
def test_decode_takes_every_multiple_of_eight(backend, rng, dim, format):
    k, v = (stored_as(randn(rng, 2, 257, 3, dim), format) for _ in "kv")
    backend.check(randn(rng, 2, 3, 6, dim), k, v, causal=True)


@pytest.mark.parametrize("as_arch", [None, "sm_75", "sm_86"])
@pytest.mark.parametrize(
    "dims",
    [1, 40, 59, 72, 80, 96, 112, 192, 256, 512, 576, (192, 128), (576, 512), (64, 200)],
    ids=str,
)
def test_odd_and_large_head_sizes(general_backend, info, rng, dims, as_arch):
    if as_arch and (not general_backend.is_gpu or info["devices"][0]["sm"] < int(as_arch[3:])):
        pytest.skip("a lesser card needs a greater one")
    dim, value_dim = dims if isinstance(dims, tuple) else (dims, dims)
    q, k, v = (
        randn(rng, 1, 257, 2, dim),
        randn(rng, 1, 257, 1, dim),
        randn(rng, 1, 257, 1, value_dim),
    )
    for queries in (q, q[:, -2:]):
        general_backend.check(queries, k, v, causal=True, options={"as_arch": as_arch})


@pytest.mark.parametrize("format", ["bf16", "fp8_e4m3", "q4_0", "q8_0"])
@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 480])
def test_any_page_size_gives_the_dense_result(backend, rng, page_size, format):
    lengths = [page_size - 1, page_size, page_size + 1, 1000]
    k, v = (stored_as(randn(rng, 4, 1000, 2, 64), format) for _ in "kv")
    table, *pools = paged(rng, lengths, page_size, k, v)
    padded = [np.concatenate([pool, pool[:, :1]], axis=1)[:, :-1] for pool in pools]
    requests = [0, 1, 2, 3, 3]  # the last two share pages
    table, lengths = table[requests], ints([*lengths, 777])
    arguments = {"kv_lens": lengths, "causal": True, "k_format": format, "v_format": format}
    for queries in (1, 10):
        q = randn(rng, 5, queries, 8, 64)
        pages = {"page_table": table, "max_seqlen_k": 1000}
        backend.check(q, *padded, page_table=table, **arguments)
        # Left to itself, Hopper has another decode kernel for pages that cut its tiles or chunks.
        for caches, options in [(padded, {"splits": 3})] + [(pools, {})] * (page_size % 16 == 0):
            dense, _ = backend.check(q, k[requests], v[requests], options, **arguments)
            out, _ = backend.attention(q, *caches, **pages, **arguments, options=options)
            assert same_bits(out, dense)


def test_a_table_without_lengths_is_used_whole(backend, rng):
    q, k, v = randn(rng, 2, 1, 4, 64), randn(rng, 9, 16, 2, 64), randn(rng, 9, 16, 2, 64)
    backend.check(q, k, v, page_table=ints([[8, 1, 3], [0, 7, 2]]))


@pytest.mark.gpu
def test_lengths_and_pages_held_on_a_gpu_are_clamped(gpu_backend, rng):
    q, k, v = randn(rng, 3, 1, 4, 64), randn(rng, 4, 16, 2, 64), randn(rng, 4, 16, 2, 64)
    wild = {
        "page_table": ints([[0, 1], [2, 9], [0, 0]]),
        "kv_lens": ints([2**40, 32, -5], np.int64),
    }
    tame = {"page_table": ints([[0, 1], [2, 3], [0, 0]]), "kv_lens": ints([32, 32, 0])}
    assert same_bits(
        gpu_backend.attention(q, k, v, **wild)[0], gpu_backend.check(q, k, v, **tame)[0]
    )
    with pytest.raises(ValueError, match=r"kv_lens\[0\] is 1099511627776"):
        gpu_backend.attention(q, k, v, **wild, options={"validate": True})
    with pytest.raises(ValueError, match=r"page_table\[1, 1\] is 9"):
        gpu_backend.attention(
            q, k, v, **wild | {"kv_lens": tame["kv_lens"]}, options={"validate": True}
        )
    gpu_backend.check(q, k, v, **tame, options={"validate": True})


def test_the_default_scale_uses_the_true_head_size(backend, rng):
    q, k, v = randn(rng, 1, 1, 2, 72), randn(rng, 1, 50, 2, 72), randn(rng, 1, 50, 2, 72)
    explicit = backend.call(fatattn.attention, q, k, v, scale=72**-0.5)
    assert same_bits(backend.call(fatattn.attention, q, k, v), explicit)
