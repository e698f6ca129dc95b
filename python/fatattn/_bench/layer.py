"""Times a call as a model's layer meets it, and not back to back, which would hide its start-up.

It follows a product over 64 MB of weights, which empties the caches, and a small ordinary kernel,
which does not let it start early. The figure is what it adds to a graph of such layers.
"""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np

from fatattn._cuda import DeviceArray, Kernels

INPUT_SETS = 2
_THREADS, _BLOCKS = 256, 256
_WEIGHT_BYTES = 64 << 20
_LONG_CALL_US, _FEW_LAYERS, _MANY_LAYERS = 300, 6, 32
_SAMPLES = 9

_START = """(.param .u64 results, .param .u64 weights) {
  .reg .pred more; .reg .u32 i, j, n; .reg .u64 result, weight; .reg .f32 sum, a, b, c, d;
  mov.u32 i, %ctaid.x; mov.u32 n, %ntid.x; mov.u32 j, %tid.x; mad.lo.u32 i, i, n, j;
  ld.param.u64 result, [results]; mad.wide.u32 result, i, 4, result;
  ld.param.u64 weight, [weights]; mad.wide.u32 weight, i, 16, weight;"""
_STEP = 16 * _THREADS * _BLOCKS
_PTX = f""".version 6.0
.target sm_50
.address_size 64
.visible .entry multiply{_START}
  mov.f32 sum, 0.0; mov.u32 n, 0;
next:
  ld.global.v4.f32 {{a, b, c, d}}, [weight];
  fma.rn.f32 sum, a, b, sum; fma.rn.f32 sum, c, d, sum;
  add.u64 weight, weight, {_STEP}; add.u32 n, n, 1;
  setp.lt.u32 more, n, {_WEIGHT_BYTES // _STEP}; @more bra next;
  st.global.f32 [result], sum;
}}
.visible .entry negate{_START}
  ld.global.f32 sum, [result]; neg.f32 sum, sum; st.global.f32 [result], sum;
}}
"""

Work = Callable[[], object]
# Captures some work in a graph. Its result replays that twice, and gives the second's microseconds:
# behind the first, the host's time to launch is hidden.
Capture = Callable[[Work], Callable[[], float]]


class Layers:
    def __init__(self) -> None:
        self._kernels = Kernels(_PTX)
        self._results = DeviceArray.empty([_THREADS * _BLOCKS], np.float32)
        self._weights = [DeviceArray.empty([_WEIGHT_BYTES], np.uint8) for _ in range(2)]
        for weights in self._weights:
            weights.write(np.random.default_rng(0).standard_normal(8191, np.float32))

    def queue(self, stream: int, calls: Sequence[Work], count: int) -> None:
        """So many layers, in which `calls` take turns; with none, they are bare."""
        for layer in range(count):
            arrays = self._results, self._weights[layer % 2]
            for name in ("multiply", "negate"):
                self._kernels.launch(name, _BLOCKS, _THREADS, stream, *arrays)
            if calls:
                calls[layer % len(calls)]()

    def added_microseconds(self, calls: Sequence[Work], stream: int, capture: Capture) -> float:
        """`calls` take turns. They and `capture` use `stream`."""

        count = _FEW_LAYERS if capture(calls[0])() > _LONG_CALL_US else _MANY_LAYERS
        whole = capture(lambda: self.queue(stream, calls, count))
        bare = capture(lambda: self.queue(stream, [], count))
        samples = []
        for _ in range(_SAMPLES):
            time.sleep(0.02)  # keeps the card under its power cap
            without = bare()
            samples.append((whole() - without) / count)
        return statistics.median(samples)
