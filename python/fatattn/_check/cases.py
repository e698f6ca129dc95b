"""The problems that `fatattn check` runs, and how each is judged."""

import itertools
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

import fatattn
from fatattn import reference
from fatattn._accuracy import KDA_BOUND, rms_error
from fatattn._bench.neighbours import Append, Conv, Norm
from fatattn._bench.workload import Attention, Kda, Mla
from fatattn._frameworks import ON_CPU
from fatattn._info import library_info, runs_as_turing
from fatattn.reference._latent import _mla_as_attention

from .latent_cases import latent_cases
from .runner import ANY_TIER, Outcome, Runner, judged

_FORMATS = ["bf16", "fp16", "fp8_e4m3", "fp8_e5m2", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]

# Between them, these reach every variant of a group.
_BASE = Attention("check", heads=8, kv_heads=2, dim=64, batch=2, keys=1000)
_STEPS = [replace(_BASE, dim=dim, queries=count) for dim in (64, 128, 256) for count in (1, 3, 8)]
_PROMPTS = [
    replace(_BASE, heads=4, dim=dim, value_dim=value_dim, queries=count)
    for dim, value_dim, count in [
        (64, 64, 33),
        (64, 64, 100),
        (96, 96, 33),
        (128, 128, 33),
        (128, 128, 100),
        (192, 128, 33),
        (256, 256, 33),
        (320, 320, 33),
        (512, 512, 33),
        (576, 512, 33),
    ]
]
# Rows of every length up to 2,048 keys; and more keys than a tensor core may sum in one go.
_WHOLE_PROMPT = Attention("check", 1, 1, 64, queries=2048, keys=2048, page_size=0)
_LONG = replace(_WHOLE_PROMPT, keys=140_000, dtype="fp16", k_format="fp16", v_format="fp16")
# One long request among short ones, which the device shares out by gangs.
_UNEVEN = replace(_BASE, heads=6, kv_heads=3, batch=24, queries=70, keys=3000)
# Enough rows for the cache to be converted once, into the workspace.
_SLABS = [replace(_BASE, queries=130, k_format=k, v_format="q8_0") for k in ("fp8_e4m3", "bf16")]
_ATTENTION_GROUPS = {
    # Pages of 8 keep these from the Hopper kernel.
    "decode_mma": ("mma", [replace(step, page_size=8) for step in _STEPS]),
    "decode_simt": ("simt", _STEPS),
    "prefill_wgmma": ("wgmma", _PROMPTS),
    "prefill_mma": ("mma", _PROMPTS),
    "prefill_simt": ("simt", [_PROMPTS[index] for index in (0, 3, 6, 8)]),
    "attention_cpu": ("cpu", [*_STEPS, _PROMPTS[3]]),
}
_HOPPER_TYPES: list[dict[str, Any]] = [
    {"dtype": dtype, "k_format": k, "v_format": v}
    for dtype, k, v in [
        ("bf16", "bf16", "bf16"),
        ("fp16", "fp16", "fp16"),
        ("bf16", "fp8_e4m3", "fp8_e4m3"),
        ("fp32", "q8_0", "q8_0"),
        ("bf16", "q4_0", "q4_0"),
        ("fp32", "q5_0", "q4_1"),
    ]
]
# Enough requests for blocks with all of their rows; one whose parts meet in a cluster; two that go
# by stream-K; many with a small block each; and one with too many parts for clusters.
_HOPPER_STEPS = [
    *(
        replace(step, heads=16, kv_heads=4, batch=66, keys=130, **types)
        for step, types in itertools.product(_STEPS, _HOPPER_TYPES)
    ),
    *(
        replace(step, heads=16, kv_heads=4, batch=batch, keys=keys, **types)
        for batch, keys in [(1, 1000), (2, 2500), (170, 50)]
        for step, types in zip(_STEPS, itertools.cycle(_HOPPER_TYPES[1:]))
    ),
    *(
        replace(_BASE, heads=16, kv_heads=8, batch=1, keys=9000, **types)
        for types in _HOPPER_TYPES[3:]
    ),
]
# Blocks with one group of rows, and with as many as they can have.
_DRAFTS = [
    replace(_BASE, heads=heads, kv_heads=heads // 16, dim=dim, queries=queries)
    for dim in (64, 80, 128, 256)
    for heads, queries in [(16, 3), (256, 11)]
]
# Head size, heads, tokens and splits. The second has more heads than half of any card holds.
_KDA_GROUPS = {
    "kda_mma": (
        "mma",
        [(128, 2, 150, 1), (128, 100, 20, 1), (128, 2, 150, 4), (64, 2, 150, 4), (256, 2, 150, 1)],
    ),
    "kda_simt": ("simt", [(dim, 2, tokens, 1) for dim in (64, 128, 256) for tokens in (1, 40)]),
    "kda_cpu": ("cpu", [(64, 2, 40, 1)]),
}
_GDN_SIZES = (2, 300, 1), (100, 40, 1), (2, 300, 4)
_LATENT = Mla("check", heads=128, batch=2, keys=1000)
_MLA_GROUPS = {
    "mla_tcgen05": ("tcgen05", [replace(_LATENT, page_size=size) for size in (0, 128)]),
    "mla_tcgen05_gather": ("tcgen05", [replace(_LATENT, page_size=size) for size in (1, 64)]),
    "mla_wgmma": ("wgmma", [replace(_LATENT, heads=50, queries=2)]),
    "mla_mma": ("mma", [replace(_LATENT, heads=heads, page_size=8) for heads in (12, 24, 100)]),
    "mla_cpu": ("cpu", [replace(_LATENT, heads=4)]),
}
_TURING_DIM = 320
CPU_GROUPS = ["attention_cpu", "mla_cpu", "mla_gather_cpu", "indexer_cpu", "kda_cpu"]


def _rounding_excess(result: Any, exact: Any) -> float:
    """For results that are rounded once, to 8 bits or more."""
    return float((np.abs(result.astype(np.float64) - exact) / (np.abs(exact) / 256 + 1e-5)).max())


def _for_turing(workload: Attention) -> Attention:
    """The nearest problem that its tensor cores take."""
    k, v = (name.replace("bf16", "fp16") for name in (workload.k_format, workload.v_format))
    if workload.dim > _TURING_DIM:
        workload = replace(workload, dim=_TURING_DIM, value_dim=_TURING_DIM)
    return replace(workload, k_format=k, v_format=v)


class _Runner(Runner):
    def __init__(self, device: int) -> None:
        super().__init__(device)
        self.is_turing = device != ON_CPU and runs_as_turing(library_info()["devices"][device])

    def mla(self, tier: str, workload: Mla, splits: int | None, q_type: Any = None) -> Outcome:
        if self.is_turing:
            workload = replace(workload, dtype="fp16")
        arguments = workload.arguments(partial(self.plain_argument, workload.keys))
        arguments["q"] = arguments["q"].astype(q_type or arguments["q"].dtype)
        likes = {"out": np.empty(workload.out_shape, arguments["q"].dtype)}
        options = fatattn.Options(tier=tier, splits=splits, allow_unverified=True)
        results = self(fatattn.mla, likes, options, **arguments, return_lse=True)
        return judged(results, _mla_as_attention(**arguments))

    def attention(self, tier: str, workload: Attention, splits: int | None = None) -> Outcome:
        if self.is_turing and tier == "mma":
            workload = _for_turing(workload)

        def make(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
            if name not in "kv":
                return self.plain_argument(workload.keys, name, shape, dtype)
            values = self.random(
                (*shape[:-1], workload.dim if name == "k" else workload.out_shape[3])
            )
            if name == "v" and workload.keys == _LONG.keys:
                values = 1 + values / 10  # so that what the sums lose has one sign
            return fatattn.quantize(values, getattr(workload, f"{name}_format"))

        arguments = workload.arguments(make)
        if workload.queries == 100:
            arguments["mask"] = (
                self.rng.random((100, workload.keys)) < np.arange(workload.keys) / 200 - 2
            )
        like = np.empty(workload.out_shape, arguments["q"].dtype)
        options = fatattn.Options(tier=tier, splits=splits)
        results = self(fatattn.attention, {"out": like}, options, **arguments, return_lse=True)
        return judged(results, arguments)

    def kda(self, tier: str, workload: Kda, splits: int, has_one_key: bool = False) -> Outcome:
        arguments = workload.arguments(lambda _, shape, dtype: self.random(shape, dtype))
        # Slow enough for the state to matter; or, where the call may cut itself, for a survey.
        arguments["dt_bias"] += -3 if splits else 6
        if has_one_key:
            arguments["k"][:] = arguments["k"][:, :1]
            arguments["dt_bias"] -= 5
        likes = {"out": arguments["v"], "final_state": arguments.pop("final_state")}
        options = fatattn.Options(tier=tier, splits=splits or None)
        kernel, *results = self(fatattn.kda, likes, options, **arguments)
        return Outcome(kernel, max(map(rms_error, results, reference.kda(**arguments))) / KDA_BOUND)

    def drafts(self, tier: str, workload: Kda, state_type: Any) -> Outcome:
        arguments = workload.arguments(lambda _, shape, dtype: self.random(shape, dtype))
        slots = arguments["state_indices"]
        arguments |= {
            "state_indices": self.rng.permutation(slots.size).reshape(slots.shape),
            "accepted": np.arange(len(slots)) % slots.shape[1] + 1,
            "initial_state": arguments["initial_state"].astype(state_type),
            "dt_bias": arguments["dt_bias"] - 3,
        }
        likes = {"out": arguments["v"], "final_state": arguments["initial_state"]}
        exact = reference.kda(**arguments)
        kernel, *results = self(fatattn.kda, likes, fatattn.Options(tier=tier), **arguments)
        return Outcome(kernel, max(map(rms_error, results, exact)) / KDA_BOUND)

    def neighbour(self, workload: Conv | Norm) -> Outcome:
        arguments = workload.arguments(lambda _, shape, dtype: self.random(shape, dtype))
        likes = {"out": arguments.pop("out")}
        exact = getattr(reference, workload.operation)(**arguments)
        kernel, out = self(getattr(fatattn, workload.operation), likes, ANY_TIER, **arguments)
        return Outcome(
            kernel, _rounding_excess(out, exact[0] if isinstance(exact, tuple) else exact)
        )

    def append(self, dim: int, format: str, rotates: bool) -> Outcome:
        workload = Append("check", 4, 2, dim, batch=9, k_format=format, v_format=format)
        arguments = workload.arguments(lambda _, shape, dtype: self.random(shape, dtype))
        arguments |= {"slots": np.arange(9), "positions": self.rng.permutation(9)}
        turn = {name: arguments[name] for name in ("positions", "cos", "sin")}
        exact = arguments["k"].astype(np.float64)
        if rotates:
            exact = reference._rotated(exact, arguments["k_norm"], **turn, interleaved=False)
        else:
            arguments |= dict.fromkeys([*turn, "q", "q_norm", "k_norm"])
        likes = {"k_cache": arguments.pop("k_cache")}
        kernel, cache = self(fatattn.append_kv, likes, ANY_TIER, **arguments)
        if format == "bf16":
            return Outcome(kernel, _rounding_excess(cache[:, 0], exact))
        stored = cache[:, 0], fatattn.quantize(exact.astype(np.float32), format)
        error, least = (rms_error(reference.dequantize(x, format), exact) for x in stored)
        return Outcome(kernel, error / least / 1.01)

    def round_trip(self, format: str) -> Outcome:
        x = self.random((50, 128))
        kernel, stored = self(
            fatattn.quantize, {"out": fatattn.quantize(x, format)}, ANY_TIER, x=x, format=format
        )
        _, values = self(fatattn.dequantize, {"out": x}, ANY_TIER, blocks=stored, format=format)
        exact = reference.dequantize(stored, format)
        # No format here is coarser than an eighth of the largest value.
        is_faithful = np.abs(exact - x).max() <= np.abs(x).max() / 8
        return Outcome(kernel, np.abs(values - exact).max() / 1e-6 if is_faithful else math.inf)

    def merge(self) -> Outcome:
        outs, lses = self.random((3, 5, 4, 64)), self.random((3, 5, 4))
        kernel, out = self(fatattn.merge, {"out": outs[0]}, ANY_TIER, outs=outs, lses=lses)
        return Outcome(kernel, np.abs(out - reference.merge(outs, lses)[0]).max() / 1e-5)


def cases_of(device: int, groups: Container[str]) -> Iterator[Callable[[], Outcome]]:
    runner = _Runner(device)
    for tier, shapes in (plan for name, plan in _ATTENTION_GROUPS.items() if name in groups):
        # Each shape meets every format as K and as V on a GPU, and one pair on the CPU.
        pairs = itertools.cycle(zip(_FORMATS, _FORMATS[:2] + _FORMATS[:1:-1], strict=True))
        for shape in shapes:
            for k_format, v_format in itertools.islice(
                pairs, 1 if device == ON_CPU else len(_FORMATS)
            ):
                dtype = "bf16" if k_format in ("bf16", "fp8_e4m3", "q4_0") else "fp16"
                workload = replace(shape, dtype=dtype, k_format=k_format, v_format=v_format)
                yield partial(runner.attention, tier, workload)
            if tier.endswith("mma") and shape in _PROMPTS:  # converted to bf16
                yield partial(runner.attention, tier, replace(shape, v_format="q8_0"))
            if runner.is_turing and tier == "mma" and shape not in _PROMPTS:  # specialized there
                fp8 = replace(shape, dtype="fp16", k_format="fp8_e4m3", v_format="fp8_e4m3")
                yield partial(runner.attention, tier, fp8)
        if shapes[-1].queries > _STEPS[-1].queries:
            yield partial(runner.attention, tier, _WHOLE_PROMPT)
        if tier.endswith("mma") and shapes[0] in _PROMPTS:
            for workload in _UNEVEN, *_SLABS:
                yield partial(runner.attention, tier, workload)
        if tier == "wgmma":  # whole requests get variants of their own
            for shape, dtype in itertools.product(shapes, ("bf16", "fp16")):
                workload = replace(shape, dtype=dtype, k_format=dtype, v_format=dtype)
                yield partial(runner.attention, tier, workload, 1)
        if tier.endswith("mma"):
            yield partial(runner.attention, tier, replace(_LONG, queries=shapes[0].queries), 1)
    if "decode_mma_hopper" in groups:
        yield from (partial(runner.attention, "mma", step) for step in _HOPPER_STEPS)
    for dtype in "bf16", "fp16":
        for draft in _DRAFTS if "decode_wgmma" in groups else ():
            workload = replace(draft, dtype=dtype, k_format=dtype, v_format=dtype)
            yield partial(runner.attention, "wgmma", workload)
        for keys in (100, 3000) if "mla_mma_hopper" in groups else ():
            yield partial(
                runner.mla, "mma", replace(_LATENT, heads=12, keys=keys, dtype=dtype), None
            )
    for tier, latents in (plan for name, plan in _MLA_GROUPS.items() if name in groups):
        for latent, dtype, splits in itertools.product(latents, ("bf16", "fp16"), (1, 3)):
            yield partial(runner.mla, tier, replace(latent, dtype=dtype), splits)
        if tier.endswith("mma"):
            for dtype in "bf16", "fp16":
                yield partial(runner.mla, tier, replace(latents[0], dtype=dtype), None)
            yield partial(runner.mla, tier, replace(_LATENT, heads=40, queries=29), None)
            for q_type in np.float16, np.float32:
                yield partial(runner.mla, tier, latents[0], None, q_type)
    for tier, sizes in (plan for name, plan in _KDA_GROUPS.items() if name in groups):
        for (dim, heads, tokens, splits), gate, dtype in itertools.product(
            sizes, ("bounded", "softplus", "scalar"), ("bf16", "fp16")
        ):
            sequence = Kda("check", heads, heads // 2, dim, gate, queries=tokens, dtype=dtype)
            yield partial(runner.kda, tier, sequence, splits)
        yield partial(runner.kda, tier, Kda("check", 2, 2, 128, "softplus", queries=200), 1, True)
        if tier == "mma":
            yield partial(runner.kda, tier, Kda("check", 4, 4, 128, "bounded", queries=2048), 0)
        for dim, (gate, tokens), state_type in itertools.product(
            (128, 256) if tier != "mma" else (),
            (("softplus", 3), ("scalar", 6), ("bounded", 1)),
            (np.float32, bfloat16),
        ):
            steps = Kda("check", 2, 1, dim, gate, batch=2, queries=tokens, drafts=True)
            yield partial(runner.drafts, tier, steps, state_type)
    for heads, tokens, splits in _GDN_SIZES if "kda_wgmma" in groups else ():
        sequence = Kda("check", heads, heads // 2, 128, "scalar", queries=tokens)
        yield partial(runner.kda, "wgmma", sequence, splits)
        yield partial(runner.kda, "wgmma", sequence, splits, True)
    if device == ON_CPU or "neighbours_simt" in groups:
        for tokens, dtype in (1, "bf16"), (3, "bf16"), (70, "bf16"), (70, "fp16"):
            yield partial(runner.neighbour, Conv("check", 2, 1, 64, 2, tokens, dtype))
        for dim in 160, 250:
            yield partial(runner.neighbour, Norm("check", 2, 2, dim, 3))
    if device == ON_CPU or "cache_simt" in groups:
        yield from (partial(runner.round_trip, format) for format in _FORMATS)
        yield runner.merge
        yield partial(runner.append, 72, "bf16", True)
        for format, rotates in itertools.product(
            ("bf16", "fp8_e4m3", "q8_0", "q4_0"), (False, True)
        ):
            yield partial(runner.append, 128, format, rotates)
    yield from latent_cases(runner, groups)
