"""Offsets past 2^31 and 2^32. Only the bytes that are read are ever written."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray
from harness import BF16, ints, kda_problem, randn, same_bits, stored_as


def sparse_array(backend, shape, pieces):
    """A huge array in which only `pieces`, by their flat byte offsets, hold anything."""
    dtype = next(iter(pieces.values())).dtype
    if backend.is_gpu:
        try:
            array = DeviceArray.empty(shape, dtype)
        except RuntimeError as error:
            pytest.skip(str(error))
        for offset, piece in pieces.items():
            replace(array, shape=piece.shape, offset=offset).write(piece)
        return array
    memory = mmap.mmap(
        -1, int(np.prod(shape)) * dtype.itemsize, mmap.MAP_PRIVATE | 0x4000
    )  # MAP_NORESERVE
    for offset, piece in pieces.items():
        memory[offset : offset + piece.nbytes] = piece.tobytes()
    return np.frombuffer(memory, dtype).reshape(shape)


@pytest.mark.parametrize(
    ("pages", "format"), [(140000, "bf16"), (262150, "bf16"), (480000, "q4_0")]
)
def test_the_last_pages_of_a_huge_pool(backend, rng, pages, format):
    data = stored_as(randn(rng, 4, 16, 8, 128), format)
    pool = sparse_array(backend, (pages, *data.shape[1:]), {(pages - 4) * data[0].nbytes: data})
    table, formats = ints([[3, 0, 2, 1]]), {"k_format": format, "v_format": format}
    for queries in (1, 20):
        q = randn(rng, 1, queries, 32, 128)
        expected, _ = backend.check(q, data, data, page_table=table, **formats)
        arguments = {
            "page_table": backend.place(table + pages - 4),
            "options": backend.options(),
            **formats,
        }
        assert same_bits(
            fatattn.attention(backend.place(q), pool, pool, **arguments).get(), expected
        )

    token, slots = backend.place([randn(rng, 1, 8, 128), ints([16 * pages - 1])])
    fatattn.append_kv(token, token, pool, pool, slots, **formats)
    data[-1, -1] = stored_as(token.get()[0], format)
    expected, _ = backend.check(q, data, data, page_table=table, **formats)
    assert same_bits(fatattn.attention(backend.place(q), pool, pool, **arguments).get(), expected)


def test_the_far_corner_of_a_huge_mask(backend, rng):
    """Only the last queries run, over a window, with the strides of an 8192 x 524288 mask."""
    rows, keys, window = 8192, 524288, 200
    k = np.broadcast_to(randn(rng, 1, 1, 1, 64), (1, keys, 1, 64))
    v = np.lib.stride_tricks.sliding_window_view(randn(rng, 8 * keys + 56), 64)[None, ::8, None]
    for queries in (8, 40):
        picked = range(rows - 1 - (queries - 1) * (rows // queries), rows, rows // queries)
        corner = randn(rng, queries, keys, dtype=np.float16)
        mask = sparse_array(
            backend,
            (rows, keys),
            {2 * row * keys: piece for row, piece in zip(picked, corner, strict=True)},
        )
        if backend.is_gpu:
            mask = replace(
                mask,
                shape=corner.shape,
                strides=(2 * keys * picked.step, 2),
                offset=2 * keys * picked.start,
            )
        else:
            mask = mask[picked.start :: picked.step]
        q, arguments = randn(rng, 1, queries, 2, 64, dtype=BF16), {"window": (window, 0)}
        expected, _ = backend.check(q, k, v, mask=corner, **arguments)
        assert same_bits(backend.attention(q, k, v, mask=mask, **arguments)[0], expected)


@pytest.mark.gpu
def test_more_requests_than_a_grid_axis(gpu_backend, rng):
    q, k = randn(rng, 70000, 1, 1, 8), randn(rng, 70000, 3, 1, 8)
    lengths = rng.integers(0, 4, 70000).astype(np.int32)
    expected = fatattn.attention(q, k, k, kv_lens=lengths).astype(np.float32)
    for splits in (None, 2):
        out, _ = gpu_backend.attention(q, k, k, kv_lens=lengths, options={"splits": splits})
        np.testing.assert_allclose(out.astype(np.float32), expected, atol=0.04)


@pytest.mark.parametrize(("first", "step"), [(175_960, 1), (0, 4_500)], ids=["late", "spread"])
def test_kda_tokens_of_a_huge_batch(kda_backend, rng, first, step):
    """40 of 176,000 tokens of 96 heads: the last ones, or one sequence that spans them all."""
    backend, arguments = kda_backend, kda_problem(rng, 40, heads=96)
    expected = backend.call(fatattn.kda, **arguments)
    arguments = {name: backend.place(value) for name, value in arguments.items()}
    token_bytes = 96 * 128 * 2
    places = [(first + step * i) * token_bytes for i in range(40)]
    arguments["out"] = arguments["q"]
    for name in ("q", "k", "v", "g", "out"):
        tokens = arguments[name].get()[0]
        huge = sparse_array(backend, (1, 176_000, 96, 128), dict(zip(places, tokens, strict=True)))
        if step > 1 and backend.is_gpu:
            huge = replace(huge, shape=(1, 40, 96, 128), strides=(0, step * token_bytes, 256, 2))
        arguments[name] = huge[:, ::step] if step > 1 and not backend.is_gpu else huge
    if step == 1:
        beta = np.zeros((1, 176_000, 96), BF16)
        beta[:, first:] = arguments["beta"].get()
        arguments["beta"], arguments["cu_seqlens"] = backend.place([beta, ints([first, 176_000])])
    final = backend.place(np.empty_like(expected[1]))
    out, _ = fatattn.kda(**arguments, max_seqlen=40, final_state=final, options=backend.options())
    assert same_bits(final.get(), expected[1])
    last = (
        replace(out, shape=(96, 128), strides=(256, 2), offset=places[-1]).to_numpy()
        if backend.is_gpu
        else out[0, -1]
    )
    assert same_bits(last, expected[0][0, -1])
