"""What the Hopper decode kernel takes, and that its layouts fit Hopper. Needs no GPU."""

import re
from dataclasses import replace

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray
from fatattn._info import library_info
from fatattn.cli._shapes import workload_of
from harness import BF16

pytestmark = pytest.mark.skipif(
    not library_info()["groups"]["decode_mma_hopper"]["images"], reason="needs a build for sm_90"
)
MULTIPROCESSORS, SHARED_BYTES = 132, 228 * 1024


def shaped(*sizes, dtype=BF16):
    return DeviceArray.placeholder(sizes, dtype, device=-1)


def strided(array, axis, stride):
    return replace(array, strides=(*array.strides[:axis], stride, *array.strides[axis + 1 :]))


def decide(arguments, **options):
    options = fatattn.Options(**options)
    return fatattn.explain("attention", **arguments, arch=90, options=options)


def arguments_of(**sizes):
    workload = workload_of("llama3-8b", **sizes)
    return workload.arguments(lambda _, shape, dtype: shaped(*shape, dtype=dtype))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (arguments_of(page_size=8), "multiple of 16 tokens"),
        (arguments_of(format="fp8_e5m2"), "both in"),
        (arguments_of(format="q8_0", dim=96), "head size of 64, 128 or 256"),
        (arguments_of(format="q4_0", kv_heads=1, keys=99, page_size=0), "whole 16-byte chunks"),
        (arguments_of(format="fp8_e4m3", dim=72), "whole 16-byte chunks"),
        (arguments_of(dtype="fp16", format="fp16", batch=2, capacity=1 << 18), "summed in runs"),
        (arguments_of() | {"q": shaped(1, 1, 32, 128, dtype=np.float32)}, "q in bf16"),
        (arguments_of() | {"kv_lens": shaped(1, dtype=np.int64)}, "int32 lengths"),
        (arguments_of() | {"mask": shaped(32, 1, 4096, dtype=bool)}, "one mask for all heads"),
        (
            arguments_of() | {"out": strided(shaped(1, 1, 32, 128), 2, 264)},
            "aligned rows of q and out",
        ),
        (arguments_of() | {"q": strided(shaped(1, 1, 32, 128), 2, 2**32)}, "strides from 0 to"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_it_refuses_goes_to_the_general_kernel(arguments, cause):
    decision = decide(arguments)
    assert decision.kernel.startswith("decode_mma_d") and decision.fallback is None
    assert re.search(f"refused: decode_mma_hopper: .*{cause}", str(decision))


@pytest.mark.parametrize("options", [{"batch_invariant": True}, {"splits": 3}], ids=str)
def test_it_leaves_asked_for_splits_to_the_general_kernel(options):
    assert decide(arguments_of()).kernel == "decode_mma_hopper_d128_r8_bf16"
    assert decide(arguments_of(), **options).kernel.startswith("decode_mma_d128")


def test_a_stride_that_would_overflow_is_refused():
    k = replace(shaped(1, 0, 8, 128), strides=(2048, 2**35, 256, 2))  # it reaches nowhere
    text = str(decide({"q": shaped(1, 1, 32, 128), "k": k, "v": k}))
    assert re.search("refused: decode_mma_hopper: .*32", text)


@pytest.mark.parametrize("stride", [2**60, -(2**62)])
def test_a_wild_stride_of_an_empty_axis_counts_as_zero(stride):
    def decision(token_stride):
        k = replace(shaped(1, 0, 8, 128), strides=(2048, token_stride, 256, 2))
        return str(decide({"q": shaped(1, 1, 32, 128), "k": k, "v": k}))

    assert decision(stride) == decision(0) != decision(2**35)


@pytest.mark.parametrize(("batch", "keys"), [(1, 32768), (64, 32768), (256, 512), (300, 2000)])
def test_a_long_call_leaves_no_multiprocessor_room_for_more_than_its_share(batch, keys):
    text = str(decide(arguments_of(batch=batch, keys=keys)))
    blocks, shared_bytes = map(int, re.search(r"(\d+) blocks .*, (\d+) bytes", text).groups())
    assert SHARED_BYTES // (shared_bytes + 1024) == -(-blocks // MULTIPROCESSORS)


def test_every_layout_fits_the_card_and_the_workspace(rng):
    clusters = set()
    for _ in range(1000):
        group, kv_heads = int(rng.integers(1, 17)), int(rng.choice([4, 8, 32, 200]))
        format = str(rng.choice(["bf16", "fp16", "fp8_e4m3", "q8_0", "q4_0", "q5_1"]))
        sizes = {
            "heads": group * kv_heads,
            "kv_heads": kv_heads,
            "dim": int(rng.choice([64, 128, 256])),
            "batch": int(2 ** rng.uniform(0, 10)),
            "queries": int(rng.integers(1, 32 // group + 1)),
            "keys": int(2 ** rng.uniform(0, 17)),
            "page_size": int(rng.choice([0, 16, 256])),
        }
        decision = decide(arguments_of(format=format, **sizes), tier="mma")
        rows = int(re.fullmatch(r"decode_mma_hopper_d\d+_r(\d+)_\w+", decision.kernel)[1])
        launch = r"(\d+) blocks of (\d+) threads(?: in clusters of (\d+))?, (\d+) bytes"
        found = re.search(launch, str(decision)).groups(1)
        blocks, threads, cluster, shared_bytes = map(int, found)
        places = MULTIPROCESSORS * (SHARED_BYTES // (shared_bytes + 1024))
        assert 32 <= threads <= 512 and places > 0, sizes
        assert cluster == 1 or (cluster <= 16 and blocks % cluster == 0 and blocks < places), sizes
        # However the multiprocessors are grouped, all clusters run at once.
        for groups in [18] * 7 + [6], [18] * 4 + [15] * 4, [17] * 4 + [16] * 4:
            room = sum(size * (places // MULTIPROCESSORS) // cluster for size in groups)
            assert cluster == 1 or blocks // cluster <= room, sizes
        streams = kv_heads * -(-group * sizes["queries"] // rows)
        slot_bytes = sizes["queries"] * sizes["heads"] * (sizes["dim"] + 4) * 4
        if blocks > streams:
            assert 2 * (blocks // streams) * slot_bytes <= decision.workspace_bytes, sizes
        clusters.add(cluster)
    assert {1, 8} < clusters and max(clusters) > 8


@pytest.mark.parametrize(
    ("sizes", "kernel"),
    [
        ({"queries": 8, "keys": 600}, "decode_mma_hopper_d128_r8"),
        ({"queries": 8, "keys": 32768, "batch": 16}, "decode_mma_hopper_d128_r32"),
        ({"queries": 16, "keys": 600}, "decode_mma_hopper"),
        ({"queries": 16, "keys": 32768, "batch": 16}, "prefill_wgmma"),
    ],
    ids=str,
)
def test_a_small_call_of_several_tokens_is_spread_over_more_blocks(sizes, kernel):
    arguments = arguments_of(**sizes)
    assert decide(arguments).kernel.startswith(kernel)
    batch, queries, *row = arguments["q"].shape
    packed = {
        "q": shaped(batch * queries, *row),
        "cu_seqlens_q": shaped(batch + 1, dtype=np.int32),
        "max_seqlen_q": queries,
    }
    assert decide(arguments | packed).kernel.startswith(kernel)
