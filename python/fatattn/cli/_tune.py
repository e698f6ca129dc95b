"""Find the quickest settings for this GPU, and save them for FATATTN_TUNING."""

import argparse
import shlex
from pathlib import Path
from typing import Any

import fatattn
from fatattn import _cuda
from fatattn._bench import tuning_file
from fatattn._bench.layer import Layers
from fatattn._bench.sweep import Candidate, sweep, winner_of
from fatattn._bench.workload import Tunable
from fatattn._info import library_info

from ._common import print_json, print_table, usable_device, with_progress
from ._shapes import add_workload_arguments, user_path, workload_of, workloads_from

_DEFAULT_FILE = "fatattn-tuning.json"
_STANDARD = [
    *(
        workload_of("llama3-8b", batch=batch, keys=keys)
        for batch, keys in [(1, 4096), (1, 32768), (8, 4096), (32, 4096), (256, 512)]
    ),
    *(workload_of("llama3-8b", batch=16, queries=queries) for queries in (4, 16)),
    *(
        workload_of(model, batch=batch)
        for model in ("llama3-70b-tp8", "gpt-oss", "qwen3.5-27b")
        for batch in (1, 32)
    ),
    *(
        workload_of("llama3-8b", format=format, batch=batch, keys=keys)
        for format in ("fp8_e4m3", "q8_0", "q4_0")
        for batch, keys in [(1, 32768), (32, 4096)]
    ),
    *(
        workload_of(model, queries=tokens, keys=tokens)
        for model in ("llama3-8b", "llama3-1b")
        for tokens in (256, 2048)
    ),
    workload_of("llama3-8b", queries=128, keys=16384),
    *(
        workload_of("deepseek-v3-mla", heads=heads, batch=batch)
        for heads in (16, 64, 128)
        for batch in (4, 64)
    ),
    *(workload_of("kimi-linear", heads=heads, queries=4096) for heads in (8, 32)),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_workload_arguments(parser)
    parser.add_argument(
        "--output",
        "-o",
        type=user_path,
        metavar="FILE",
        help=f"the file to write or add to (default: FATATTN_TUNING, or {_DEFAULT_FILE})",
    )


def _figures(candidate: Candidate) -> dict[str, Any]:
    return {
        "choice": candidate.choice,
        "kernel": candidate.kernel,
        "us": round(candidate.median, 2),
        "range_us": [round(pick(candidate.microseconds), 2) for pick in (min, max)],
    }


def _tune(workload: Tunable, device: dict[str, Any], layers: Layers) -> dict[str, Any]:
    try:
        (timed, wrong), skipped = sweep(workload, device, layers), None
    except _cuda.OutOfMemoryError:
        timed, wrong, skipped = [], [], "it does not fit this GPU's free memory"
    winner = winner_of(timed[0], timed[1:]) if timed else None
    return {
        "name": workload.name,
        "shape": workload.tuned_shape,
        "skipped": skipped,
        "candidates": [_figures(candidate) for candidate in timed],
        "wrong": [{"choice": each.choice, "kernel": each.kernel} for each in wrong],
        "winner": winner and _figures(winner),
    }


def _settings(choice: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in choice.items()) or "the default settings"


def _line(result: dict[str, Any]) -> list[str]:
    if not result["candidates"]:
        return [result["name"], "0", "-", "-", "-", f"skipped: {result['skipped'] or 'see below'}"]
    default, winner = result["candidates"][0]["us"], result["winner"]
    start = [result["name"], str(len(result["candidates"])), f"{default:.1f}"]
    if not winner:
        return [*start, "-", "-", "no winner"]
    gain = f"{1 - winner['us'] / default:.1%}"
    return [
        *start,
        f"{winner['us']:.1f}",
        gain,
        f"{winner['kernel']}: {_settings(winner['choice'])}",
    ]


def _print(report: dict[str, Any]) -> None:
    print(f"fatattn {report['version']} on {report['gpu']}\n")
    headers = ["case (requests x length)", "candidates", "default us", "tuned us", "gain", "result"]
    print_table(headers, map(_line, report["results"]), numeric=(1, 2, 3, 4))
    for result in report["results"]:
        for wrong in result["wrong"]:
            settings = _settings(wrong["choice"])
            print(f"\nFAILED: on {result['name']}, {wrong['kernel']} is wrong with {settings}")
    winners = sum(bool(result["winner"]) for result in report["results"])
    print(f"\n{winners} of {len(report['results'])} shapes have a winner. To use the result:")
    print(f"export {tuning_file.VARIABLE}={shlex.quote(report['file'])}")


def run(options: argparse.Namespace) -> int:
    # A log has its costliest calls first, so those speak for the shapes that share their row.
    workloads: dict[Any, Tunable] = {}
    for workload in workloads_from(options, _STANDARD):
        if not isinstance(workload, Tunable) or getattr(workload, "drafts", False):
            raise ValueError(f"{workload.name} has no settings to tune")
        workloads.setdefault(tuning_file.shape_class(workload.tuned_shape), workload)
    in_use = library_info()["tuning_file"]
    path = (options.output or Path(in_use["path"] if in_use else _DEFAULT_FILE)).absolute()
    tuning_file.check_destination(path)
    with tuning_file.using(None):
        device = usable_device(options.device)
        _cuda.use_device(options.device)
        layers = Layers()
        results = [
            _tune(each, device, layers) for each in with_progress([*workloads.values()], "Tuning")
        ]

    rows = [
        {
            "shape": result["shape"],
            "choice": result["winner"]["choice"],
            "measured": {"default_us": result["candidates"][0]["us"], "us": result["winner"]["us"]},
        }
        for result in results
        if result["winner"]
    ]
    swept = [result["shape"] for result in results if result["candidates"]]
    tuning_file.update(path, device, swept, rows)
    report = {
        "version": fatattn.__version__,
        "gpu": device["name"],
        "file": str(path),
        "results": results,
    }
    (print_json if options.json else _print)(report)
    return any(result["wrong"] for result in results) or not swept
