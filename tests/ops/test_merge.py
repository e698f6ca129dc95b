import numpy as np
import pytest

import fatattn
from harness import BF16, assert_matches, randn, same_bits


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("shape", [(7,), (5, 64), (9, 3, 46), (2, 3, 4, 128)])
def test_stacked_and_listed_parts_match_float64(general_backend, rng, shape, dtype):
    outs, lses = randn(rng, 5, *shape, dtype=dtype), 30 * randn(rng, 5, *shape[:-1], dtype="f4")
    out, lse = general_backend.call(fatattn.merge, outs, lses)
    exact, exact_lse = fatattn.reference.merge(outs, lses)
    tolerance = {np.float32: 1e-5, np.float16: 1e-3, BF16: 8e-3}[dtype]
    np.testing.assert_allclose(out.astype(np.float64), exact, rtol=tolerance, atol=1e-5)
    np.testing.assert_allclose(lse, exact_lse, rtol=1e-6, atol=1e-6)
    listed = general_backend.call(fatattn.merge, list(outs), [lses[i, ...] for i in range(5)])
    assert same_bits(listed[0], out) and same_bits(listed[1], lse)


def test_merging_split_attention_gives_the_whole(general_backend, rng):
    q, k, v = (randn(rng, 2, n, 4, 64, dtype=np.float32) for n in (3, 300, 300))
    sinks = randn(rng, 4)
    parts = [
        general_backend.attention(
            q, k[:, keys], v[:, keys], sinks=sinks if keys.start == 0 else None
        )
        for keys in (slice(0, 100), slice(100, 100), slice(100, 300))
    ]
    out, lse = general_backend.call(fatattn.merge, *map(list, zip(*parts, strict=True)))
    assert_matches(out, lse, q, k, v, sinks=sinks)


def test_an_empty_part_is_neutral(general_backend, rng):
    x, x_lse = randn(rng, 3, 4, 64), randn(rng, 3, 4, dtype=np.float32)
    x[0, 0, 0] = -0.0
    empty, empty_lse = np.full_like(x, np.nan), np.full_like(x_lse, -np.inf)
    out, lse = general_backend.call(fatattn.merge, [empty, x], [empty_lse, x_lse])
    assert same_bits(out, x) and same_bits(lse, x_lse)
    out, lse = general_backend.call(fatattn.merge, [empty, empty], [empty_lse, empty_lse])
    assert same_bits(out, np.zeros_like(x)) and same_bits(lse, empty_lse)


def test_more_parts_than_one_call_lists(rng):
    outs, lses = randn(rng, 50, 3, 8, dtype=np.float32), randn(rng, 50, 3, dtype=np.float32)
    assert same_bits(fatattn.merge(list(outs), list(lses))[0], fatattn.merge(outs, lses)[0])
