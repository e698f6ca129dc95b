"""Run every built kernel that this machine can, against the float64 reference."""

import argparse
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

import fatattn
from fatattn import _cuda, reference
from fatattn._accuracy import error_and_bound
from fatattn._cuda import DeviceArray
from fatattn._frameworks import ON_CPU

from ._common import library_info, print_json, print_table, usable_device, with_progress
from ._workload import Workload

_FORMATS = ["bf16", "fp16", "fp8_e4m3", "fp8_e5m2", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]

# Between them, these reach every variant of a group.
_DECODE_SHAPES = [(dim, queries) for dim in (64, 128, 256) for queries in (1, 3, 8)]
_GROUPS = {
    "decode_mma": ("mma", _DECODE_SHAPES),
    "decode_simt": ("simt", _DECODE_SHAPES),
    "prefill_simt": ("simt", [(dim, 40) for dim in (64, 128, 256)]),
}


@dataclass(frozen=True)
class _Outcome:
    kernel: str
    error: float
    bound: float


class _Runner:
    """Runs operations on NumPy arguments, on one device."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.rng = np.random.default_rng(0)

    def random(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def __call__(self, operation: Any, out: Any, tier: str, **arguments: Any) -> tuple[str, Any]:
        """The kernel's name, and what it left in a poisoned array like `out`."""
        arguments["out"] = np.full(out.nbytes, 0xFF, np.uint8).view(out.dtype).reshape(out.shape)
        if self.device != ON_CPU:
            _cuda.use_device(self.device)
            for name, value in arguments.items():
                if isinstance(value, np.ndarray):
                    arguments[name] = DeviceArray.from_numpy(value)
        arguments["options"] = fatattn.Options(tier=tier)
        kernel = fatattn.explain(operation, **arguments).kernel
        operation(**arguments)
        return kernel, arguments["out"] if self.device == ON_CPU else arguments["out"].to_numpy()

    def attention(self, tier: str, workload: Workload) -> _Outcome:
        def make(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
            if name == "page_table":
                return self.rng.permutation(math.prod(shape)).astype(dtype).reshape(shape)
            if name == "kv_lens":
                return np.array([workload.keys, 45], dtype)
            if name == "q":
                return self.random(shape, dtype)
            values = self.random((*shape[:-1], workload.dim))
            return fatattn.quantize(values, getattr(workload, f"{name}_format"))

        arguments = workload.arguments(make)
        kernel, out = self(fatattn.attention, arguments["q"], tier, **arguments)
        return _Outcome(kernel, *error_and_bound(out, **arguments))

    def round_trip(self, format: str) -> _Outcome:
        x = self.random((50, 128))
        kernel, stored = self(
            fatattn.quantize, fatattn.quantize(x, format), "auto", x=x, format=format
        )
        _, values = self(fatattn.dequantize, x, "auto", blocks=stored, format=format)
        exact = reference.dequantize(stored, format)
        # No format here is coarser than an eighth of the largest value.
        is_faithful = np.abs(exact - x).max() <= np.abs(x).max() / 8
        return _Outcome(kernel, np.abs(values - exact).max() if is_faithful else math.inf, 1e-6)

    def merge(self) -> _Outcome:
        outs, lses = self.random((3, 5, 4, 64)), self.random((3, 5, 4))
        kernel, out = self(fatattn.merge, outs[0], "auto", outs=outs, lses=lses)
        return _Outcome(kernel, np.abs(out - reference.merge(outs, lses)[0]).max(), 1e-5)


def _cases(device: int, groups: dict[str, Any]) -> Iterator[Callable[[], _Outcome]]:
    runner = _Runner(device)
    base = Workload("check", heads=8, kv_heads=2, dim=64, batch=2, keys=700)
    for tier, shapes in groups.values():
        # Each shape meets every format as K and as V on a GPU, and one pair on the CPU.
        pairs = itertools.cycle(zip(_FORMATS, _FORMATS[:2] + _FORMATS[:1:-1], strict=True))
        for dim, queries in shapes:
            for k_format, v_format in itertools.islice(
                pairs, 1 if device == ON_CPU else len(_FORMATS)
            ):
                dtype = "bf16" if k_format in ("bf16", "fp8_e4m3", "q4_0") else "fp16"
                workload = replace(
                    base,
                    dim=dim,
                    queries=queries,
                    dtype=dtype,
                    k_format=k_format,
                    v_format=v_format,
                )
                yield partial(runner.attention, tier, workload)
    for format in _FORMATS:
        yield partial(runner.round_trip, format)
    yield runner.merge


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=int, help="check only this GPU (default: the CPU and every GPU)"
    )


def run(options: argparse.Namespace) -> int:
    info = library_info()
    cases = []
    failures = [device["problem"] for device in info["devices"] if device["problem"]]
    devices = [device for device in info["devices"] if not device["problem"]]
    if options.device is None:
        groups = {"cpu": ("cpu", [*_DECODE_SHAPES, (128, 40)])}
        cases += [("CPU", case) for case in _cases(ON_CPU, groups)]
    else:
        devices, failures = [usable_device(options.device)], []
    for device in devices:
        groups = {name: plan for name, plan in _GROUPS.items() if name in device["images"]}
        cases += [(f"GPU {device['ordinal']}", case) for case in _cases(device["ordinal"], groups)]

    outcomes: dict[tuple[str, str], list[_Outcome]] = {}
    for place, case in with_progress(cases, "Checking"):
        outcome = case()
        outcomes.setdefault((place, outcome.kernel), []).append(outcome)
    results = []
    for (place, kernel), group in outcomes.items():
        ratio = float(
            np.nan_to_num([each.error / each.bound for each in group], nan=1e9, posinf=1e9).max()
        )
        results.append(
            {
                "device": place,
                "kernel": kernel,
                "cases": len(group),
                "error_over_bound": ratio,
                "passed": ratio <= 1,
            }
        )
    failures += [
        f"{row['kernel']} is wrong on {row['device']}" for row in results if not row["passed"]
    ]

    if options.json:
        print_json(
            {
                "passed": not failures,
                "results": results,
                "failures": failures,
                "gpus_skipped": info["problem"],
            }
        )
        return bool(failures)
    print_table(
        ["device", "kernel", "cases", "worst error / bound", "result"],
        [
            [str(row[key]) for key in ("device", "kernel", "cases")]
            + [f"{row['error_over_bound']:.2f}", "ok" if row["passed"] else "FAILED"]
            for row in results
        ],
        numeric=(2, 3),
    )
    if info["problem"]:
        print(f"\nNo GPU kernel was checked: {info['problem']}")
    print(
        "\n" + "\n".join(f"FAILED: {failure}" for failure in failures)
        if failures
        else f"\nAll {len(cases)} cases passed."
    )
    return bool(failures)
