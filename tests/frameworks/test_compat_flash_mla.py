"""FlashMLA's sparse and fp8 calls, against float64."""

import numpy as np
import pytest

import fatattn
from fatattn.compat import flash_mla
from fatattn.reference._latent import _mla_as_attention
from harness import assert_matches
from latent_problems import random_cache, random_lists
from tensors import all_to_numpy, assert_lse, ints, randn, to_numpy, torch


def on(device, x):
    return torch.from_numpy(x.copy()).to(device)


def plain(q, **arguments):
    return _mla_as_attention(to_numpy(q), **all_to_numpy(arguments))


@pytest.mark.parametrize("stored_as", [torch.uint8, torch.int8, torch.float8_e4m3fn])
@pytest.mark.parametrize("is_sparse", [True, False])
def test_decode_from_an_fp8_cache(device, rng, is_sparse, stored_as):
    cache = on(device, random_cache(rng, "fp8_ds_mla", 576)["cache"])
    q, lengths = randn(device, 2, 2, 64, 576), ints(device, [100, 7])
    table, indices = ints(device, [[4, 1], [0, 5]]), on(device, random_lists(rng, 768, 2, 2, 128))
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache[:, :, None].view(stored_as), table, lengths, 512, *flash_mla.get_mla_metadata(),
        causal=not is_sparse, is_fp8_kvcache=True, indices=indices if is_sparse else None,
    )  # fmt: skip
    keys = {"indices": indices} if is_sparse else {"page_table": table, "kv_lens": lengths}
    exact = plain(q, cache=cache, cache_format="fp8_ds_mla", scale=576**-0.5, **keys)
    assert lse.shape == (2, 64, 2)
    assert_matches(to_numpy(out), to_numpy(lse.mT), **exact)


@pytest.mark.parametrize("heads", [16, 64])
def test_two_lists_and_a_sink_that_the_lse_leaves_out(device, rng, heads):
    caches = [on(device, random_cache(rng, "fp8_ds_v4", 512, 9, size)["cache"]) for size in (64, 2)]
    lists = [on(device, random_lists(rng, slots, 3, 1, 300)) for slots in (576, 18)]
    lengths = ints(device, [300, 0, 5]), ints(device, [200, 0, 0])
    q, sinks = randn(device, 3, 1, heads, 512), randn(device, heads, dtype=torch.float32) + 5
    given = torch.full_like(q, torch.nan)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, caches[0][:, :, None], None, None, 512, flash_mla.get_mla_metadata()[0], None, 0.05,
        False, True, lists[0], sinks, caches[1][:, :, None], lists[1], *lengths, out=given,
    )  # fmt: skip
    exact = plain(
        q, cache=caches[0], cache_format="fp8_ds_v4", scale=0.05, indices=lists[0],
        index_lens=lengths[0], extra_cache=caches[1], extra_indices=lists[1],
        extra_index_lens=lengths[1],
    )  # fmt: skip
    assert out is given
    assert_matches(to_numpy(out), None, **exact, sinks=to_numpy(sinks))
    assert_lse(lse[..., 0].T.contiguous(), float("inf"), **exact)


@pytest.mark.parametrize(("tokens", "heads", "dim"), [(3, 16, 576), (3, 64, 512), (200, 64, 576)])
@pytest.mark.parametrize("has_sink", [True, False])
def test_sparse_prefill(device, rng, has_sink, tokens, heads, dim):
    q, kv = randn(device, tokens, heads, dim), randn(device, 90, 1, dim)
    indices, lengths = rng.integers(-9, 99, (tokens, 400), np.int32), rng.integers(300, 400, tokens)
    lengths[1] = 0
    sinks = randn(device, heads, dtype=torch.float32) + 5 if has_sink else None
    out, greatest, lse = flash_mla.flash_mla_sparse_fwd(
        q, kv, on(device, indices)[:, None], 0.07, 512, sinks, ints(device, lengths)
    )
    exact = plain(q, cache=kv, scale=0.07, indices=indices, index_lens=lengths)
    assert_matches(to_numpy(out), None, **exact, sinks=to_numpy(sinks))
    assert_lse(lse.T.contiguous(), float("inf"), **exact)
    is_listed = (indices[..., None] == np.arange(90)) & (np.arange(400) < lengths[:, None])[
        ..., None
    ]
    scores = 0.07 * (q.double() @ kv[:, 0].double().T).cpu().numpy()
    expected = np.where(is_listed.any(1)[:, None], scores, -np.inf).max(-1)
    np.testing.assert_allclose(to_numpy(greatest), expected, atol=1e-4)


def test_sparse_prefill_compiles(device):
    inputs = randn(device, 2, 8, 576), randn(device, 9, 1, 576), ints(device, [[[1, 5]], [[8, -1]]])
    compiled = torch.compile(flash_mla.flash_mla_sparse_fwd, fullgraph=True, backend="aot_eager")
    results = compiled(*inputs, 0.1), flash_mla.flash_mla_sparse_fwd(*inputs, 0.1)
    assert all(map(torch.equal, *results))


def test_errors_name_their_cause():
    q, cache = randn("cpu", 1, 1, 8, 576), randn("cpu", 2, 64, 2, 576)
    call = ints("cpu", [[0]]), ints("cpu", [9]), 512, *flash_mla.get_mla_metadata()
    with pytest.raises(fatattn.UnsupportedError, match=r"attn_sink.*only with indices"):
        flash_mla.flash_mla_with_kvcache(q, cache, *call, attn_sink=torch.zeros(8))
    with pytest.raises(ValueError, match="656 or 584"):
        flash_mla.flash_mla_with_kvcache(q, cache, *call, is_fp8_kvcache=True)
    with pytest.raises(ValueError, match=r"\[pages, page_size, 1, D\]"):
        flash_mla.flash_mla_with_kvcache(q, cache, *call, indices=ints("cpu", [[[0]]]))
    with pytest.raises(ValueError, match=r"\[N, 1, D\] and \[T, 1, top\]"):
        flash_mla.flash_mla_sparse_fwd(q[0], cache[0], ints("cpu", [[[0]]]), 1.0)
