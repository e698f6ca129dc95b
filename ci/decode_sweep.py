"""Times seeded decode shapes against the faster of FA3 and cuDNN. Needs a GPU and both peers.

fatattn reads shuffled pages of 16 tokens, and the peers an unpaged cache. Each call is timed as in
a layer; see docs/performance.md.
"""

import argparse
import math
import random
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from layer_timer import Timer, ints, randn

import fatattn
from fatattn._bench.peers import Peer, installed_peers

LEAST_MEAN, LEAST_RATIO = 1.05, 0.93
PEERS = "fa3", "cudnn"
MOST_BYTES, PAGE, LAYERS = 1 << 30, 16, 12
MOST_ERROR = 0.02


class Shape(NamedTuple):
    requests: int
    keys: int
    group: int
    kv_heads: int
    dim: int
    tokens: int

    def __str__(self) -> str:
        heads = f"{self.group * self.kv_heads}/{self.kv_heads}x{self.dim}"
        return f"{heads}, {self.requests} x {self.keys}, {self.tokens} tokens"


def draw(rng: random.Random) -> Shape:
    def between(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while True:
        shape = Shape(
            requests=between(1, 256),
            keys=between(200, 100_000),
            group=rng.choice([1, 2, 3, 4, 5, 6, 7, 8, 12, 16]),
            kv_heads=rng.choice([1, 2, 4, 8]),
            dim=rng.choice([64, 80, 96, 128, 128, 256]),
            tokens=rng.choice([1, between(2, 16)]),
        )
        if 4 * shape.requests * shape.keys * shape.kv_heads * shape.dim <= MOST_BYTES:
            return shape


def paged_call(q: Any, k: Any, v: Any) -> Callable[[], Any]:
    requests, keys = k.shape[:2]
    pages = math.ceil(keys / PAGE)
    order = torch.randperm(requests * pages, device="cuda")
    pools = [
        torch.nn.functional.pad(x, (0, 0, 0, 0, 0, -keys % PAGE)).view(-1, PAGE, *x.shape[2:])[
            order
        ]
        for x in (k, v)
    ]
    lists = {
        "page_table": order.argsort().int().view(-1, pages),
        "kv_lens": ints([keys] * requests),
    }
    return lambda: fatattn.attention(q, *pools, causal=True, **lists)


def times(shape: Shape, peers: dict[str, Peer], timer: Timer) -> dict[str, float]:
    q = randn(shape.requests, shape.tokens, shape.group * shape.kv_heads, shape.dim)
    k, v = randn(2, shape.requests, shape.keys, shape.kv_heads, shape.dim)
    calls = {"fatattn": paged_call(q, k, v)}
    ours = calls["fatattn"]().float()
    for name, peer in peers.items():
        if name == "cudnn" and shape.tokens > 1:  # its causal rule starts at the first key
            continue
        calls[name] = partial(peer, q, k, v)
        if not (calls[name]().float() - ours).norm() <= MOST_ERROR * ours.norm():
            raise RuntimeError(f"fatattn and {name} disagree on {shape}")
    return {name: timer(call) for name, call in calls.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the first shape")
    given = parser.parse_args()
    peers = {name: peer for name, peer in installed_peers().items() if name in PEERS}
    if len(peers) < len(PEERS):
        sys.exit("this needs a CUDA build of PyTorch, and FlashAttention-3 (fa3-fwd)")
    timer, ratios = Timer(LAYERS), []
    for seed in range(given.seed, given.seed + given.shapes):
        shape = draw(random.Random(seed))
        theirs = times(shape, peers, timer)
        ours, best = theirs.pop("fatattn"), min(theirs, key=theirs.__getitem__)
        ratios.append(theirs[best] / ours)
        print(
            f"{seed:3} {shape!s:42} {ours:6.1f} us {best:5} {theirs[best]:6.1f} {ratios[-1]:.2f}x"
        )
    mean, slow = statistics.geometric_mean(ratios), sum(ratio < LEAST_RATIO for ratio in ratios)
    print(
        f"{torch.cuda.get_device_name()}: mean {mean:.2f}x, worst {min(ratios):.2f}x; "
        f"{slow} of {len(ratios)} are under {LEAST_RATIO}x"
    )
    return mean < LEAST_MEAN or slow > 0


if __name__ == "__main__":
    sys.exit(main())
