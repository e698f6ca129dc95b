"""The problems of `fatattn check` for sparse and fp8 MLA, and for the calls that feed it."""

import itertools
import math
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import fatattn
from fatattn._accuracy import selection_excess
from fatattn._bench.latent import Gathered, Indexer
from fatattn._frameworks import ON_CPU
from fatattn._types import PACKED_SIZES
from fatattn.reference._latent import _mla_as_attention, _packed

from .runner import ANY_TIER, Outcome, Runner, judged

_CACHES = [
    (None, 576),
    (None, 512),
    ("fp8_e4m3", 576),
    ("fp8_e4m3", 512),
    ("fp8_ds_mla", 576),
    ("fp8_ds_v4", 512),
]
_TIERS = {"wgmma": "fp8_wgmma", "mma": "mma", "simt": "simt", "cpu": "cpu"}  # and a group of each


def _arguments(runner: Runner, workload: Gathered | Indexer) -> dict[str, Any]:
    def make(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        if name == "indices":
            return runner.rng.integers(-20, workload.batch * workload.keys, shape, dtype)
        if dtype == np.uint8:
            return _packed(runner.random((*shape[:2], workload.dim)), workload.format)
        return runner.plain_argument(workload.keys, name, shape, dtype)

    return workload.arguments(make)


def _attend(runner: Runner, tier: str, workload: Gathered, splits: int | None) -> Outcome:
    arguments = _arguments(runner, workload) | {"sinks": runner.random((workload.heads,))}
    likes = {"out": np.empty(workload.out_shape, arguments["q"].dtype)}
    options = fatattn.Options(tier=tier, splits=splits)
    results = runner(fatattn.mla, likes, options, **arguments, return_lse=True)
    return judged(results, _mla_as_attention(**arguments))


def _select(runner: Runner, tier: str, workload: Indexer) -> Outcome:
    arguments = _arguments(runner, workload)
    likes = {"out": np.empty(workload.out_shape, np.int32)}
    kernel, slots = runner(fatattn.select_keys, likes, fatattn.Options(tier=tier), **arguments)
    return Outcome(kernel, selection_excess(slots, **arguments))


def _append(runner: Runner, format: str) -> Outcome:
    values = runner.random((3, 4, PACKED_SIZES[format][0]))
    expected = _packed(values, format)
    kernel, cache = runner(
        fatattn.append_latent, {"cache": expected}, ANY_TIER, x=values.reshape(12, -1),
        slots=np.arange(12), cache_format=format,
    )  # fmt: skip
    return Outcome(kernel, 0 if np.array_equal(cache, expected) else math.inf)


def latent_cases(runner: Runner, groups: Container[str]) -> Iterator[Callable[[], Outcome]]:
    for tier in (tier for tier, group in _TIERS.items() if f"mla_gather_{group}" in groups):
        types = ("bf16", "fp16") if tier == "mma" else ("bf16",)
        for (format, dim), dtype in itertools.product(_CACHES, types):
            listed = Gathered(
                "check", 20, dim, 2, 2, 640, top=300, format=format or dtype, dtype=dtype
            )
            yield from (partial(_attend, runner, tier, listed, splits) for splits in (1, 4))
            if tier == "mma":  # one block of rows, whose parts may meet in a cluster
                yield partial(_attend, runner, tier, replace(listed, heads=12), None)
            if format:
                yield partial(_attend, runner, tier, replace(listed, top=0), None)
        if tier != "cpu":  # a block goes on from one query to another
            prompt = Gathered("check", 2, 576, 1, 1200, 640, top=20, format="fp8_ds_mla")
            yield partial(_attend, runner, tier, prompt, None)
    for tier in (tier for tier in _TIERS if f"indexer_{tier}" in groups):
        for heads, queries, keys in (64, 1, 9000), (32, 20, 700):
            yield partial(
                _select, runner, tier, Indexer("check", heads, 128, 2, queries, keys, top=200)
            )
    if runner.device == ON_CPU or "cache_simt" in groups:
        yield from (partial(_append, runner, format) for format in PACKED_SIZES)
