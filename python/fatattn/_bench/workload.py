"""Calls described by their shapes."""

import math
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import numpy as np

from fatattn._frameworks import numpy_dtype
from fatattn._types import FORMAT_CODES

from .latent import Gathered, Indexer, LatentAppend
from .neighbours import Append, Conv, Make, Norm, stored_rows


@dataclass(frozen=True)
class Attention:
    """Attention over `batch` requests of equal length."""

    operation: ClassVar[str] = "attention"

    model: str
    heads: int
    kv_heads: int
    dim: int
    value_dim: int | None = None
    batch: int = 1
    queries: int = 1
    keys: int = 4096
    dtype: str = "bf16"
    k_format: str = "bf16"
    v_format: str = "bf16"
    page_size: int = 16
    capacity: int = 0  # the keys that the page table or the cache has room for, if that is more
    causal: bool = True
    masked: bool = False  # the rule comes as an additive fp16 mask

    @property
    def name(self) -> str:
        cache = (
            self.k_format if self.k_format == self.v_format else f"{self.k_format}/{self.v_format}"
        )
        queries = f" q{self.queries}" if self.queries > 1 else ""
        pages = {0: " unpaged", 16: ""}.get(self.page_size, f" pages of {self.page_size}")
        keys = f"{self.keys} of {self.capacity}" if self.capacity > self.keys else self.keys
        rule = "" if self.causal else " not causal"
        rule += f" masked, {self.dtype} q" if self.masked else ""
        return f"{self.model} {self.batch}x{keys}{queries} {cache}{pages}{rule}"

    @property
    def most_keys(self) -> int:
        """The bound that the library sees."""
        step = self.page_size or 1
        return math.ceil(max(self.keys, self.capacity) / step) * step

    @property
    def tuned_shape(self) -> dict[str, Any]:
        """What names this call's row in a tuning file."""
        names = "heads", "kv_heads", "dim", "dtype", "k_format", "v_format", "batch", "queries"
        shape = {"operation": self.operation} | {name: getattr(self, name) for name in names}
        return shape | {"value_dim": self.out_shape[3], "capacity": self.most_keys}

    @property
    def pages_each(self) -> int:
        return math.ceil(self.keys / self.page_size)

    @property
    def query_shape(self) -> tuple[int, ...]:
        return self.batch, self.queries, self.heads, self.dim

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.query_shape[:3], self.value_dim or self.dim

    def cache_array(self, name: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and type of the array that holds "k" or "v"."""
        format, dim = (
            (self.k_format, self.dim) if name == "k" else (self.v_format, self.out_shape[3])
        )
        outer = (
            (self.batch * self.pages_each, self.page_size)
            if self.page_size
            else (self.batch, self.most_keys)
        )
        size, dtype = stored_rows(format, dim)
        return (*outer, self.kv_heads, size), dtype

    @property
    def bytes(self) -> int:
        """The least that must move: the cache, the queries and the output, once each."""
        rows = sum(shape[-1] * dtype.itemsize for shape, dtype in map(self.cache_array, "kv"))
        query_bytes = (math.prod(self.query_shape) + math.prod(self.out_shape)) * numpy_dtype(
            FORMAT_CODES[self.dtype]
        ).itemsize
        return int(self.batch * self.keys * self.kv_heads * rows + query_bytes)

    @property
    def flops(self) -> int:
        seeing = min(self.queries, self.keys)
        pairs = (
            seeing * self.keys - seeing * (seeing - 1) // 2
            if self.causal
            else self.queries * self.keys
        )
        return 2 * self.batch * self.heads * (self.dim + self.out_shape[3]) * pairs

    def arguments(self, make: Make) -> dict[str, Any]:
        arguments = {
            "q": make("q", self.query_shape, numpy_dtype(FORMAT_CODES[self.dtype])),
            "k": make("k", *self.cache_array("k")),
            "v": make("v", *self.cache_array("v")),
            "k_format": self.k_format,
            "v_format": self.v_format,
            "causal": self.causal and not self.masked,
        }
        if self.masked:
            arguments["mask"] = make("mask", (self.queries, self.most_keys), np.dtype(np.float16))
        index = np.dtype(np.int32)
        if self.page_size:
            table = self.batch, self.most_keys // self.page_size
            arguments["page_table"] = make("page_table", table, index)
        if self.page_size or self.capacity > self.keys:
            arguments["kv_lens"] = make("kv_lens", (self.batch,), index)
        return arguments


@dataclass(frozen=True)
class Kda:
    """The gated delta rule over `batch` sequences of `queries` tokens, from raw gates."""

    operation: ClassVar[str] = "kda"

    model: str
    heads: int
    kv_heads: int  # of q and k
    dim: int
    gate: str
    batch: int = 1
    queries: int = 8192
    dtype: str = "bf16"
    value_dim: int | None = None
    drafts: bool = False  # the state after each token is kept

    @property
    def tuned_shape(self) -> dict[str, Any]:
        shared = {name: x for name, x in asdict(self).items() if name not in ("gate", "drafts")}
        like = Attention(**shared, keys=0, k_format=self.dtype, v_format=self.dtype)
        return like.tuned_shape | {"operation": self.operation}

    @property
    def name(self) -> str:
        return (
            f"{self.model} {self.batch}x{self.queries} {self.dtype} {self.gate}"
            + self.drafts * " drafts"
        )

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self.batch, self.queries, self.heads, self.value_dim or self.dim

    @property
    def bytes(self) -> int:
        """Every input and result, once."""
        sizes = self.arguments(lambda _, shape, dtype: math.prod(shape) * dtype.itemsize)
        read = sizes["final_state"] // (self.queries if self.drafts else 1)
        names = "q", "k", "v", "v", "g", "beta", "final_state"
        return int(read + sum(sizes[name] for name in names))

    @property
    def flops(self) -> int:
        """Of the token-by-token form: two reads of the state, and a write."""
        return 6 * math.prod(self.out_shape) * self.dim

    def arguments(self, make: Make) -> dict[str, Any]:
        dtype, fp32 = numpy_dtype(FORMAT_CODES[self.dtype]), np.dtype(np.float32)
        keys = self.batch, self.queries, self.kv_heads, self.dim
        gates = self.out_shape[:3] + (() if self.gate == "scalar" else (self.dim,))
        slots = self.batch * (self.queries if self.drafts else 1)
        states = slots, self.heads, self.out_shape[3], self.dim
        arrays = {
            "q": (keys, dtype),
            "k": (keys, dtype),
            "v": (self.out_shape, dtype),
            "g": (gates, dtype),
            "beta": (gates[:3], dtype),
            "a_log": ((self.heads,), fp32),
            "dt_bias": (gates[2:], fp32),
            "initial_state": (states, fp32),
            "final_state": (states, fp32),
        }
        if self.drafts:
            arrays["state_indices"] = gates[:2], np.dtype(np.int32)
        return {name: make(name, *array) for name, array in arrays.items()} | {
            "lower_bound": -5.0 if self.gate == "bounded" else None,
            "normalize_qk": True,
            "beta_logits": True,
        }


@dataclass(frozen=True)
class Mla:
    """Latent attention over `batch` requests of equal length."""

    operation: ClassVar[str] = "mla"
    kv_heads: ClassVar[int] = 1
    dim: ClassVar[int] = 576

    model: str
    heads: int
    batch: int = 1
    queries: int = 1
    keys: int = 4096
    dtype: str = "bf16"
    page_size: int = 64
    capacity: int = 0
    causal: bool = True

    @property
    def tuned_shape(self) -> dict[str, Any]:
        return self._as_attention.tuned_shape | {"operation": self.operation}

    @property
    def _as_attention(self) -> Attention:
        formats: dict[str, Any] = {"k_format": self.dtype, "v_format": self.dtype}
        return Attention(**asdict(self) | formats, kv_heads=1, dim=self.dim, value_dim=512)

    @property
    def name(self) -> str:
        return self._as_attention.name

    @property
    def out_shape(self) -> tuple[int, ...]:
        return self._as_attention.out_shape

    @property
    def bytes(self) -> int:
        """The values are part of the keys."""
        values = self.batch * self.keys * 512 * numpy_dtype(FORMAT_CODES[self.dtype]).itemsize
        return self._as_attention.bytes - int(values)

    @property
    def flops(self) -> int:
        return self._as_attention.flops

    def arguments(self, make: Make) -> dict[str, Any]:
        arrays = self._as_attention.arguments(lambda _, *array: array)
        (outer, tokens, _, channels), dtype = arrays["k"]
        arrays["cache"] = (outer, tokens, channels), dtype
        names = [name for name in ("q", "cache", "page_table", "kv_lens") if name in arrays]
        made = {name: make(name, *arrays[name]) for name in names}
        return made | {"scale": 192**-0.5, "causal": self.causal}


Tunable = Attention | Mla | Kda
Workload = Tunable | Conv | Norm | Append | Gathered | Indexer | LatentAppend
