"""Prints the host time of one paged decode call from PyTorch. Needs a GPU.

tests/native/gpu_host.c does the same from C.
"""

import statistics
import time
from collections.abc import Callable

import torch

import fatattn


def median_microseconds(call: Callable[[], object], rounds: int = 101, calls: int = 50) -> float:
    samples = []
    for _ in range(rounds):
        torch.cuda.synchronize()  # an empty queue, so that no launch waits for the GPU
        start = time.perf_counter()
        for _ in range(calls):
            call()
        samples.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(samples)


def main() -> None:
    q = torch.randn(1, 1, 32, 128, device="cuda", dtype=torch.bfloat16)
    k, v = torch.randn(2, 64, 16, 8, 128, device="cuda", dtype=torch.bfloat16)
    table = torch.arange(64, device="cuda", dtype=torch.int32)[None]
    lengths = torch.tensor([1000], device="cuda", dtype=torch.int32)
    out, workspace = torch.empty_like(q), torch.empty(1 << 24, device="cuda", dtype=torch.uint8)
    calls = {
        "fatattn.attention": lambda: fatattn.attention(
            q, k, v, causal=True, page_table=table, kv_lens=lengths
        ),
        "the same, given out and workspace": lambda: fatattn.attention(
            q, k, v, causal=True, page_table=table, kv_lens=lengths, out=out, workspace=workspace
        ),
        "torch.neg, for scale": lambda: torch.neg(q),
    }
    for name, call in calls.items():
        print(f"{name}: {median_microseconds(call):.2f} us of host time per call")


if __name__ == "__main__":
    main()
