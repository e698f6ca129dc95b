"""quantize, dequantize and append_kv."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import fatattn
from harness import (
    BF16,
    BLOCK_FORMATS,
    NARROW_FORMATS,
    PLAIN_TYPES,
    ints,
    randn,
    same_bits,
    stored_as,
)


def varied_rows(rng, dtype):
    x = randn(rng, 3, 500, 96, dtype=np.float32) * np.geomspace(1e-6, 1e4, 500, dtype="f4")[:, None]
    x[0, 0], x[0, 1], x[0, 2, ::2] = 0, 3.5, -x[0, 2, 1::2]  # zero, constant, tied extremes
    x[1] = rng.integers(-254, 255, x[1].shape) / 2  # many exact ties between levels
    return x.astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_blocks_have_the_bytes_of_gguf(general_backend, rng, format, dtype):
    x = varied_rows(rng, dtype)
    x[x == 0] = 0  # the sign that min() gives a zero is unspecified
    blocks = general_backend.call(fatattn.quantize, x, format)
    assert same_bits(blocks, stored_as(x, format))
    expected = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format.upper()])
    np.testing.assert_array_equal(
        general_backend.call(fatattn.dequantize, blocks, format), expected
    )
    np.testing.assert_allclose(fatattn.reference.dequantize(blocks, format), expected, rtol=1e-6)


@pytest.mark.parametrize("format", ["fp16", "bf16", "fp8_e4m3", "fp8_e5m2"])
def test_plain_formats_round_to_nearest_and_saturate(general_backend, rng, format):
    every_fp16 = np.arange(65536, dtype=np.uint16).view(np.float16).astype(np.float32)
    any_bits = rng.integers(0, 2**32, 65536, np.uint32).view(np.float32)
    every_fp16 = every_fp16[~np.isnan(every_fp16)]
    x = np.concatenate([every_fp16, any_bits, np.nextafter(every_fp16, np.float32(1))])
    x = x[~np.isnan(x)]
    largest = float(ml_dtypes.finfo(PLAIN_TYPES[format]).max)
    stored = general_backend.call(fatattn.quantize, x, format)
    assert same_bits(stored, np.clip(x, -largest, largest).astype(PLAIN_TYPES[format]))
    assert same_bits(general_backend.call(fatattn.dequantize, stored, format), stored.astype("f4"))


@pytest.mark.parametrize("format", NARROW_FORMATS)
def test_nan_survives_quantizing(general_backend, rng, format):
    x = randn(rng, 64, dtype=np.float32)
    x[40] = np.nan
    values = general_backend.call(
        fatattn.dequantize, general_backend.call(fatattn.quantize, x, format), format
    )
    assert np.isnan(values[40]) and np.isfinite(values[:32]).all()


@pytest.mark.parametrize("dtype", ["float16", BF16, np.dtype("float32")], ids=str)
def test_strided_and_many_axes(general_backend, rng, dtype):
    x = randn(rng, 2, 3, 2, 4, 3, 128).transpose(4, 1, 3, 0, 2, 5)[..., ::2]
    blocks = general_backend.call(fatattn.quantize, x, "q5_1")
    assert same_bits(blocks, stored_as(np.ascontiguousarray(x), "q5_1"))
    values = general_backend.call(fatattn.dequantize, blocks[::-1], "q5_1", dtype)
    expected = fatattn.reference.dequantize(blocks[::-1], "q5_1").astype(np.float32)
    assert same_bits(values, expected.astype(values.dtype)) and values.dtype == np.dtype(dtype)


def test_no_rows(general_backend):
    assert general_backend.call(fatattn.quantize, np.zeros((0, 64), BF16), "q4_0").shape == (0, 36)


@pytest.mark.parametrize(
    ("k_format", "v_format", "dim"),
    [(k, v, 96) for k, v in zip(NARROW_FORMATS, NARROW_FORMATS[::-1], strict=True)]
    + [("q8_0", "q4_0", 64), ("bf16", "fp8_e4m3", 46), ("fp32", "fp16", 7)],
)
def test_append_writes_its_slots_and_nothing_else(general_backend, rng, k_format, v_format, dim):
    fused = randn(rng, 6, 6, dim + 1)[..., 1:]
    k, v = fused[:, :3], fused[:, 3:]
    slots = ints([19, -1, 0, 7, -100, 8], np.int64)
    caches = [
        stored_as(randn(rng, 3, 4, 5, dim), format).swapaxes(0, 2)
        for format in (k_format, v_format)
    ]
    caches = [cache[..., :3, :] for cache in caches]
    expected = [cache.copy() for cache in caches]
    for cache, tokens, format in zip(expected, (k, v), (k_format, v_format), strict=True):
        used = slots[slots >= 0]
        cache[used // 4, used % 4] = stored_as(np.ascontiguousarray(tokens), format)[slots >= 0]
    placed = general_backend.place(caches)
    general_backend.call(
        fatattn.append_kv, k, v, *placed, slots, k_format=k_format, v_format=v_format
    )
    assert all(same_bits(cache.get(), want) for cache, want in zip(placed, expected, strict=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("format", ["fp16", "bf16", "fp8_e4m3", "q8_0", "q4_0"])
def test_aligned_rows_are_appended_as_quantize_gives_them(general_backend, rng, format, dtype):
    """Those have a kernel of their own, in which several lanes share a block."""
    k = varied_rows(rng, dtype).reshape(100, 15, 96)
    k[7, 3, 70] = np.nan
    v = np.ascontiguousarray(k[::-1, :, :64])
    slots = rng.permutation(108)[:100]
    slots[[5, 50]] = -1
    stored = [fatattn.quantize(x, format) for x in (k, v)]
    expected = [np.ones((9, 12, *x.shape[1:]), x.dtype) for x in stored]
    placed = general_backend.place([cache.copy() for cache in expected])
    for cache, rows in zip(expected, stored, strict=True):
        cache[divmod(slots[slots >= 0], 12)] = rows[slots >= 0]
    general_backend.call(fatattn.append_kv, k, v, *placed, slots, k_format=format, v_format=format)
    for cache, wanted in zip(placed, expected, strict=True):
        np.testing.assert_array_equal(
            *(fatattn.dequantize(x, format) for x in (cache.get(), wanted))
        )


def test_append_divides_by_the_scale_and_saturates(general_backend, rng):
    x = 100 * randn(rng, 8, 2, 64, dtype=np.float32)
    per_head = np.float32([0.3, 7])
    caches = general_backend.place([np.zeros((1, 8, 2, 64), ml_dtypes.float8_e4m3fn) for _ in "kv"])
    slots = np.arange(8, dtype=np.int32)
    general_backend.call(fatattn.append_kv, x, x, *caches, slots, k_scale=0.11, v_scale=per_head)
    for cache, scale in zip(caches, (np.float32(0.11), per_head[:, None]), strict=True):
        assert same_bits(cache.get()[0], stored_as(np.clip(x / scale, -448, 448), "fp8_e4m3"))


@pytest.mark.parametrize(("slots", "message"), [([0, 8], "slots.1. is 8"), ([3, 3], "3 twice")])
def test_bad_slots_are_refused_before_any_write(general_backend, rng, slots, message):
    x, cache = randn(rng, 2, 1, 64), general_backend.place(np.zeros((2, 4, 1, 64), BF16))
    with pytest.raises(ValueError, match=message):
        general_backend.call(
            fatattn.append_kv, x, x, cache, cache, ints(slots), options={"validate": True}
        )
    assert not cache.get().any()
