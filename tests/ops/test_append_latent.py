"""Writing latent caches."""

import numpy as np
import pytest

import fatattn
from fatattn._types import PACKED_SIZES
from fatattn.reference._latent import _packed
from harness import BF16, ints, randn, same_bits
from latent_problems import E4M3, with_page_stride


def written(backend, cache, x, slots, **arguments):
    placed = backend.place(cache)
    backend.call(fatattn.append_latent, x, placed, slots, **arguments)
    return placed.get()


def test_bytes_worked_by_hand(general_backend):
    x = np.zeros((1, 512), np.float32)
    x[0, [0, 1, 64, 128, 448]] = 448, -1, 449, 1e-5, 1.5
    page = written(
        general_backend, np.full((1, 2, 584), 9, np.uint8), x, ints([1]), cache_format="fp8_ds_v4"
    ).ravel()
    assert (page[:576] == 9).all() and (page[1152:1160] == 9).all()
    assert page[576 + np.array([0, 1, 64, 448, 449])].tolist() == [0x7E, 0xB8, 0x76, 0xC0, 0x3F]
    assert page[1160:].tolist() == [127, 128, *[127 - 22] * 5, 0]


@pytest.mark.parametrize("format", PACKED_SIZES)
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize(("page_size", "multiple"), [(64, 576), (2, 576), (3, 4)])
def test_packed_bytes(general_backend, rng, format, dtype, page_size, multiple):
    dim = PACKED_SIZES[format][0]
    sizes = 10 ** rng.uniform(-7, 3.5, (5, page_size, dim // 64)).repeat(64, -1)
    values = (randn(rng, 5, page_size, dim, dtype=np.float32) * sizes).astype(dtype)
    values[0, 0], values[0, 1, :128] = 0, 3.5  # whose scale is a power of two already
    expected, order = _packed(values, format), rng.permutation(5 * page_size)
    x = values.reshape(-1, dim)[order]
    for parts in {"x": x}, {"x": x[:, :-64].copy(), "k_rope": x[:, -64:]}:
        cache = with_page_stride(np.full_like(expected, 0xFF), multiple)
        assert same_bits(
            written(general_backend, cache, **parts, slots=order, cache_format=format), expected
        )


@pytest.mark.parametrize("format", PACKED_SIZES)
def test_a_negative_slot_is_skipped(general_backend, rng, format):
    dim, size = PACKED_SIZES[format]
    x = randn(rng, 3, dim)
    cache = written(
        general_backend,
        np.full((3, 1, size), 7, np.uint8),
        x,
        ints([-1, 1, -5]),
        cache_format=format,
    )
    assert (cache[::2] == 7).all() and same_bits(cache[1:2], _packed(x[None, 1:2], format))


@pytest.mark.parametrize(
    ("dtype", "scale"), [(BF16, None), (E4M3, 0.004), (E4M3, np.array([2], np.float32))]
)
def test_plain_caches(general_backend, rng, dtype, scale):
    x, slots = randn(rng, 4, 576), ints([9, -1, 0, 4])
    expected = np.ones((10, 576), dtype)
    divided = x.astype(np.float32) / np.float32(1 if scale is None else scale)
    expected[[9, 0, 4]] = divided.clip(-448, 448)[[0, 2, 3]]
    for parts in (
        {"x": x},
        {"x": x[:, :512], "k_rope": x[:, 512:]},
        {"x": x[:, :5], "k_rope": x[:, 5:]},
    ):
        cache = written(
            general_backend, np.ones((2, 5, 576), dtype), **parts, slots=slots, cache_scale=scale
        )
        assert same_bits(cache.reshape(10, 576), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.zeros((2, 512), BF16)}, "576 channels in fp8_ds_mla, but x has 512"),
        ({"slots": ints([0, 8])}, r"slots\[1\] is 8, but the cache has 8 slots"),
        ({"slots": ints([3, 3])}, "holds 3 twice"),
        ({"cache_scale": 2.0}, "holds its own scales"),
    ],
)
def test_errors_name_their_cause_and_write_nothing(changes, message):
    cache = np.zeros((2, 4, 656), np.uint8)
    arguments = {"x": np.ones((2, 576), BF16), "slots": ints([0, 1])} | changes
    with pytest.raises(ValueError, match=message):
        fatattn.append_latent(**arguments, cache=cache, cache_format="fp8_ds_mla")
    assert not cache.any()
