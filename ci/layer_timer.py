"""Times PyTorch calls as in a layer, quickly enough for hundreds; see docs/performance.md."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch

ROUNDS = 3


def randn(*shape: int) -> Any:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def ints(values: Any) -> Any:
    return torch.tensor(values, device="cuda", dtype=torch.int32)


class Timer:
    """What a call adds to layers whose matrix products empty the caches."""

    def __init__(self, layers: int) -> None:
        self._count = layers
        self._x, self._weights = randn(16, 4096), [randn(8192, 4096) for _ in range(2)]
        self._stream = torch.cuda.Stream()
        self._bare = statistics.median(self._layers(lambda: None) for _ in range(5))

    def __call__(self, call: Callable[[], object]) -> float:
        return self._layers(call) - self._bare

    def _layers(self, call: Callable[[], object]) -> float:
        graph = torch.cuda.CUDAGraph()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            torch.nn.functional.linear(self._x, self._weights[0])
            graph.capture_begin()
            for layer in range(self._count):
                torch.nn.functional.linear(self._x, self._weights[layer % 2]).neg_()
                call()
            graph.capture_end()
            for event in events:
                graph.replay()
                event.record()
        torch.cuda.synchronize()
        times = [start.elapsed_time(stop) for start, stop in itertools.pairwise(events)]
        return float(statistics.median(times)) * 1000 / self._count
