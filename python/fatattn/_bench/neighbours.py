"""The small calls around attention and the delta rule, described by their shapes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fatattn._frameworks import numpy_dtype
from fatattn._types import BLOCK_BYTES, BLOCK_CHANNELS, FORMAT_CODES

Make = Callable[[str, tuple[int, ...], np.dtype[Any]], Any]  # an argument, from its name
Arrays = dict[str, tuple[tuple[int, ...], np.dtype[Any]]]


def stored_rows(format: str, dim: int) -> tuple[int, np.dtype[Any]]:
    """The last axis and the type of an array in a cache format."""
    if format not in BLOCK_BYTES:
        return dim, numpy_dtype(FORMAT_CODES[format])
    if dim % BLOCK_CHANNELS:
        raise ValueError(f"the head size is {dim}, but {format} needs a multiple of 32")
    return dim // BLOCK_CHANNELS * BLOCK_BYTES[format], np.dtype(np.uint8)


@dataclass(frozen=True)
class Neighbour:
    """`batch` sequences of `queries` tokens. It has one kernel, and no workspace."""

    operation: ClassVar[str]
    written: ClassVar[tuple[str, ...]]  # the arrays that are read, and written at the same size
    flops: ClassVar[int] = 0

    model: str
    heads: int
    kv_heads: int
    dim: int
    batch: int = 1
    queries: int = 1
    dtype: str = "bf16"

    @property
    def name(self) -> str:
        return f"{self.model} {self.batch}x{self.queries} {self.dtype}"

    @property
    def bytes(self) -> int:
        sizes = {name: math.prod(x[0]) * x[1].itemsize for name, x in self.arrays().items()}
        return sum(sizes.values()) + sum(sizes[name] for name in self.written)

    def floats(self, **shapes: tuple[int, ...]) -> Arrays:
        dtype = numpy_dtype(FORMAT_CODES[self.dtype])
        return {name: (shape, dtype) for name, shape in shapes.items()}

    def arrays(self) -> Arrays:
        raise NotImplementedError

    def arguments(self, make: Make) -> dict[str, Any]:
        return {name: make(name, *array) for name, array in self.arrays().items()}


@dataclass(frozen=True)
class Conv(Neighbour):
    """Over the joined channels of q, k and v."""

    operation = "short_conv"
    written = ("state",)

    def arrays(self) -> Arrays:
        channels = (2 * self.kv_heads + self.heads) * self.dim
        x = self.batch, self.queries, channels
        return self.floats(x=x, out=x, weight=(channels, 4), state=(self.batch, channels, 3))


@dataclass(frozen=True)
class Norm(Neighbour):
    operation = "gated_norm"
    written = ()

    def arrays(self) -> Arrays:
        x = self.batch, self.queries, self.heads, self.dim
        return self.floats(x=x, gate=x, out=x, weight=(self.dim,))


@dataclass(frozen=True)
class Append(Neighbour):
    """The cache write, with norms and rotary embedding."""

    operation = "append_kv"
    written = ("q",)

    k_format: str = "bf16"
    v_format: str = "bf16"

    @property
    def name(self) -> str:
        return f"{super().name} to {'/'.join(dict.fromkeys([self.k_format, self.v_format]))}"

    def arrays(self) -> Arrays:
        tokens = self.batch * self.queries
        k, table, norm = (tokens, self.kv_heads, self.dim), (tokens, self.dim // 2), (self.dim,)
        arrays = self.floats(
            q=(tokens, self.heads, self.dim), k=k, v=k, cos=table, sin=table, q_norm=norm,
            k_norm=norm,
        )  # fmt: skip
        for name, format in ("k_cache", self.k_format), ("v_cache", self.v_format):
            size, dtype = stored_rows(format, self.dim)
            arrays[name] = (tokens, 1, self.kv_heads, size), dtype
        return arrays | dict.fromkeys(["slots", "positions"], ((tokens,), np.dtype(np.int32)))

    def arguments(self, make: Make) -> dict[str, Any]:
        return super().arguments(make) | {"k_format": self.k_format, "v_format": self.v_format}
