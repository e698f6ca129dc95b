"""An attention call described by its shape, as the command line takes it."""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from fatattn._frameworks import numpy_dtype
from fatattn._types import FORMAT_CODES, format_name

_BLOCK_BYTES = {"q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18}

# Query heads, KV heads and head size.
MODELS = {
    "llama3-1b": (32, 8, 64),
    "llama3-8b": (32, 8, 128),
    "llama3-70b": (64, 8, 128),
    "llama3-70b-tp8": (8, 1, 128),
    "qwen2.5-7b": (28, 4, 128),
    "qwen3.5-27b": (24, 4, 256),
    "gemma3-12b": (16, 8, 256),
    "gpt-oss": (64, 8, 64),
    "phi3-mini": (32, 32, 96),
}


@dataclass(frozen=True)
class Workload:
    """Causal attention over `batch` requests of equal length."""

    model: str
    heads: int
    kv_heads: int
    dim: int
    batch: int = 1
    queries: int = 1
    keys: int = 4096
    dtype: str = "bf16"
    k_format: str = "bf16"
    v_format: str = "bf16"
    page_size: int = 16

    @classmethod
    def of(cls, model: str, format: str = "bf16", **changes: Any) -> "Workload":
        return replace(cls(model, *MODELS[model], k_format=format, v_format=format), **changes)

    @property
    def name(self) -> str:
        cache = (
            self.k_format if self.k_format == self.v_format else f"{self.k_format}/{self.v_format}"
        )
        queries = f" q{self.queries}" if self.queries > 1 else ""
        pages = {0: " unpaged", 16: ""}.get(self.page_size, f" pages of {self.page_size}")
        return f"{self.model} {self.batch}x{self.keys}{queries} {cache}{pages}"

    @property
    def pages_each(self) -> int:
        return math.ceil(self.keys / self.page_size)

    @property
    def query_shape(self) -> tuple[int, ...]:
        return self.batch, self.queries, self.heads, self.dim

    def cache_array(self, format: str) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """The shape and type of the array that holds K or V."""
        outer = (
            (self.batch * self.pages_each, self.page_size)
            if self.page_size
            else (self.batch, self.keys)
        )
        if format not in _BLOCK_BYTES:
            return (*outer, self.kv_heads, self.dim), numpy_dtype(FORMAT_CODES[format])
        if self.dim % 32:
            raise ValueError(f"the head size is {self.dim}, but {format} needs a multiple of 32")
        return (*outer, self.kv_heads, self.dim // 32 * _BLOCK_BYTES[format]), np.dtype(np.uint8)

    @property
    def bytes(self) -> int:
        """The least that must move: the cache, the queries and the output, once each."""
        rows = sum(
            shape[-1] * dtype.itemsize
            for shape, dtype in map(self.cache_array, (self.k_format, self.v_format))
        )
        query_bytes = math.prod(self.query_shape) * numpy_dtype(FORMAT_CODES[self.dtype]).itemsize
        return int(self.batch * self.keys * self.kv_heads * rows + 2 * query_bytes)

    @property
    def flops(self) -> int:
        seeing = min(self.queries, self.keys)
        pairs = seeing * self.keys - seeing * (seeing - 1) // 2
        return 4 * self.batch * self.heads * self.dim * pairs

    def arguments(
        self, make: Callable[[str, tuple[int, ...], np.dtype[Any]], Any]
    ) -> dict[str, Any]:
        """Arguments for attention, whose arrays come from `make(name, shape, dtype)`."""
        arguments = {
            "q": make("q", self.query_shape, numpy_dtype(FORMAT_CODES[self.dtype])),
            "k": make("k", *self.cache_array(self.k_format)),
            "v": make("v", *self.cache_array(self.v_format)),
            "k_format": self.k_format,
            "v_format": self.v_format,
            "causal": True,
        }
        if self.page_size:
            index = np.dtype(np.int32)
            arguments["page_table"] = make("page_table", (self.batch, self.pages_each), index)
            arguments["kv_lens"] = make("kv_lens", (self.batch,), index)
        return arguments


def _count(text: str, least: int = 1) -> int:
    """A whole number; 32k is 32768."""
    digits = text.strip().lower().replace(",", "").replace("_", "")
    number = digits.removesuffix("k")
    if not number.isdecimal() or int(number) < least:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
    return int(number) * (1 if number == digits else 1024)


def _format(text: str) -> str:
    try:
        return format_name("the format", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_shape_arguments(parser: argparse.ArgumentParser) -> None:
    shape = parser.add_argument_group("shape", "Each flag changes the named model, or llama3-8b.")
    for flag, meaning in (
        ("--heads", "query heads"),
        ("--kv-heads", "KV heads"),
        ("--dim", "head size"),
        ("--batch", "requests (default 1)"),
        ("--queries", "query tokens per request (default 1)"),
        ("--keys", "keys per request, such as 32k (default 4k)"),
    ):
        shape.add_argument(flag, type=_count, metavar="N", help=meaning)
    shape.add_argument(
        "--page-size",
        type=lambda text: _count(text, 0),
        metavar="N",
        help="0 is unpaged (default 16)",
    )
    shape.add_argument(
        "--dtype",
        type=_format,
        choices=["fp16", "bf16", "fp32"],
        help="of the queries (default bf16)",
    )
    shape.add_argument(
        "--format",
        type=_format,
        help=f"of the cache: {', '.join(FORMAT_CODES)} (default: the dtype)",
    )
    shape.add_argument("--k-format", type=_format, metavar="FORMAT", help="of K alone")
    shape.add_argument("--v-format", type=_format, metavar="FORMAT", help="of V alone")


def shape_changes(options: argparse.Namespace) -> dict[str, Any]:
    changes = {field.name: getattr(options, field.name) for field in fields(Workload)[1:]}
    for name in ("k_format", "v_format"):
        changes[name] = changes[name] or options.format or options.dtype
    return {name: value for name, value in changes.items() if value is not None}


def workload_from(options: argparse.Namespace, model: str | None) -> Workload:
    name = (model or "llama3-8b").strip().lower()
    if name not in MODELS:
        raise ValueError(f"{model!r} is not a known model; they are {', '.join(MODELS)}")
    workload = Workload.of(name, **shape_changes(options))
    shape = workload.heads, workload.kv_heads, workload.dim
    return workload if shape == MODELS[name] else replace(workload, model="{}/{}x{}".format(*shape))
