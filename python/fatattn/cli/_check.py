"""Run every built kernel that this machine can, against the float64 reference."""

import argparse
import multiprocessing
from collections.abc import Callable
from typing import Any

import numpy as np

from fatattn._check.cases import CPU_GROUPS, Outcome, cases_of
from fatattn._frameworks import ON_CPU
from fatattn._info import library_info

from ._common import print_json, print_table, usable_device, with_progress

_CHILD_SECONDS = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=int, help="check only this GPU (default: the CPU and every GPU)"
    )
    parser.add_argument(
        "--unverified",
        action="store_true",
        help="also try kernels that have never run on any GPU, in a child with a time limit",
    )


def _groups(device: dict[str, Any], are_verified: bool) -> list[str]:
    groups = library_info()["groups"]
    return [name for name in device["images"] if groups[name]["verified"] == are_verified]


def _run_all(device: int, groups: list[str]) -> list[Outcome]:
    return [case() for case in cases_of(device, groups)]


def _in_child(function: Callable[..., list[Outcome]], *arguments: Any) -> list[Outcome]:
    """A kernel that hangs or faults takes its process along."""
    with multiprocessing.get_context("spawn").Pool(1) as child:
        try:
            return child.apply_async(function, arguments).get(_CHILD_SECONDS)
        except multiprocessing.TimeoutError:
            raise RuntimeError(f"they gave no answer in {_CHILD_SECONDS} seconds") from None


def run(options: argparse.Namespace) -> int:
    info = library_info()
    cases = []
    failures = [device["problem"] for device in info["devices"] if device["problem"]]
    devices = [device for device in info["devices"] if not device["problem"]]
    if options.device is None:
        cases += [("CPU", case) for case in cases_of(ON_CPU, CPU_GROUPS)]
    else:
        devices, failures = [usable_device(options.device)], []
    for device in devices:
        cases += [
            (f"GPU {device['ordinal']}", case)
            for case in cases_of(device["ordinal"], _groups(device, True))
        ]

    outcomes: dict[tuple[str, str], list[Outcome]] = {}
    for place, case in with_progress(cases, "Checking"):
        outcome = case()
        outcomes.setdefault((place, outcome.kernel), []).append(outcome)
    untried = [device for device in devices if _groups(device, False)]
    for device in untried if options.unverified else []:
        place = f"GPU {device['ordinal']}"
        try:
            for outcome in _in_child(_run_all, device["ordinal"], _groups(device, False)):
                outcomes.setdefault((place, outcome.kernel), []).append(outcome)
        except RuntimeError as error:
            failures.append(f"the unverified kernels failed on {place}: {error}")
    results = []
    for (place, kernel), group in outcomes.items():
        ratio = float(np.nan_to_num([each.excess for each in group], nan=1e9, posinf=1e9).max())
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
    if untried and not options.unverified:
        print(
            "\nSome kernels have never run on any GPU, and were left out. --unverified tries them."
        )
    elif options.unverified and not untried:
        print("\nThis build has no unverified kernel for any GPU here.")
    if info["problem"]:
        print(f"\nNo GPU kernel was checked: {info['problem']}")
    print(
        "\n" + "\n".join(f"FAILED: {failure}" for failure in failures)
        if failures
        else f"\nAll {sum(map(len, outcomes.values()))} cases passed."
    )
    return bool(failures)
