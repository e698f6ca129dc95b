"""Hopper's decode kernel: each way that it shares out a batch, under each rule that it knows."""

import itertools

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream
from harness import (
    BF16,
    BLOCK_FORMATS,
    Backend,
    assert_matches,
    ints,
    offsets,
    paged,
    randn,
    same_bits,
    stored_as,
)

pytestmark = pytest.mark.gpu

# The lengths of each batch.
BATCHES = {
    "one short": [37],
    "one long": [9000],
    "even": [700] * 6,
    "nearly even": [690, 705, 720, 0, 701],
    "skewed": [20, 7000, 0, 333, 16],
    "more requests than places": [17, 48, 1] * 50 + [2000],
    "a small block each": [90, 100, 77, 0] * 25,
    "a warp or two each": [70, 50, 64] * 85,
    "small blocks, but skewed": [40] * 200 + [3000, 0, 900],
}
CACHES = [("bf16", "bf16"), ("fp16", "fp16"), ("fp8_e4m3", "fp8_e4m3"), ("q8_0", "q4_0")]
CACHES += [("q8_0", "q8_0"), ("q4_0", "q4_0")]


class Hopper(Backend):
    def check(self, q, k, v, **arguments):
        assert "decode_mma_hopper" in self.kernel(q, k, v, **arguments)
        return super().check(q, k, v, **arguments)


@pytest.fixture
def hopper(info):
    if "decode_mma_hopper" not in info["devices"][0]["images"]:
        pytest.skip("this build has no Hopper decode kernel for this GPU")
    return Hopper("mma")


def problem(rng, lengths, tokens=1, group=4, dim=128, formats=CACHES[0], kv_heads=4, page_size=16):
    dense = [
        np.broadcast_to(rows, (len(lengths), *rows.shape))
        for rows in (
            stored_as(randn(rng, max(lengths), kv_heads, dim, dtype=np.float32), format)
            for format in formats
        )
    ]
    table, k, v = paged(rng, lengths, page_size, *dense, spare_entry=-7)
    dtype = {"bf16": BF16, "fp16": np.float16}.get(formats[0], np.float32)
    return {
        "q": randn(rng, len(lengths), tokens, kv_heads * group, dim, dtype=dtype),
        "k": k,
        "v": v,
        "k_format": formats[0],
        "v_format": formats[1],
        "page_table": table,
        "kv_lens": ints(lengths),
        "causal": True,
    }


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("formats", CACHES, ids=lambda formats: formats[0])
def test_every_kind_of_batch(hopper, rng, name, formats):
    arguments = problem(rng, BATCHES[name], tokens=2, group=3, formats=formats)
    assert same_bits(hopper.check(**arguments)[0], hopper.attention(**arguments)[0])


@pytest.mark.parametrize("formats", CACHES, ids=lambda formats: formats[0])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_count_of_rows(hopper, rng, formats, dim):
    for (tokens, group), lengths in zip(
        [(1, 1), (1, 7), (3, 5), (2, 16), (1, 40)], itertools.cycle([[500], [40, 1500]])
    ):
        hopper.check(**problem(rng, lengths, tokens, group, dim, formats, page_size=48))


@pytest.mark.parametrize("dim", [8, 80, 96, 136])
def test_padded_head_sizes(hopper, rng, dim):
    hopper.check(**problem(rng, BATCHES["more requests than places"], dim=dim))


@pytest.mark.parametrize("k_format", BLOCK_FORMATS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_blocks_whose_keys_and_values_share_a_row(hopper, rng, k_format, dim):
    for v_format in k_format, BLOCK_FORMATS[BLOCK_FORMATS.index(k_format) - 1]:
        arguments = problem(rng, [300, 290], dim=dim, formats=(k_format, v_format))
        k, v = hopper.place_split(
            np.concatenate([arguments["k"], arguments["v"]], -1), arguments["k"].shape[-1]
        )
        assert "decode_mma_hopper" in hopper.kernel(**arguments | {"k": k, "v": v})
        assert same_bits(
            hopper.check(**arguments)[0], hopper.attention(**arguments | {"k": k, "v": v})[0]
        )


@pytest.mark.parametrize("format", BLOCK_FORMATS)
@pytest.mark.parametrize("dim", [64, 128])
def test_blocks_whose_rows_start_anywhere_in_a_chunk(hopper, rng, format, dim):
    hopper.check(**problem(rng, [300, 45], dim=dim, formats=(format, format), kv_heads=3))


@pytest.mark.parametrize("name", ["one long", "nearly even", "skewed"])
def test_rules(hopper, rng, name):
    arguments = problem(rng, BATCHES[name], tokens=3, group=2, dim=64, formats=CACHES[2])
    heads, kv_heads = (randn(rng, count, dtype=np.float32) for count in (8, 4))
    for rules in [
        {"window": (5, 0)},
        {"window": (3001, 1), "causal": False},
        {"softcap": 2.0, "sinks": heads},
        {"alibi_slopes": np.abs(heads) / 50},
        {"k_scale": np.exp(kv_heads), "v_scale": np.exp(-kv_heads)},
    ]:
        hopper.check(**arguments | rules)


@pytest.mark.parametrize("dtype", [bool, np.float16, BF16, np.float32])
@pytest.mark.parametrize("lengths", [[9000], [1030, 1000], [40000, 90]], ids=str)
def test_masks(hopper, rng, dtype, lengths):
    arguments = problem(rng, lengths, 3, 1, 64, CACHES[1], kv_heads=32 if lengths[0] < 2000 else 2)
    shape = len(lengths), 1, 3, arguments["page_table"].shape[1] * 16
    # Long runs that are hidden, shown or mixed.
    shares = rng.choice([0, 0.5, 1], shape[3] // 100 + 1).repeat(100)[: shape[3]]
    is_shown = rng.random(shape) < shares
    biases = np.where(is_shown, rng.standard_normal(shape) * (shares < 1), -np.inf)
    mask = is_shown if dtype is bool else biases.astype(dtype)
    hopper.check(**arguments | {"mask": mask, "causal": False})


@pytest.mark.parametrize(
    "shown", [slice(0, 0), slice(0, 5), slice(-40, None), slice(None)], ids=str
)
def test_a_warp_goes_through_many_batches_of_tiles(hopper, rng, shown):
    q = randn(rng, 1, 1, 132, 64)
    k = np.broadcast_to(randn(rng, 1, 20008, 1, 64), (1, 20008, 132, 64))
    mask = np.zeros(20008, bool)
    mask[shown] = True
    assert "decode_mma_hopper" in hopper.kernel(q, k, k, mask=mask)
    assert_matches(*hopper.attention(q, k, k, mask=mask), q, k[:, :, :1], k[:, :, :1], mask=mask)


@pytest.mark.parametrize("tokens", [[1, 1, 1], [2, 1, 2], [0, 2, 1], [1, 7, 2]], ids=str)
def test_packed_queries_under_a_hint_that_may_be_low(hopper, rng, tokens):
    arguments = problem(rng, [600, 610, 620], group=8)
    packed = {"q": randn(rng, sum(tokens), 32, 128), "cu_seqlens_q": offsets(tokens)}
    hopper.check(**arguments | packed, max_seqlen_q=2)


@pytest.mark.parametrize(("tokens", "group"), [(1, 1), (1, 3), (2, 3)])
def test_mail_leaves_nothing_behind_in_the_workspace(hopper, rng, tokens, group):
    arguments = problem(rng, [9000], tokens, group, 64, ("q5_0", "q8_0"), kv_heads=8)
    placed = {name: hopper.place(value) for name, value in arguments.items()}
    decision = fatattn.explain("attention", **placed, options=hopper.options())
    if "send their results to the last few" not in str(decision):
        pytest.skip("on this card its parts meet in another way")
    workspace = hopper.poisoned([decision.workspace_bytes], np.uint8)
    # With 20 keys, most parts have none.
    for length in 9000, 20, 0, 5000:
        arguments |= {"q": rng.permuted(arguments["q"], axis=-1), "kv_lens": ints([length])}
        for name in "q", "kv_lens":
            placed[name].set(arguments[name])
        assert_matches(*hopper.attention(**placed, workspace=workspace), **arguments)


def test_a_graph_turns_between_dealing_and_stream_k(hopper, rng):
    arguments = problem(rng, [3000] * 4)
    placed = {name: hopper.place(value) for name, value in arguments.items()}
    size = fatattn.explain("attention", **placed, options=hopper.options()).workspace_bytes
    out, stream = hopper.poisoned(arguments["q"].shape, BF16), Stream()
    scratch = {"out": out, "workspace": DeviceArray.empty([size], np.uint8), "stream": stream}
    graph = Graph(stream, lambda: fatattn.attention(**placed, **scratch, options=hopper.options()))
    for lengths in [3000] * 4, [3000, 1, 70, 0], [33] * 4, [5, 2999, 2999, 900], [3000] * 4:
        placed["kv_lens"].set(lengths)
        stream.laps([graph.replay] * 2)
        assert_matches(out.get(), None, **arguments | {"kv_lens": ints(lengths)})
