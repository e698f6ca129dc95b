"""explain, options and warnings, in the installed library."""

import re
import warnings

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray
from fatattn.cli._shapes import workload_of
from harness import BF16, Backend, bf16_arch, randn

shape = DeviceArray.placeholder


def on_cpu(*sizes, dtype=BF16):
    return shape(sizes, dtype, device=-1)


@pytest.fixture
def arch():
    return bf16_arch()


def decide(arch, queries=1, dim=128, batch=2, keys=4096, **options):
    q, k = on_cpu(batch, queries, 32, dim), on_cpu(batch, keys, 8, dim)
    return fatattn.explain("attention", q, k, k, arch=arch, options=fatattn.Options(**options))


def test_a_decision_names_its_kernel_and_what_was_refused(arch):
    decision = decide(arch)
    assert (decision.kernel, decision.tier, decision.fallback) == (
        "decode_mma_d128_r8_bf16",
        "mma",
        None,
    )
    decision = decide(arch, dim=100)
    assert decision.tier == "simt" and "multiples of 8" in decision.fallback
    assert f"refused: decode_mma: {decision.fallback}" in str(decision)
    assert decide(None).kernel == "attention_cpu"


@pytest.mark.parametrize(
    "extra",
    [
        {"q": on_cpu(2, 1, 32, 128, dtype="f4")},
        {"v": on_cpu(2, 99, 8, 128, dtype="f2")},
        {"v": on_cpu(2, 99, 8, 96)},
        {"mask": on_cpu(99, dtype="?")},
        {"sinks": on_cpu(32, dtype="f4")},
        {"alibi_slopes": on_cpu(32, dtype="f4")},
        {"k_scale": on_cpu(8, dtype="f4")},
        {"v_scale": on_cpu(8, dtype="f4")},
        {"softcap": 30.0},
        {"options": fatattn.Options(batch_invariant=True)},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_a_specialized_kernel_gets_no_call_that_needs_what_it_lacks(arch, extra):
    arrays = {"q": on_cpu(2, 1, 32, 128), "k": on_cpu(2, 99, 8, 128), "v": on_cpu(2, 99, 8, 128)}
    assert fatattn.explain("attention", **arrays, arch=arch).kernel == "decode_mma_d128_r8_bf16"
    assert fatattn.explain("attention", **arrays | extra, arch=arch).kernel == "decode_mma_d128_r8"


def test_a_mixed_batch_keeps_short_requests_on_the_decode_kernel_of_a_small_card(arch):
    q, k = on_cpu(300, 8, 64), on_cpu(4, 999, 8, 64)
    small, large = (
        fatattn.explain(fatattn.attention, q, k, k, cu_seqlens_q=on_cpu(5, dtype="i4"), arch=card)
        for card in ("sm_86", arch)
    )
    assert re.fullmatch(r"decode_mma_d64_r8_bf16\+prefill_mma_d64_\w+", small.kernel)
    assert re.fullmatch(r"prefill_mma_d64_\w+", large.kernel)


def test_many_single_tokens_beside_a_prompt_leave_prefill_mma(arch):
    def kernel(others, tokens_each, prompt=512):
        q, k = on_cpu(prompt + others * tokens_each, 32, 128), on_cpu(others + 1, 999, 8, 128)
        packing = {"cu_seqlens_q": on_cpu(others + 2, dtype="i4"), "max_seqlen_q": prompt}
        options = fatattn.Options(tier="mma")
        return fatattn.explain("attention", q, k, k, **packing, arch=arch, options=options).kernel

    assert kernel(63, 1).startswith("decode_mma")
    assert {kernel(3, 1)[:11], kernel(63, 5)[:11], kernel(63, 1, 40)[:11]} == {"prefill_mma"}


def test_huge_packed_batches_are_planned_without_overflow_or_refused(arch):
    def plan(sequences):
        q, k = on_cpu(2**42, 1, 8), on_cpu(16, 1, 8)
        bounds = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], on_cpu(sequences + 1, dtype="i8"))
        options = fatattn.Options(tier="simt")
        return str(fatattn.explain("attention", q, k, k, **bounds, arch=arch, options=options))

    assert 2**32 < max(map(int, re.findall(r"(\d+) blocks", plan(2**32)))) < 2**42
    with pytest.raises(ValueError, match=r"4294967297 sequences; the limit is 2\^32"):
        plan(2**32 + 1)


def test_single_tokens_beside_a_prompt_get_the_kernel_with_the_fewest_rows(arch):
    q, k = on_cpu(300, 32, 128), on_cpu(4, 999, 8, 128)
    decision = fatattn.explain(
        "attention", q, k, k, cu_seqlens_q=on_cpu(5, dtype="i4"), arch="sm_86"
    )
    assert decision.kernel.startswith("decode_mma_d128_r8_bf16+decode_mma_d128_r32+prefill_")
    assert re.findall(r"of (\d+) to (\d+) query", str(decision)) == [
        ("1", "2"),
        ("3", "8"),
        ("9", "300"),
    ]


def test_the_crossover_counts_rows_and_a_short_chunk_splits_its_keys(arch):
    kernels = [decide(arch, queries).kernel.split("_")[0] for queries in (8, 17)]
    assert kernels == ["decode", "prefill"]
    assert "cut into at most" in str(decide(arch, queries=64, batch=1, keys=16384))
    assert "not split" in str(decide(arch, queries=4096, batch=1, keys=16384))


@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"splits": 5}], ids=str)
def test_a_workspace_serves_every_smaller_call(arch, rng, options):
    for _ in range(200):
        larger = {
            "batch": 1 << rng.integers(9),
            "queries": rng.integers(1, 20),
            "keys": 1 << rng.integers(19),
        }
        smaller = {name: rng.integers(1, size + 1) for name, size in larger.items()}
        sizes = [
            decide(arch, **{k: int(n) for k, n in bounds.items()}, **options).workspace_bytes
            for bounds in (smaller, larger)
        ]
        assert sizes[0] <= sizes[1]


@pytest.mark.parametrize("queries", [1, 8, 127])
def test_scratch_for_a_quantized_cache_does_not_grow_with_the_context_of_few_rows(arch, queries):
    sizes = set()
    for keys in (4096, 32768, 262144):
        q, k = on_cpu(1, queries, 32, 128), on_cpu(1, keys, 8, 72, dtype="u1")
        sizes.add(
            fatattn.explain(
                "attention", q, k, k, k_format="q4_0", v_format="q4_0", arch=arch
            ).workspace_bytes
        )
    assert len(sizes) == 1 and sizes.pop() < 32 << 20


def decide_kda(arch, options=None, **changes):
    arguments = workload_of("kimi-linear", **changes).arguments(lambda _, *array: shape(*array, -1))
    return fatattn.explain("kda", **arguments, arch=arch, options=fatattn.Options(**options or {}))


@pytest.mark.parametrize("gate", ["bounded", "softplus", "scalar"])
def test_kda_stays_on_tensor_cores_with_little_scratch(arch, gate):
    decision = decide_kda(arch, heads=96, gate=gate)
    assert decision.tier.endswith("mma") and decision.workspace_bytes < 40e6
    sizes = [decide_kda(arch, heads=2, queries=1 << bits).workspace_bytes for bits in range(20)]
    assert sizes == sorted(sizes)


def test_what_is_a_fallback_for_kda(arch):
    for meant_for_simt in ({"queries": 1}, {"dtype": "fp32"}):
        assert decide_kda(arch, {"strict": True}, **meant_for_simt).tier == "simt"
    assert decide_kda(arch, {"strict": True}, dim=256).tier == "mma"
    with pytest.raises(fatattn.UnsupportedError, match="strict is on, and kda"):
        decide_kda(arch, {"strict": True}, dim=100)


@pytest.mark.parametrize("value", ["simt", " SIMT\r", '"simt"'])
def test_the_environment_gives_defaults_that_options_override(arch, monkeypatch, value):
    monkeypatch.setenv("FATATTN_TIER", value)
    assert decide(arch).tier == "simt"
    assert decide(arch, tier="auto").tier == decide(arch, tier="mma").tier == "mma"


def test_each_variable_is_honoured(arch, monkeypatch):
    for name, value, words in [
        ("SPLITS", "7", "at most 7 parts"),
        ("AS_ARCH", "7.5", "as sm_75"),
        ("BATCH_INVARIANT", "True", "at most 8 parts"),
        ("TIER", "", "tier mma"),
    ]:
        with monkeypatch.context() as patch:
            patch.setenv(f"FATATTN_{name}", value)
            assert words in str(decide(arch))
    monkeypatch.setenv("FATATTN_STRICT", "on")
    monkeypatch.setenv("CUDA_ARCHS", "banana")  # a build setting, which means nothing now
    with pytest.raises(fatattn.UnsupportedError, match="strict is on"):
        decide(arch, dim=100)
    assert decide(arch, dim=100, strict=False).tier == "simt"


@pytest.mark.parametrize(
    "name",
    ["TIER", "AS_ARCH", "SPLITS", "STRICT", "BATCH_INVARIANT", "ALLOW_UNVERIFIED", "VALIDATE"],
)
def test_a_bad_variable_is_named(monkeypatch, name):
    monkeypatch.setenv(f"FATATTN_{name}", "banana")
    with pytest.raises(ValueError, match=f"FATATTN_{name} is 'banana'; it must be"):
        decide(None)


def test_a_missing_driver_is_explained(info):
    if not info["problem"]:
        pytest.skip("this machine has a GPU")
    x = shape((1, 1, 1, 64), BF16)
    with pytest.raises(RuntimeError, match=r"driver|CPU alone"):
        fatattn.attention(x, x, x)


@pytest.mark.gpu
def test_a_fallback_warns_once_for_each_cause(info, rng):
    if "decode_mma" not in info["devices"][0]["images"]:
        pytest.skip("this build has no mma tier for this GPU")
    backend, k = Backend("auto"), randn(rng, 1, 50, 1, 64)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            backend.check(k[:, :1], k, k)
            backend.check(k[:, :1].astype("f4"), k.astype("f4"), k.astype("f4"))
            backend.check(k[:, :1, :, :60], k[..., :60], k)
            backend.check(k, k, k)
            backend.check(k, np.asfortranarray(k), k)
    assert [warning.category for warning in caught] == [fatattn.FallbackWarning] * 2
    assert "multiples of 8" in str(caught[0].message) and caught[0].filename.endswith("harness.py")
    with pytest.raises(fatattn.UnsupportedError):
        backend.attention(k, np.asfortranarray(k), k, options={"strict": True})


@pytest.mark.gpu
def test_a_build_without_tensor_core_kernels_says_so(info, rng):
    device = info["devices"][0]
    if device["sm"] < 80 or "decode_mma" in device["images"]:
        pytest.skip("this build has what this GPU can use")
    k = randn(rng, 1, 50, 1, 64)
    with pytest.warns(fatattn.FallbackWarning, match="rebuild with the GPU in CUDA_ARCHS"):
        Backend("auto").check(k[:, :1], k, k)


@pytest.mark.gpu
@pytest.mark.parametrize("as_arch", [75, 80, 86])
def test_decode_as_a_lesser_card(gpu_backend, info, rng, as_arch):
    oldest = {"simt": 75, "mma": 75, "wgmma": 90}[gpu_backend.tier]
    if not oldest <= as_arch <= info["devices"][0]["sm"]:
        pytest.skip("this GPU cannot stand in for that")
    for dim, queries, batch in [(64, 8, 70), (128, 8, 1), (256, 1, 3), (256, 8, 1)]:
        q, k, v = (
            randn(rng, batch, queries, 8, dim, dtype=np.float16),
            *randn(rng, 2, batch, 900, 2, dim, dtype=np.float16 if as_arch == 75 else BF16),
        )
        gpu_backend.check(q, k, v, causal=True, options={"as_arch": as_arch})
