"""Run every built kernel that this machine can, against the float64 reference."""

import argparse
import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from fatattn import call_log
from fatattn._check.cases import CPU_GROUPS, cases_of
from fatattn._check.report import write_report
from fatattn._check.runner import Outcome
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
    parser.add_argument(
        "--report",
        nargs="?",
        const="fatattn-report.json",
        metavar="FILE",
        help="also write a file to attach to a bug report (default: %(const)s)",
    )


def _groups(device: dict[str, Any], are_verified: bool) -> list[str]:
    groups = library_info()["groups"]
    return [name for name in device["images"] if groups[name]["verified"] == are_verified]


def _timed(case: Callable[[], Outcome]) -> Outcome:
    with call_log() as log:
        outcome = case()
    return replace(
        outcome, us=sum(row["us"] for row in log.rows if row["kernel"] == outcome.kernel)
    )


def _run_all(device: int, groups: list[str]) -> list[Outcome]:
    return [_timed(case) for case in cases_of(device, groups)]


def _in_child(function: Callable[..., list[Outcome]], *arguments: Any) -> list[Outcome]:
    """A kernel that hangs or faults takes its process along."""
    with multiprocessing.get_context("spawn").Pool(1) as child:
        try:
            return child.apply_async(function, arguments).get(_CHILD_SECONDS)
        except multiprocessing.TimeoutError:
            raise RuntimeError(f"they gave no answer in {_CHILD_SECONDS} seconds") from None


def _row(place: str, kernel: str, outcomes: list[Outcome]) -> dict[str, Any]:
    ratio = float(np.nan_to_num([each.excess for each in outcomes], nan=1e9, posinf=1e9).max())
    return {
        "device": place,
        "kernel": kernel,
        "cases": len(outcomes),
        "error_over_bound": ratio,
        "passed": ratio <= 1,
        "us": round(sum(each.us for each in outcomes), 1),
    }


def _check(
    devices: list[dict[str, Any]], options: argparse.Namespace
) -> tuple[list[dict[str, Any]], list[str]]:
    """A row for each kernel, and the failures that ended a device's cases."""
    cases = [] if options.device is not None else [("CPU", x) for x in cases_of(ON_CPU, CPU_GROUPS)]
    places = {f"GPU {device['ordinal']}": device for device in devices}
    for place, device in places.items():
        cases += [(place, case) for case in cases_of(device["ordinal"], _groups(device, True))]

    outcomes: dict[tuple[str, str], list[Outcome]] = {}
    failures: dict[str, str] = {}
    for place, case in with_progress(cases, "Checking"):
        try:
            if place not in failures:
                outcome = _timed(case)
                outcomes.setdefault((place, outcome.kernel), []).append(outcome)
        except RuntimeError as error:  # CUDA refuses every call after a fault
            failures[place] = f"the check stopped on {place}: {error}"
    for place, device in places.items():
        try:
            if options.unverified and _groups(device, False) and place not in failures:
                for outcome in _in_child(_run_all, device["ordinal"], _groups(device, False)):
                    outcomes.setdefault((place, outcome.kernel), []).append(outcome)
        except RuntimeError as error:
            failures[place] = f"the unverified kernels failed on {place}: {error}"
    return [_row(*key, group) for key, group in outcomes.items()], list(failures.values())


def _print(verdict: dict[str, Any], has_unverified: bool, tried_unverified: bool) -> None:
    results, failures = verdict["results"], verdict["failures"]
    print_table(
        ["device", "kernel", "cases", "worst error / bound", "result"],
        [
            [str(row[key]) for key in ("device", "kernel", "cases")]
            + [f"{row['error_over_bound']:.2f}", "ok" if row["passed"] else "FAILED"]
            for row in results
        ],
        numeric=(2, 3),
    )
    if has_unverified and not tried_unverified:
        print(
            "\nSome kernels have never run on any GPU, and were left out. --unverified tries them."
        )
    elif tried_unverified and not has_unverified:
        print("\nThis build has no unverified kernel for any GPU here.")
    if verdict["gpus_skipped"]:
        print(f"\nNo GPU kernel was checked: {verdict['gpus_skipped']}")
    print(
        "\n" + "\n".join(f"FAILED: {failure}" for failure in failures)
        if failures
        else f"\nAll {sum(row['cases'] for row in results)} cases passed."
    )


def run(options: argparse.Namespace) -> int:
    info = library_info()
    failures = [device["problem"] for device in info["devices"] if device["problem"]]
    devices = [device for device in info["devices"] if not device["problem"]]
    if options.device is not None:
        devices, failures = [usable_device(options.device)], []
    results, stops = _check(devices, options)
    failures += stops + [
        f"{row['kernel']} is wrong on {row['device']}" for row in results if not row["passed"]
    ]
    verdict = {
        "passed": not failures,
        "results": results,
        "failures": failures,
        "gpus_skipped": info["problem"],
    }
    if options.json:
        print_json(verdict)
    else:
        _print(verdict, any(_groups(device, False) for device in devices), options.unverified)
    if options.report is not None:
        write_report(options.report, info, verdict)
        print(f"Wrote {options.report}", file=sys.stderr)
    return bool(failures)
