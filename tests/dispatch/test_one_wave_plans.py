"""What Hopper's kernels for small batches take, and that they fit the card. Needs no GPU."""

import re

import numpy as np
import pytest

import fatattn
from fatattn.cli._shapes import workload_of
from test_hopper_plans import MULTIPROCESSORS, arguments_of, decide, pytestmark, shaped, strided  # noqa: F401


def drafts(**sizes):
    return arguments_of(**{"batch": 2, "queries": 12, "keys": 4096} | sizes)


def latent(**sizes):
    workload = workload_of("deepseek-v3-mla", **sizes)
    arguments = workload.arguments(lambda _, shape, dtype: shaped(*shape, dtype=dtype))
    return fatattn.explain("mla", **arguments, arch=90)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (drafts(batch=33), "up to 32 requests"),
        (drafts(batch=9), "too large for one wave"),
        (drafts(queries=4), "so few rows"),
        (drafts(keys=300), "should be quicker"),
        (drafts(format="fp8_e4m3"), "all in bf16"),
        (drafts(page_size=8), "multiple of 16 tokens"),
        (drafts(dtype="fp16", format="fp16", capacity=1 << 18), "too large for one wave"),
        (drafts() | {"kv_lens": shaped(2, dtype=np.int64)}, "contiguous int32"),
        (drafts() | {"kv_lens": strided(shaped(2, dtype=np.int32), 0, 0)}, "contiguous int32"),
        (drafts() | {"q": strided(shaped(2, 12, 32, 128), 0, 2**32)}, "strides from 0 to"),
        (drafts() | {"softcap": 30.0}, "softcap"),
        (drafts() | {"scale": -0.1}, "positive scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_refuses_stays_on_tensor_cores(arguments, cause):
    assert decide(drafts()).kernel == "decode_wgmma_d128_bf16"
    decision = decide(arguments)
    assert "mma" in decision.tier and decision.fallback is None
    assert re.search(f"refused: decode_wgmma: .*{cause}", str(decision))


@pytest.mark.parametrize(
    ("heads", "batch", "keys", "kernel"),
    [
        (16, 32, 160_000, "mla_mma_hopper_bf16"),
        (16, 33, 4096, "mla_mma_r16_n32_bf16"),
        (128, 1, 2048, "mla_mma_hopper_bf16"),
        (128, 1, 32768, "mla_wgmma_bf16"),
    ],
)
def test_mla_gets_it_for_few_rows_or_few_keys(heads, batch, keys, kernel):
    assert latent(heads=heads, batch=batch, keys=keys).kernel == kernel


def test_every_layout_is_one_wave(rng):
    taken = 0
    for _ in range(300):
        kv_heads = int(rng.choice([1, 2, 8, 32]))
        sizes = {
            "heads": int(rng.integers(1, 17)) * kv_heads,
            "kv_heads": kv_heads,
            "dim": 8 * int(rng.integers(1, 33)),
            "batch": int(2 ** rng.uniform(0, 5)),
            "queries": int(rng.integers(1, 33)),
            "keys": int(2 ** rng.uniform(0, 17)),
        }
        decision = decide(arguments_of(**sizes), tier="wgmma")
        if decision.kernel.startswith("decode_wgmma"):
            found = re.search(r"(\d+) blocks .*, (\d+) bytes", str(decision)).groups()
            blocks, shared_bytes = map(int, found)
            assert sizes["batch"] * kv_heads <= blocks <= MULTIPROCESSORS, sizes
            assert shared_bytes <= 227 * 1024, sizes
            taken += 1
    assert taken > 100
