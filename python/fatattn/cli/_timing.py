"""How a call is timed: in a graph, over enough distinct inputs that none stays in L2."""

import math
import statistics
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream

from ._workload import Workload

_COLD_BYTES = 256 << 20
_MOST_SETS = 128
_FEWEST_CALLS = 8
_SAMPLES = 11
_RANDOM_ROWS = 8191  # tiled over the cache; a prime, so that no two tiles or heads look alike


def input_sets(workload_bytes: int) -> int:
    return min(1 + _COLD_BYTES // workload_bytes, _MOST_SETS)


def repeats(sets: int) -> int:
    return math.ceil(_FEWEST_CALLS / sets)


def median_microseconds(
    replay: Callable[[], object], timed_replay: Callable[[], float], calls: int
) -> float:
    """`timed_replay` gives milliseconds."""
    samples = []
    for _ in range(_SAMPLES):
        time.sleep(0.02)  # keeps the card under its power cap
        replay()
        samples.append(timed_replay() * 1000 / calls)
    return statistics.median(samples)


def time_fatattn(workload: Workload, options: fatattn.Options) -> tuple[float, fatattn.Decision]:
    rng = np.random.default_rng(0)

    @cache
    def pattern(name: str, dtype: Any) -> Any:
        values = rng.standard_normal((_RANDOM_ROWS, workload.dim), np.float32)
        if dtype == np.uint8:
            return fatattn.quantize(values, getattr(workload, f"{name}_format"))
        return (values / 4 if name == "a_log" else values).astype(dtype)

    def make(name: str, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array = DeviceArray.empty(shape, dtype)
        if name == "page_table":
            array.write(rng.permutation(math.prod(shape)).astype(dtype))
        elif name == "kv_lens":
            array.write(np.array([vars(workload)["keys"]], dtype))
        else:
            array.write(pattern(name, dtype))
        return array

    calls = [workload.arguments(make) for _ in range(input_sets(workload.bytes))]
    operation = getattr(fatattn, workload.operation)
    decision = fatattn.explain(operation, **calls[0], options=options)
    stream = Stream()
    common: dict[str, Any] = {
        "out": DeviceArray.empty(workload.out_shape, calls[0]["q"].dtype),
        "workspace": DeviceArray.empty([decision.workspace_bytes], np.uint8),
        "stream": stream,
        "options": options,
    }
    calls *= repeats(len(calls))
    graph = Graph(stream, lambda: [operation(**call, **common) for call in calls])
    microseconds = median_microseconds(
        graph.replay, lambda: stream.milliseconds(graph.replay), len(calls)
    )
    if not np.isfinite(common["out"].to_numpy().astype(np.float32)).all():
        raise RuntimeError(f"{decision.kernel} gave a result that is not finite; run fatattn check")
    return microseconds, decision
