"""Runs a problem of `fatattn check`, over poison."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

import fatattn
from fatattn import _cuda
from fatattn._accuracy import promise
from fatattn._cuda import DeviceArray
from fatattn._frameworks import ON_CPU

ANY_TIER = fatattn.Options(tier="auto")


@dataclass(frozen=True)
class Outcome:
    kernel: str
    excess: float  # the error over its bound
    us: float = 0


def judged(results: tuple[Any, ...], arguments: dict[str, Any]) -> Outcome:
    kernel, out, lse = results
    promised = promise(**arguments)
    return Outcome(kernel, max(promised.out_excess(out), promised.lse_excess(lse)))


class Runner:
    """Runs operations on NumPy arguments, on one device."""

    def __init__(self, device: int) -> None:
        self.device = device
        self.rng = np.random.default_rng(0)

    def random(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def __call__(
        self, operation: Any, likes: dict[str, Any], options: fatattn.Options, **arguments: Any
    ) -> tuple[Any, ...]:
        """The kernel's name, and then what it left in a poisoned array like each of `likes`.

        An LSE comes last.
        """
        for name, like in likes.items():
            poison = np.full(like.nbytes, 0xFF, np.uint8)
            arguments[name] = poison.view(like.dtype).reshape(like.shape)
        if self.device != ON_CPU:
            _cuda.use_device(self.device)
            for name, value in arguments.items():
                if isinstance(value, np.ndarray):
                    arguments[name] = DeviceArray.from_numpy(value)
        decision = fatattn.explain(operation, **arguments, options=options)
        if self.device != ON_CPU and decision.workspace_bytes:
            arguments["workspace"] = DeviceArray.empty([decision.workspace_bytes], np.uint8)
            arguments["workspace"].poison()
        returned = operation(**arguments, options=options)
        results = [arguments[name] for name in likes]
        results += [returned[1]] if arguments.get("return_lse") else []
        return decision.kernel, *(x if self.device == ON_CPU else x.to_numpy() for x in results)

    def plain_argument(self, keys: int, name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        if name == "page_table":
            return self.rng.permutation(math.prod(shape)).astype(dtype).reshape(shape)
        if name == "kv_lens":
            return np.array([keys] + [45] * (shape[0] - 1), dtype)
        return self.random(shape, dtype)
