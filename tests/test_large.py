"""Offsets past 2^31 and 2^32. Only the bytes that are read are ever written."""

import mmap
from dataclasses import replace

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray
from harness import BF16, ints, randn, same_bits, stored_as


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
    for queries in backend.query_counts(1, 20):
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
    for queries in backend.query_counts(8, 40):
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
