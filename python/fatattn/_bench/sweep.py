"""Tries the settings of one workload against one another."""

import itertools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import fatattn
from fatattn._cuda import Graph

from . import tuning_file
from .layer import Layers, Work
from .timing import Rig
from .workload import Kda, Mla, Tunable

WARM_UP_RUNS, TIMED_RUNS = 5, 20
LEAST_GAIN = 0.02
_LAYERS = 8
_MOST_ROW_ERROR = 0.02  # rounding gives up to about 0.005
_MOST_DECODE_QUERIES = 32

# Whatever the environment says.
OPTIONS = fatattn.Options(
    tier="auto", as_arch="auto", splits="auto", batch_invariant=False, strict=False, validate=False
)
_REFERENCE = fatattn.Options(tier="simt", as_arch="auto", splits=1, batch_invariant=False)

Choice = dict[str, Any]


def _grid(**axes: list[Any]) -> list[Choice]:
    """Every combination; zero leaves a setting out."""
    settings = (zip(axes, values, strict=True) for values in itertools.product(*axes.values()))
    return [{name: value for name, value in pairs if value} for pairs in settings]


def _choices(workload: Tunable, multiprocessors: int) -> list[Choice]:
    if isinstance(workload, Kda):
        cuts = _grid(tile_rows=[0, 32, 64, 128], splits=[0, 1, 3, 4, 6, 8, 12, 16, 32])
        return cuts + _grid(stages=[4, 6, 8])
    filling = multiprocessors / (workload.batch * workload.kv_heads)
    splits = [0, *sorted({max(int(filling * factor), 1) for factor in (0.25, 0.5, 1, 2)})]
    if isinstance(workload, Mla):
        small = _grid(tier=["mma"], tile_rows=[0, 16, 32], stages=[0, 3, 4, 6], splits=splits)
        return small + _grid(tier=["wgmma"], splits=splits)
    choices = []
    if workload.queries > 1:
        shared: dict[str, Any] = {
            "crossover_rows": [1],
            "tile_rows": [0, 64, 192],
            "splits": splits,
        }
        choices += _grid(**shared) + _grid(**shared, tier=["mma"], warps=[4, 8])
    if workload.queries <= _MOST_DECODE_QUERIES:
        rows = workload.queries * workload.heads // workload.kv_heads
        crossover = [rows if workload.queries > 1 else 0]
        for blocks, warps in {1: [4, 6, 8, 12, 16], 2: [3, 4, 6, 8], 3: [2, 4], 4: [2, 3]}.items():
            choices += _grid(crossover_rows=crossover, blocks=[blocks], warps=warps, splits=splits)
        choices += _grid(crossover_rows=crossover, tile_rows=[0, 4, 8, 16], splits=splits)
    return choices


@dataclass
class Candidate:
    choice: Choice  # empty for the default
    kernel: str = ""
    microseconds: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.microseconds)


def candidates(
    workload: Tunable, device: dict[str, Any], decide: Callable[[], fatattn.Decision]
) -> Iterator[Candidate]:
    """The default, and then each other plan that fits the card. Each is in force until the next."""
    plans = set()
    with TemporaryDirectory() as folder:
        for choice in [{}, *_choices(workload, device["multiprocessors"])]:
            with _in_force(Path(folder), device, {"shape": workload.tuned_shape, "choice": choice}):
                decision = decide()
                lines = str(decision).splitlines()
                plan = tuple(
                    line for line in lines if line.split()[0] not in ("tuning:", "refused:")
                )
                if plan not in plans:
                    plans.add(plan)
                    yield Candidate(choice, decision.kernel)


@contextmanager
def _in_force(folder: Path, device: dict[str, Any], row: dict[str, Any]) -> Iterator[None]:
    path = folder / f"{os.urandom(8).hex()}.json"  # the library reads each path only once
    path.write_text(json.dumps(tuning_file.document(device, [row])))
    with tuning_file.using(path):
        yield


def agrees(result: Any, reference: Any) -> bool:
    """Row by row, so that one wrong row cannot hide among many."""
    exact = reference.astype(np.float32)
    sizes = np.linalg.norm(exact, axis=-1)
    errors = np.linalg.norm(result.astype(np.float32) - exact, axis=-1)
    return bool((errors <= _MOST_ROW_ERROR * np.maximum(sizes, np.median(sizes))).all())


def winner_of(default: Candidate, others: list[Candidate]) -> Candidate | None:
    clear = [
        other
        for other in others
        if other.median <= (1 - LEAST_GAIN) * default.median
        and max(other.microseconds) < min(default.microseconds)
    ]
    return min(clear, key=lambda other: other.median, default=None)


def sweep(
    workload: Tunable, device: dict[str, Any], layers: Layers
) -> tuple[list[Candidate], list[Candidate]]:
    """The timed candidates, with the default first; and those whose answer was wrong."""
    rig = Rig(workload)
    reference = rig.results(_REFERENCE)

    def graph_of(calls: list[Work]) -> Graph:
        return Graph(rig.stream, lambda: layers.queue(rig.stream.ptr or 0, calls, _LAYERS))

    bare = graph_of([])
    entries, wrong = [], []
    for candidate in candidates(workload, device, lambda: rig.decision(OPTIONS)):
        if all(map(agrees, rig.results(OPTIONS), reference)):
            entries.append((candidate, graph_of(rig.calls(OPTIONS))))
        else:
            wrong.append(candidate)
    if any(not candidate.choice for candidate in wrong):
        return [], wrong
    for run in range(WARM_UP_RUNS + TIMED_RUNS):
        order = entries[run % len(entries) :] + entries[: run % len(entries)]
        time.sleep(0.01)  # keeps the card under its power cap
        # An untimed replay goes first, so that the host stays ahead of the GPU.
        graphs = [bare, bare, *(graph for _, graph in order)]
        _, without, *laps = rig.stream.laps([graph.replay for graph in graphs])
        for (candidate, _), milliseconds in zip(order, laps, strict=True):
            if run >= WARM_UP_RUNS:
                candidate.microseconds.append((milliseconds - without) * 1000 / _LAYERS)
    return [candidate for candidate, _ in entries], wrong
