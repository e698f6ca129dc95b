"""append_kv with norms and rotary embedding."""

import numpy as np
import pytest

import fatattn
from fatattn import reference
from harness import BF16, NARROW_FORMATS, assert_rounded, ints, randn, same_bits, stored_as

SLOTS, POSITIONS = ints([5, -1, 0, 11, 6]), ints([3, 8, -1, 0, 8], np.int64)
IS_KEPT = SLOTS >= 0


@pytest.fixture
def backend(general_backend):
    return general_backend


def tables(rng, pairs, dtype=np.float32):
    """Halves of one array, as engines keep them."""
    angles = rng.uniform(0, 7, (9, pairs))
    cos, sin = np.split(np.concatenate([np.cos(angles), np.sin(angles)], 1).astype(dtype), 2, 1)
    return {"positions": POSITIONS, "cos": cos, "sin": sin}


def written(backend, k, v, format="fp32", **arguments):
    """The rows of the slots in use. No other may change."""
    likes = [stored_as(x, format) for x in (k, v)]
    caches = [backend.poisoned((3, 4, *x.shape[1:]), x.dtype) for x in likes]
    formats = {"k_format": format, "v_format": format}
    backend.call(fatattn.append_kv, k, v, *caches, SLOTS, **formats, **arguments)
    rows = [cache.get().reshape(12, *cache.view.shape[2:]) for cache in caches]
    assert all((np.delete(x, SLOTS[IS_KEPT], 0).view(np.uint8) == 0xFF).all() for x in rows)
    return [x[SLOTS[IS_KEPT]] for x in rows]


def test_the_reference_on_a_case_worked_by_hand():
    x, cos, sin = np.array([[[1.0, 2, 3, 4, 5]]]), np.array([[0.0, 1]]), np.array([[1.0, 0]])
    turned = [reference._rotated(x, None, [0], cos, sin, pairing) for pairing in (False, True)]
    assert [x.ravel().tolist() for x in turned] == [[-3, 2, 1, 4, 5], [-2, 1, 3, 4, 5]]


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("has_norms", [False, True])
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize(
    ("dim", "pairs"),
    [(128, 64), (256, 32), (96, 24), (16, 8), (576, 288), (7, 3), (80, 0), (80, 10)],
)
def test_q_turns_in_place_and_k_on_its_way(backend, rng, dim, pairs, dtype, has_norms, interleaved):
    fused, value_dim = randn(rng, 5, 7, dim, dtype=dtype), min(dim - 2, 8)
    q, k, v = np.split(fused.copy(), [3, 5], 1)
    norms = [randn(rng, dim) if has_norms else None for _ in "qk"]
    turn = tables(rng, pairs, np.float32 if interleaved else dtype) | {"interleaved": interleaved}
    exact = [
        reference._rotated(x, norm, **turn, eps=0.1) for x, norm in zip((q, k), norms, strict=True)
    ]
    own = backend.place(fused)
    keys, values = written(
        backend, k, v[..., :value_dim], q=own.viewed(lambda x: x[:, :3]), q_norm=norms[0],
        k_norm=norms[1], eps=0.1, **turn,
    )  # fmt: skip
    assert_rounded(own.get()[:, :3], exact[0])
    assert_rounded(keys, exact[1][IS_KEPT])
    assert same_bits(own.view[:, 3:5], k)
    assert same_bits(values, v[IS_KEPT, :, :value_dim].astype("f4"))


@pytest.mark.parametrize("format", NARROW_FORMATS)
@pytest.mark.parametrize("pairs", [48, 44])
@pytest.mark.parametrize("v_scale", [0.7, 1])
def test_a_key_is_rounded_once_to_any_format(backend, rng, format, pairs, v_scale):
    k, v = randn(rng, 2, 5, 2, 160)
    settings = tables(rng, pairs) | {"k_norm": randn(rng, 160), "k_scale": np.float32([0.3, 2])}
    wide = written(backend, k, v, **settings, v_scale=v_scale)
    narrow = written(backend, k, v, format, **settings, v_scale=v_scale)
    assert all(same_bits(x, stored_as(y, format)) for x, y in zip(narrow, wide, strict=True))
    exact = reference._rotated(
        k, settings["k_norm"], POSITIONS, settings["cos"], settings["sin"], False
    )
    assert_rounded(wide[0], exact[IS_KEPT] / settings["k_scale"][:, None])
    assert same_bits(wide[1], v[IS_KEPT].astype("f4") / np.float32(v_scale))


@pytest.mark.parametrize("channels", [slice(64), slice(1, 65), slice(0, 128, 2)])
def test_a_norm_alone_beside_wider_values(backend, rng, channels):
    v = randn(rng, 5, 2, 136)
    k, weights = v[..., channels], randn(rng, 128)[channels]
    keys, values = written(backend, k, v, k_norm=weights)
    assert same_bits(values, v[IS_KEPT].astype("f4"))
    assert_rounded(keys, reference._rotated(k, weights, None, None, None, False)[IS_KEPT])


K, CACHE, COS = np.zeros((5, 2, 8), "f4"), np.zeros((3, 4, 2, 8), "f4"), np.zeros((9, 4), "f4")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sin": None}, "positions, cos and sin come all together or not at all"),
        ({"q_norm": K[0, 0]}, "q_norm needs q"),
        (dict.fromkeys(["cos", "sin", "positions"]) | {"q": K.copy()}, "neither cos nor q_norm"),
        ({"cos": np.zeros((9, 8), "f4")}, "cos has 8 columns, but a head of 8 has only 4 pairs"),
        ({"sin": COS[:8]}, "cos's shape"),
        ({"positions": POSITIONS + 1}, r"positions\[1\] is 9, but cos has 9 rows"),
        ({"q": K[:4].copy()}, "with the tokens and channels of k"),
        ({"q": K}, "q must not share memory with k"),
        ({"v_cache": CACHE}, "v_cache must not share memory with k_cache"),
        ({"k_norm": COS[0]}, r"k_norm has shape \[4\]; it must be \[8\]"),
        ({"interleaved": "no"}, "interleaved must be True or False"),
    ],
)
def test_it_names_what_is_wrong(changes, message):
    arrays = {"k": K, "v": K, "k_cache": CACHE, "v_cache": CACHE.copy(), "slots": SLOTS}
    with pytest.raises((ValueError, TypeError), match=message):
        fatattn.append_kv(**arrays | {"positions": POSITIONS, "cos": COS, "sin": COS} | changes)
