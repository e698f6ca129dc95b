"""Hunts for batches that are slower than their work explains. Needs a GPU and PyTorch.

Seeded uneven batches are held against the sum of what their requests cost in even batches of
about the same size, and sweeps against their own neighbours. Each call is timed as in a layer; see
docs/performance.md.
"""

import argparse
import itertools
import math
import random
import statistics
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from layer_timer import Timer, ints, randn

import fatattn

MOST_RATIO, SLACK_US, MOST_STEP = 1.3, 10, 1.5
LONGEST, POOL_BYTES, EVEN_BYTES = 131072, 8 << 30, 1 << 30
MOST_DRAFT = 32
EVEN_LENGTHS = [32 << power for power in range(0, 13)]
FULL_COUNT = 2048
EVEN_COUNTS = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, FULL_COUNT]
LAYERS = 4

Batch = list[tuple[int, int]]  # the query tokens and the keys of each request


class Model(NamedTuple):
    heads: int
    kv_heads: int
    dim: int  # 576 is MLA
    page: int


MODELS = {
    "32/8x128": Model(32, 8, 128, 16),
    "64/4x128": Model(64, 4, 128, 16),
    "mla-16": Model(16, 1, 576, 64),
    "8/1x128": Model(8, 1, 128, 16),
    "64/8x64": Model(64, 8, 64, 16),
    "16/4x256": Model(16, 4, 256, 16),
    "mla-128": Model(128, 1, 576, 64),
}


class Server:
    """A pool of pages, and a page table as wide as the longest request that is allowed."""

    def __init__(self, model: Model, options: fatattn.Options, timer: Timer) -> None:
        self.model, self._options, self._timer = model, options, timer
        self._is_mla = model.dim == 576
        self.token_bytes = 2 * model.kv_heads * model.dim * (1 if self._is_mla else 2)
        pages = POOL_BYTES // self.token_bytes // model.page
        self.capacity = pages * model.page
        self._pools = randn(1 if self._is_mla else 2, pages, model.page, model.kv_heads, model.dim)
        self._order = torch.randperm(pages, device="cuda", dtype=torch.int32)
        self._workspace = torch.empty(256 << 20, device="cuda", dtype=torch.uint8)
        self.even_time = cache(self._even_time)

    def time(self, batch: Batch, is_packed: bool = True) -> float:
        heads, _, dim, page = self.model
        tokens, lengths = zip(*batch, strict=True)
        firsts = ints(np.cumsum([0] + [-(-length // page) for length in lengths[:-1]]))
        entries = firsts[:, None] + torch.arange(LONGEST // page, device="cuda")
        rows = (sum(tokens),) if is_packed else (len(batch), tokens[0])
        q = randn(*rows, heads, dim)
        arguments: dict[str, Any] = {
            "causal": True,
            "page_table": self._order[entries % len(self._order)],
            "kv_lens": ints(lengths),
            "out": q.new_empty(*rows, heads, 512 if self._is_mla else dim),
            "workspace": self._workspace,
            "options": self._options,
        }
        if is_packed:
            arguments |= {
                "cu_seqlens_q": ints(np.cumsum([0, *tokens])),
                "max_seqlen_q": max(tokens),
            }
        if self._is_mla:
            latent = self._pools[0, :, :, 0]
            return self._timer(lambda: fatattn.mla(q, latent, scale=0.07, **arguments))
        return self._timer(lambda: fatattn.attention(q, *self._pools, **arguments))

    def _even_time(self, tokens: int, length: int, count: int) -> float:
        return self.time([(tokens, length)] * count, is_packed=False)

    def _even_cost(self, tokens: int, length: int, count: int) -> float:
        repeats = math.ceil(tokens * self.model.heads / self.model.kv_heads / 256)
        filling = min(EVEN_BYTES // (length * self.token_bytes * repeats), FULL_COUNT // repeats)
        count = max(1, min(count, filling))
        return self.even_time(tokens, length, count) / count

    def cost(self, tokens: int, length: int, count: int) -> float:
        """Of one request among `count` equals, or as many as fill the card."""
        count = min(EVEN_COUNTS, key=lambda known: abs(math.log(known / count)))
        if tokens > MOST_DRAFT:
            return self._even_cost(tokens, length, count)
        low = max(known for known in EVEN_LENGTHS[:-1] if known <= length)
        below, above = (self._even_cost(tokens, known, count) for known in (low, 2 * low))
        return below + (above - below) * (length - low) / low


def uneven_batch(rng: random.Random, capacity: int) -> Batch:
    count = round(2 ** rng.uniform(1, 8))
    median, spread = 2 ** rng.uniform(8, 13), rng.uniform(0.5, 1.5)
    draft = rng.randint(1, MOST_DRAFT)
    fewest, most = rng.choice([(1, 1), (draft, draft), (1, draft), (1, MOST_DRAFT)])
    batch = []
    for _ in range(count):
        length = round(rng.lognormvariate(math.log(median), spread))
        batch.append((rng.randint(fewest, most), min(max(length, EVEN_LENGTHS[0]), LONGEST)))
    for index in rng.sample(range(count), rng.choice([0, 0, 0, 1, 1, 2])):
        tokens = round(2 ** rng.uniform(6, 11))
        batch[index] = tokens, min(tokens + rng.choice([0, batch[index][1]]), LONGEST)
    while sum(length for _, length in batch) > capacity // 2:
        batch.pop()
    return batch


def describe(batch: Batch) -> str:
    tokens, lengths = zip(*batch, strict=True)
    return (
        f"{len(batch)} requests of {min(tokens)} to {max(tokens)} tokens, "
        f"over {min(lengths)} to {max(lengths)} keys ({sum(lengths)} in all)"
    )


def slow_batches(server: Server, seeds: range, is_strict: bool) -> Iterator[str]:
    ratios = []
    for seed in seeds:
        batch = uneven_batch(random.Random(seed), server.capacity)
        count = FULL_COUNT if is_strict else len(batch)
        explained = sum(server.cost(*request, count) for request in batch)
        taken = server.time(batch)
        ratios.append((taken - SLACK_US) / explained)
        if ratios[-1] > MOST_RATIO:
            yield f"seed {seed}: {taken:.1f} us for work of {explained:.1f}; {describe(batch)}"
    print(
        f"  {len(ratios)} batches; less {SLACK_US} us, they take {statistics.median(ratios):.2f} "
        f"times their work in the median, and at most {max(ratios):.2f}"
    )


def sweeps() -> Iterator[tuple[str, int, Batch, Batch]]:
    """An axis, a count on it, the batch with that count, and the batch with one more."""
    for requests, length in (1, 32768), (8, 8192), (64, 2048):
        for n in [*range(1, 34), 48, 64, 96, 128, 256, 512]:
            yield "tokens", n, [(n, length)] * requests, [(n + 1, length)] * requests
    beside = [(1, 2048)] * 31
    for n in [*range(1, 34), 64, 128, 256, 512]:
        yield "tokens of one request", n, [(n, 16384), *beside], [(n + 1, 16384), *beside]
    for tokens in 1, 16:
        for n in [*range(1, 36), 44, 64, 66, 128, 132, 256, 264]:
            yield "requests", n, [(tokens, 4096)] * n, [(tokens, 4096)] * (n + 1)


def steep_steps(server: Server) -> Iterator[str]:
    time = cache(lambda batch: server.time(list(batch)))
    steps = []
    for axis, count, smaller, larger in sweeps():
        before, after = time(tuple(smaller)), time(tuple(larger))
        # A second token or request may double the work.
        steps.append(after / before / (2 / MOST_STEP if count == 1 else 1))
        if steps[-1] > MOST_STEP:
            times = f"{before:.1f} to {after:.1f} us"
            yield f"{axis} {count} to {count + 1}: {times}; {describe(larger)}"
    print(f"  {len(steps)} steps; the steepest costs {max(steps):.2f} times")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:3])
    parser.add_argument("--batches", type=int, default=100, help="for each model")
    parser.add_argument("--seed", type=int, default=0, help="of the first batch")
    parser.add_argument("--tier", choices=["mma"], help="as on a card without wgmma")
    parser.add_argument(
        "--full-card",
        action="store_true",
        help="take costs from even batches that fill the card, so that start-up counts as no work",
    )
    given = parser.parse_args()
    timer, found = Timer(LAYERS), 0
    for index, name in enumerate(given.models):
        print(f"{name} on {torch.cuda.get_device_name()}")
        server = Server(MODELS[name], fatattn.Options(tier=given.tier), timer)
        first = given.seed + index * given.batches
        for line in itertools.chain(
            slow_batches(server, range(first, first + given.batches), given.full_card),
            steep_steps(server),
        ):
            print(f"  SLOW {line}", flush=True)
            found += 1
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
