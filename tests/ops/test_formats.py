"""Attention over quantized caches, whose bytes come from the gguf package."""

import numpy as np
import pytest

from harness import BF16, BLOCK_FORMATS, NARROW_FORMATS, ints, paged, randn, stored_as


def awkward_rows(rng, *shape):
    """Random rows, among them blocks that are all zero, constant, or hold one outlier."""
    x = randn(rng, *shape, dtype=np.float32)
    x[:, 5::50, :, :32] = 0
    x[:, 6::50, :, 32:64] = -1.25
    x[:, 7::50, :, 9] = 20
    return x


@pytest.mark.parametrize("k_format", NARROW_FORMATS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_pair_of_formats(backend, rng, dim, k_format):
    keys = 4099 if backend.is_gpu else 259
    k, values = (
        stored_as(awkward_rows(rng, 1, keys, 1, dim), k_format),
        awkward_rows(rng, 1, keys, 1, dim),
    )
    for v_format in NARROW_FORMATS:
        v = stored_as(values, v_format)
        for queries, dtype in [(1, np.float16), (4, BF16), (8, np.float32)]:
            if backend.tier == "wgmma" and dtype == np.float32:
                continue  # test_prefill has those; see the manual on accuracy over few rows
            q = randn(rng, 1, queries, 4, dim, dtype=dtype)
            backend.check(q, k, v, causal=True, k_format=k_format, v_format=v_format)


@pytest.mark.parametrize("index", range(len(NARROW_FORMATS)), ids=NARROW_FORMATS)
def test_prompts_over_each_format(general_backend, rng, index):
    k_format, v_format = NARROW_FORMATS[index], NARROW_FORMATS[index - 2]
    k, v = (stored_as(awkward_rows(rng, 1, 600, 1, 128), format) for format in (k_format, v_format))
    q = randn(rng, 1, 512, 2, 128)
    general_backend.check(q, k, v, causal=True, k_format=k_format, v_format=v_format)


def test_fp32_beside_a_narrow_format(general_backend, rng):
    q, x = randn(rng, 1, 2, 4, 64, dtype=np.float32), randn(rng, 1, 300, 2, 64, dtype=np.float32)
    general_backend.check(q, x, stored_as(x, "q5_0"), v_format="q5_0")
    general_backend.check(q.astype(BF16), x.astype(BF16), x)


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_scales(backend, rng, format):
    q = randn(rng, 2, 2, 6, 128)
    k, v = (stored_as(30 * randn(rng, 2, 300, 3, 128), format) for _ in "kv")
    per_head = np.float32([0.01, 0.03, 0.05])
    backend.check(q, k, v, k_scale=0.02, v_scale=per_head)
    backend.check(q, k, v, k_scale=per_head, v_scale=np.array(0.1, np.float32))
    as_bytes = {"k_format": format, "v_format": format, "k_scale": per_head[:1]}
    backend.check(q, k.view(np.uint8), v.view(np.uint8), **as_bytes)


@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("format", ["fp16", "fp8_e4m3"])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_plain_fp16_steps_of_any_length(backend, rng, dim, format, queries, splits):
    """These get specialized variants, in which a warp may have no tile, one, or many."""
    lengths = [3, 17, 200, 1501]
    q = randn(rng, len(lengths), queries, 8, dim, dtype=np.float16)
    k, v = (stored_as(randn(rng, len(lengths), max(lengths), 2, dim), format) for _ in "kv")
    table, k, v = paged(rng, lengths, 5, k, v, spare_entry=-1)
    arguments = {"page_table": table, "kv_lens": ints(lengths), "causal": True}
    backend.check(q, k, v, **arguments, options={"splits": splits})


@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2"])
def test_every_fp8_value_is_read_exactly(backend, format):
    v = (
        np.arange(256, dtype=np.uint8)
        .view(stored_as(np.zeros(1), format).dtype)
        .reshape(1, 1, 1, 256)
    )
    out, _ = backend.attention(np.zeros((1, 1, 1, 256), np.float32), np.zeros_like(v), v)
    expected = v.astype(np.float32)
    is_finite = np.isfinite(expected)
    np.testing.assert_array_equal(out[is_finite], expected[is_finite])
    assert not np.isfinite(out[~is_finite]).any()


@pytest.mark.parametrize("format", ["fp16", "fp8_e4m3", *BLOCK_FORMATS])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bf16_queries_keep_their_range(backend, rng, format, size):
    q = randn(rng, 1, 2, 4, 128) * BF16(size)
    k, v = (stored_as(randn(rng, 1, 300, 1, 128), format) for _ in "kv")
    backend.check(q, k, v, scale=0.1 / size, k_format=format, v_format=format)


@pytest.mark.parametrize("format", BLOCK_FORMATS)
def test_bf16_queries_over_blocks_beyond_fp16(backend, rng, format):
    size = 1.4e4 if format[-1] == "1" else 1e5  # a block's minimum is itself fp16
    x = np.clip(randn(rng, 2, 1, 300, 1, 64, dtype=np.float32), -4, 5) * size
    k, v = (stored_as(part, format) for part in x)
    backend.check(randn(rng, 1, 1, 4, 64), k, v, scale=0.1 / size, k_format=format, v_format=format)


@pytest.mark.parametrize("format", ["fp16", "q8_0"])
def test_many_faint_keys_are_not_lost(backend, rng, format):
    keys = 30000
    mask = np.full(keys, -17.0, np.float32)
    mask[::64] = np.where(np.arange(keys)[::64] < 2000, 0, -17)
    values = np.ones((1, keys, 1, 64)) * 1000
    values[:, mask == 0] = 0
    q, k = np.zeros((1, 1, 1, 64), np.float16), randn(rng, 1, keys, 1, 64, dtype=np.float16)
    out, _ = backend.check(q, k, stored_as(values, format), mask=mask, v_format=format)
    assert out.min() > 0.03
