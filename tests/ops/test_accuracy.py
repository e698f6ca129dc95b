"""The accuracy bound can fail, and holds at any length."""

import numpy as np
import pytest

import fatattn
from fatattn import reference
from fatattn._accuracy import promise
from harness import BF16, assert_matches, ints, randn, stored_as

TYPES = [BF16, np.float16, np.float32]


@pytest.fixture(params=[*TYPES, "q8_0"], ids=str)
def prompt(request, rng):
    """The arguments of a causal prompt of 2,048 tokens."""
    q, k, v = randn(rng, 3, 1, 2048, 1, 64, dtype=np.float32)
    if request.param == "q8_0":
        caches = {"k": stored_as(k, "q8_0"), "v": stored_as(v, "q8_0")}
        return {
            "q": q.astype(BF16),
            **caches,
            "k_format": "q8_0",
            "v_format": "q8_0",
            "causal": True,
        }
    return dict(zip("qkv", np.stack([q, k, v]).astype(request.param), strict=True), causal=True)


def test_an_error_in_the_small_rows_of_a_prompt_is_rejected(prompt):
    out, promised = fatattn.attention(**prompt), promise(**prompt)
    assert promised.out_excess(out) <= 1
    for rows in (slice(1024, None), 1024, 2047):
        spoiled = out.copy()
        spoiled[:, rows] *= 1.1
        assert promised.out_excess(spoiled) > 2


def test_dropped_keys_are_rejected_by_the_lse(prompt):
    last = prompt | {"q": prompt["q"][:, -1:]}
    promised = promise(**last)
    assert promised.lse_excess(fatattn.attention(**last, return_lse=True)[1]) <= 1
    _, lse = fatattn.attention(**last, mask=np.arange(2048) >= 64, return_lse=True)
    assert promised.lse_excess(lse) > 2


def test_64_dropped_keys_show_among_a_hundred_thousand(rng):
    q, (k, v) = randn(rng, 1, 1, 1, 64), randn(rng, 2, 1, 100_000, 1, 64)
    _, lse = fatattn.attention(q, k[:, 64:], v[:, 64:], return_lse=True)
    assert promise(q, k, v).lse_excess(lse) > 2


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e-30])
def test_a_blind_row_must_be_exact(rng, value):
    q, k, v = randn(rng, 3, 1, 1, 1, 64)
    promised = promise(q, k, v, kv_lens=ints([0]))
    assert promised.out_excess(np.full(q.shape, value)) > 1
    assert promised.lse_excess(np.full(q.shape[:-1], value)) > 1


@pytest.mark.parametrize("part", [0, 1], ids=["out", "lse"])
def test_fatattn_check_rejects_both(command, monkeypatch, part):
    attention = fatattn._native.attention

    def spoiled(*arguments):
        result = attention(*arguments)
        if isinstance(result[0], np.ndarray) and result[0].shape[1] == 2048:
            result[part][:, 1024:] *= 1.1 if part == 0 else 1 + np.log(1 - 64 / 2048) / 8
        return result

    monkeypatch.setattr(fatattn._native, "attention", spoiled)
    monkeypatch.setattr("fatattn.cli._check._groups", lambda *_: [])
    status, text = command("check")
    assert status == 1 and "attention_cpu is wrong on CPU" in text


def long_cache(rng, backend, keys, dim, dtype):
    """Values of one sign, in pages that recur. On a GPU it has `keys`; elsewhere fewer."""
    pool = (1 + randn(rng, 61, 64, 1, dim, dtype=np.float32) / 10).astype(dtype)
    pages = (keys if backend.is_gpu else 40_000) // 64
    return pool, {"page_table": rng.integers(0, 61, (1, pages), np.int32)}


def assert_no_drift(out, exact):
    """Roundings cancel in the mean, so a loss in the sums shows far below the bound of a row."""
    drift = np.mean(out.astype(np.float64) / exact) - 1
    assert abs(drift) < (1.5e-3 if out.dtype == BF16 else 4e-4)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize(
    ("dim", "queries"), [(64, 1), (128, 3), (64, 200), (128, 40), (192, 40), (256, 40), (512, 40)]
)
def test_a_million_keys_do_not_drift(backend, rng, dim, queries, dtype):
    v, pages = long_cache(rng, backend, 1 << 20, dim, dtype)
    q, k = np.zeros((1, queries, 1, dim), dtype), randn(rng, *v.shape, dtype=dtype)
    out, _ = backend.attention(q, k, v, **pages, options={"splits": 1})
    exact = v.astype(np.float64).mean(1)[pages["page_table"][0]].mean(0)
    assert_no_drift(out, exact)
    assert np.abs(out.astype(np.float64) / exact - 1).max() < (6e-3 if dtype == BF16 else 1.2e-3)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize(("heads", "queries"), [(16, 1), (32, 1), (16, 9)])
def test_a_million_latent_keys_do_not_drift(backend, rng, heads, queries, dtype):
    pool, pages = long_cache(
        rng, backend, 1 << 20 if backend.tier != "simt" else 1 << 16, 576, dtype
    )
    if not backend.is_gpu:
        pages["page_table"] = pages["page_table"][:, :100]
    q, cache = np.zeros((1, queries, heads, 576), dtype), pool[:, :, 0]
    settings = {"scale": 0.1, "causal": False, "options": {"splits": 1}}
    out = backend.call(fatattn.mla, q, cache, **pages, **settings)
    assert_no_drift(
        out, cache[..., :512].astype(np.float64).mean(1)[pages["page_table"][0]].mean(0)
    )


def test_a_long_prompt_does_not_drift_with_default_options(tensor_backend, rng):
    v, pages = long_cache(rng, tensor_backend, 1 << 20, 128, np.float16)
    q = np.zeros((1, 2048, 16, 128), np.float16)
    out, _ = tensor_backend.attention(q, v, v, **pages)
    assert_no_drift(out, v.astype(np.float64).mean(1)[pages["page_table"][0]].mean(0))


def rising(rng, keys, dim, dtype):
    """Keys whose scores peak every 20,000, each peak above the last from either end."""
    k = randn(rng, 1, keys, 1, dim, dtype=np.float32)
    peaks = np.arange(500, keys, 20_000)
    k[0, peaks, 0, 0] = 3 * (9 - np.abs(peaks / keys - 0.5) * 6) * dim**0.5 / 12
    return k.astype(dtype)


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("form", ["plain", "masked", "fp32", "strided", "decode"])
def test_sums_that_are_set_aside_follow_the_softmax(tensor_backend, rng, form, splits):
    keys = 270_000 if form == "decode" else 70_000 * splits
    q = randn(
        rng,
        1,
        2 if form == "decode" else 19,
        2,
        64,
        dtype=np.float32 if form == "fp32" else np.float16,
    )
    q[..., 0] = 4
    k, v = rising(rng, keys, 64, np.float16), randn(rng, 1, keys, 1, 72, dtype=np.float16) + 1
    arguments = {"causal": True}
    if form == "masked":
        arguments["mask"] = (np.arange(keys) + 3000) % 16384 > 6000
    out = {"out": np.empty((72, 2, 19, 1), q.dtype).T} if form == "strided" else {}
    results = tensor_backend.attention(q, k, v, **arguments, **out, options={"splits": splits})
    assert_matches(*results, q, k, v, **arguments)


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("heads", [5, 20, 40])
def test_latent_sums_that_are_set_aside_follow_the_softmax(tensor_backend, rng, heads, splits):
    q, cache = randn(rng, 1, 1, heads, 576, dtype=np.float16), rising(rng, 70_000, 576, np.float16)
    q[..., 0] = 4
    arguments = {"q": q, "cache": cache[:, :, 0], "scale": 576**-0.5}
    results = tensor_backend.call(
        fatattn.mla, **arguments, return_lse=True, options={"splits": splits}
    )
    assert_matches(*results, **reference._mla_as_attention(**arguments))


def test_a_result_with_its_axes_in_another_order_is_refused(rng):
    q, k, v = randn(rng, 2, 3, 4, 32), *randn(rng, 2, 2, 9, 4, 32)
    promised = promise(q, k, v)
    with pytest.raises(ValueError, match="broadcast"):
        promised.out_excess(promised.out.reshape(2, 4, 3, 32))
    with pytest.raises(ValueError, match="broadcast"):
        promised.lse_excess(promised.lse.reshape(2, 4, 3))
