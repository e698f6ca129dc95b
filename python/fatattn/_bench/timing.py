"""A workload's arrays on the GPU, and its time."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream
from fatattn.reference._latent import _packed

from .latent import Indexer
from .layer import INPUT_SETS, Layers, Work
from .neighbours import Neighbour
from .workload import Workload

_RANDOM_ROWS = 8191  # tiled over the cache; a prime, so that no two tiles or heads look alike


class Rig:
    """A workload's inputs and results on the current GPU."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._rng = np.random.default_rng(0)
        self._patterns: dict[str, Any] = {}
        self._operation = getattr(fatattn, workload.operation)
        self._calls = [workload.arguments(self._make) for _ in range(INPUT_SETS)]
        if isinstance(workload, Neighbour):
            self._out = self._calls[0].get("out")
        else:
            dtype = np.int32 if isinstance(workload, Indexer) else self._calls[0]["q"].dtype
            self._out = DeviceArray.empty(workload.out_shape, dtype)
        self._workspace = DeviceArray.empty([0], np.uint8)
        self.stream = Stream()

    def _pattern(self, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        workload = self._workload
        if dtype == np.uint8 and (format := getattr(workload, "format", None)):
            pages = math.ceil(_RANDOM_ROWS / shape[1]) | 1
            return _packed(self._rng.standard_normal((pages, shape[1], workload.dim)), format)
        dim = (name == "v" and getattr(workload, "value_dim", None)) or workload.dim
        values = self._rng.standard_normal((_RANDOM_ROWS, dim), np.float32)
        if dtype == np.uint8:
            return fatattn.quantize(values, getattr(workload, f"{name[0]}_format"))
        return (values / 4 if name == "a_log" else values).astype(dtype)

    def _make(self, name: str, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        array, sizes = DeviceArray.empty(shape, dtype), vars(self._workload)
        if name == "page_table":
            used = math.ceil(sizes["keys"] / sizes["page_size"])
            pages = self._rng.permutation(shape[0] * used).reshape(-1, used)
            array.write(np.pad(pages, [(0, 0), (0, shape[1] - used)]).astype(dtype))
        elif name == "kv_lens":
            array.write(np.array([sizes["keys"]], dtype))
        elif name in ("slots", "positions", "state_indices"):
            array.write(self._rng.permutation(math.prod(shape)).astype(dtype))
        elif name == "indices":
            slots = math.ceil(sizes["keys"] / sizes["page_size"]) * sizes["page_size"]
            firsts = slots * np.arange(shape[0])[:, None, None]
            array.write((firsts + self._rng.integers(0, sizes["keys"], shape)).astype(dtype))
        elif name == "mask":
            hidden = np.full(shape, -np.inf if sizes["causal"] else 0, dtype)
            array.write(np.triu(hidden, sizes["keys"] - shape[0] + 1))
        else:
            if name not in self._patterns:
                self._patterns[name] = self._pattern(name, shape, dtype)
            array.write(self._patterns[name])
        return array

    def decision(self, options: fatattn.Options) -> fatattn.Decision:
        return fatattn.explain(self._operation, **self._calls[0], options=options)

    def _bound(self, options: fatattn.Options) -> Callable[..., object]:
        if (size := self.decision(options).workspace_bytes) > self._workspace.nbytes:
            self._workspace = DeviceArray.empty([size], np.uint8)
        arrays = {"out": self._out, "workspace": self._workspace}
        if isinstance(self._workload, Neighbour):
            arrays = {}
        return partial(self._operation, **arrays, stream=self.stream, options=options)

    def results(self, options: fatattn.Options) -> list[Any]:
        """Of one call, over poison."""
        run, call = self._bound(options), self._calls[0]
        results = [array for array in (self._out, call.get("final_state")) if array is not None]
        for array in (*results, self._workspace):
            array.poison()
        run(**call)
        return [array.to_numpy() for array in results]

    def calls(self, options: fatattn.Options) -> list[Work]:
        """One for each set of inputs."""
        run = self._bound(options)
        return [partial(run, **call) for call in self._calls]


def time_fatattn(
    workload: Workload, options: fatattn.Options, layers: Layers
) -> tuple[float, fatattn.Decision]:
    rig = Rig(workload)
    decision = rig.decision(options)
    if not all(np.isfinite(x.astype(np.float32)).all() for x in rig.results(options)[:1]):
        raise RuntimeError(f"{decision.kernel} gave a result that is not finite; run fatattn check")

    def capture(work: Work) -> Callable[[], float]:
        graph = Graph(rig.stream, work)
        return lambda: 1000 * rig.stream.laps([graph.replay] * 2)[1]

    return layers.added_microseconds(rig.calls(options), rig.stream.ptr or 0, capture), decision
