"""Sparse and fp8 MLA, and the calls that feed it, described by their shapes."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fatattn._frameworks import numpy_dtype
from fatattn._types import FORMAT_CODES, PACKED_SIZES

from .neighbours import Arrays, Make, Neighbour

_INDEX = np.dtype(np.int32)


def _pool(
    format: str, pages: int, page_size: int, dim: int
) -> tuple[tuple[int, ...], np.dtype[Any]]:
    if not page_size:
        raise ValueError("--page-size cannot be 0 here: this call reads a pool of pages")
    if format in PACKED_SIZES:
        return (pages, page_size, PACKED_SIZES[format][1]), np.dtype(np.uint8)
    return (pages, page_size, dim), numpy_dtype(FORMAT_CODES[format])


@dataclass(frozen=True)
class _OverPages:
    """`batch` requests of equal length."""

    kv_heads: ClassVar[int] = 1

    model: str
    heads: int
    dim: int
    batch: int = 1
    queries: int = 1
    keys: int = 16384
    page_size: int = 64
    top: int = 0

    @property
    def pages_each(self) -> int:
        return math.ceil(self.keys / max(self.page_size, 1))

    @property
    def tokens(self) -> tuple[int, int]:
        return self.batch, self.queries

    @property
    def pairs(self) -> int:
        """Of a query and a key that it sees, without lists."""
        seeing = min(self.queries, self.keys)
        return self.batch * (seeing * self.keys - seeing * (seeing - 1) // 2)

    @property
    def name(self) -> str:
        queries = f" q{self.queries}" if self.queries > 1 else ""
        pages = f" pages of {self.page_size}" if self.page_size != 64 else ""
        return f"{self.model} {self.batch}x{self.keys}{queries}{pages}" + f" top {self.top}" * (
            self.top > 0
        )

    def paging(self) -> Arrays:
        return {
            "page_table": ((self.batch, self.pages_each), _INDEX),
            "kv_lens": ((self.batch,), _INDEX),
        }


@dataclass(frozen=True)
class Gathered(_OverPages):
    """mla over a cache in `format`; with `top`, each query lists that many of its keys."""

    operation: ClassVar[str] = "mla"

    format: str = "bf16"
    dtype: str = "bf16"

    @property
    def name(self) -> str:
        return f"{super().name} {self.format}"

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.tokens, self.heads, min(self.dim, 512)

    @property
    def bytes(self) -> int:
        """A request's keys count once, however many of its queries list them."""
        (_, _, size), dtype = _pool(self.format, 0, 1, self.dim)
        keys = min(self.queries * self.top or self.keys, self.keys)
        rows = self.queries * self.heads * (self.dim + self.out_shape[3])
        row_bytes = rows * numpy_dtype(FORMAT_CODES[self.dtype]).itemsize
        return int(self.batch * (keys * size * dtype.itemsize + row_bytes))

    @property
    def flops(self) -> int:
        pairs = self.batch * self.queries * self.top or self.pairs
        return 2 * pairs * self.heads * (self.dim + self.out_shape[3])

    def arguments(self, make: Make) -> dict[str, Any]:
        arrays: Arrays = {
            "q": ((*self.tokens, self.heads, self.dim), numpy_dtype(FORMAT_CODES[self.dtype])),
            "cache": _pool(self.format, self.batch * self.pages_each, self.page_size, self.dim),
        }
        arrays |= {"indices": ((*self.tokens, self.top), _INDEX)} if self.top else self.paging()
        settings = {"scale": 192**-0.5, "cache_format": self.format, "v_dim": self.out_shape[3]}
        return {name: make(name, *array) for name, array in arrays.items()} | settings


@dataclass(frozen=True)
class Indexer(_OverPages):
    operation: ClassVar[str] = "select_keys"
    format: ClassVar[str] = "fp8_ds_index"

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.tokens, self.top

    @property
    def bytes(self) -> int:
        return self.batch * (132 * self.keys + self.queries * (132 * self.heads + 4 * self.top))

    @property
    def flops(self) -> int:
        return 2 * self.pairs * self.heads * self.dim

    def arguments(self, make: Make) -> dict[str, Any]:
        arrays: Arrays = {
            "q": ((*self.tokens, self.heads, self.dim), numpy_dtype(FORMAT_CODES["fp8_e4m3"])),
            "weights": ((*self.tokens, self.heads), np.dtype(np.float32)),
            "pool": _pool(self.format, self.batch * self.pages_each, self.page_size, self.dim),
        }
        made = {name: make(name, *array) for name, array in (arrays | self.paging()).items()}
        return made | {"top": self.top}


@dataclass(frozen=True)
class LatentAppend(Neighbour):
    operation = "append_latent"
    written = ()

    format: str = "bf16"

    @property
    def name(self) -> str:
        return f"{super().name} to {self.format}"

    def arrays(self) -> Arrays:
        tokens = self.batch * self.queries
        cache = _pool(self.format, 1, tokens, self.dim)
        return self.floats(x=(tokens, self.dim)) | {"cache": cache, "slots": ((tokens,), _INDEX)}

    def arguments(self, make: Make) -> dict[str, Any]:
        return super().arguments(make) | {"cache_format": self.format}
