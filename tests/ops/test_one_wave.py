"""Hopper's kernels for small batches: each way that they cut a batch, and combine its parts."""

import itertools
from functools import partial

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream
from fatattn.reference._latent import _mla_as_attention
from harness import BF16, Backend, assert_matches, ints, offsets, paged, poison, randn, same_bits

pytestmark = pytest.mark.gpu

BATCHES = {
    "one part": [37],
    "a part for each multiprocessor": [17500],
    "just over 16 parts": [2200],
    "even": [700] * 6,
    "skewed": [20, 5000, 0, 333, 16],
    "the most requests": [130, 1, 260, 64] * 8,
}
TYPES = pytest.mark.parametrize("dtype", [BF16, np.float16], ids=["bf16", "fp16"])


class Wave(Backend):
    """Its methods take the arguments of `attention` or of `mla`."""

    @staticmethod
    def operation(arguments):
        return fatattn.mla if "cache" in arguments else fatattn.attention

    def placed(self, arguments):
        # Otherwise decode_mma_hopper would take such small calls.
        tier, group = (
            ("auto", "mla_mma_hopper") if "cache" in arguments else ("wgmma", "decode_wgmma")
        )
        placed = {name: self.place(value) for name, value in arguments.items()}
        placed["options"] = fatattn.Options(tier=tier)
        decision = fatattn.explain(self.operation(arguments), **placed)
        assert decision.kernel.startswith(group), str(decision)
        return placed | {"workspace": self.poisoned([decision.workspace_bytes], np.uint8)}

    def run(self, placed):
        results = self.operation(placed)(**placed, return_lse=True)
        self.check_guards()
        return [result.get() for result in results]

    def check(self, **arguments):
        out, lse = self.run(self.placed(arguments))
        assert_right(out, lse, arguments)
        return out


def assert_right(out, lse, arguments):
    assert_matches(
        out, lse, **_mla_as_attention(**arguments) if "cache" in arguments else arguments
    )


@pytest.fixture
def wave(info):
    if "decode_wgmma" not in info["devices"][0]["images"]:
        pytest.skip("this build has no one-wave kernels for this GPU")
    return Wave("auto")


def cache_of(rng, lengths, page_size, dtype, *rows):
    dense = [
        np.broadcast_to(x, (len(lengths), *x.shape))
        for x in (randn(rng, max(lengths), *row, dtype=dtype) for row in rows)
    ]
    table, *pools = paged(rng, lengths, page_size, *dense, spare_entry=-7)
    return {"page_table": table, "kv_lens": ints(lengths), "causal": True}, pools


def drafts(rng, lengths, dtype=BF16, tokens=5, group=7, dims=(128, 128), kv_heads=1, page_size=16):
    lists, (k, v) = cache_of(rng, lengths, page_size, dtype, *((kv_heads, dim) for dim in dims))
    q = randn(rng, len(lengths), tokens, kv_heads * group, dims[0], dtype=dtype)
    return lists | {"q": q, "k": k, "v": v}


def latent(rng, lengths, dtype=BF16, tokens=2, group=7, page_size=16):
    lists, (cache,) = cache_of(rng, lengths, page_size, dtype, (576,))
    q = randn(rng, len(lengths), tokens, group, 576, dtype=dtype)
    return lists | {"q": q, "cache": cache, "scale": 0.07}


BOTH = pytest.mark.parametrize("problem", [drafts, latent])


@BOTH
@TYPES
@pytest.mark.parametrize("name", BATCHES)
def test_every_kind_of_batch(wave, rng, problem, dtype, name):
    arguments = problem(rng, BATCHES[name], dtype)
    assert same_bits(wave.check(**arguments), wave.run(wave.placed(arguments))[0])


@TYPES
@pytest.mark.parametrize("dims", [(40, 24), (64, 64), (80, 80), (128, 40), (136, 136), (256, 256)])
def test_each_group_takes_its_turn(wave, rng, dtype, dims):
    """Enough keys and heads for blocks with all the rows that they can have."""
    for tokens, group in (3, 6), (5, 13), (11, 16):
        wave.check(**drafts(rng, [1100, 1050], dtype, tokens, group, dims, 16, page_size=48))


@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (1, 16), (3, 11), (1, 128), (2, 128)])
def test_latent_rows_beyond_a_block(wave, rng, tokens, heads):
    arguments = latent(rng, [900, 70], tokens=tokens, group=heads, page_size=64)
    out = wave.check(**arguments)
    for name, rope_name in ("q", "q_rope"), ("cache", "k_rope"):
        parts = np.split(arguments[name], [512], -1)
        arguments[name], arguments[rope_name] = (part.copy() for part in parts)
    assert same_bits(out, wave.check(**arguments))


@pytest.mark.parametrize("window", [(0, 0), (5, 0), (70, 2), (1001, None)], ids=str)
def test_sinks_and_poison_left_of_the_window(wave, rng, window):
    arguments = drafts(rng, [2000, 1203, 3], kv_heads=2) | {"causal": False, "window": window}
    for pages, length in zip(arguments["page_table"], arguments["kv_lens"], strict=True):
        for key, name in itertools.product(range(length - 5 - window[0]), "kv"):
            poison(arguments[name][pages[key // 16], key % 16])
    wave.check(**arguments, sinks=randn(rng, 14, dtype=np.float32))


@BOTH
@TYPES
def test_scores_that_keep_rising(wave, rng, problem, dtype):
    arguments = problem(rng, [3000], dtype)
    keys = arguments.get("k", arguments.get("cache"))
    arguments["q"][..., 0] = 8
    for index, page in enumerate(arguments["page_table"][0, :-1]):
        keys[page, ..., 0] = 3 * index - 400
    wave.check(**arguments)


@BOTH
def test_an_unpaged_cache_and_its_strides(wave, rng, problem):
    arguments = problem(rng, [500] * 3, page_size=512)
    pages = arguments.pop("page_table")[:, 0]
    names = {"k", "v", "cache"} & set(arguments)
    arguments |= {name: arguments[name][pages, :500] for name in names}
    wave.check(**arguments | {"kv_lens": ints([500, 499, 17])})
    shared = {name: np.broadcast_to(arguments[name][:1], arguments[name].shape) for name in names}
    wave.check(**arguments | shared | {"kv_lens": None})


@BOTH
@pytest.mark.parametrize("tokens", [[2, 2, 2, 2], [0, 8, 0, 0], [1, 5, 2, 0]], ids=str)
@pytest.mark.parametrize("more_rows", [0, 33])
def test_a_hint_that_may_be_low(wave, rng, problem, tokens, more_rows):
    """The planned rows fill part of a block, or several."""
    group = (3 if problem is latent else 9) + more_rows
    arguments = problem(rng, [600, 610, 620, 9], tokens=2, group=group)
    packed = {"q": arguments["q"].reshape(8, group, -1), "cu_seqlens_q": offsets(tokens)}
    wave.check(**arguments | packed, max_seqlen_q=2)


@BOTH
def test_a_graph_follows_the_lengths_in_one_workspace(wave, rng, problem):
    arguments, stream = problem(rng, [3000] * 4), Stream()
    placed = wave.placed(arguments)
    out = wave.poisoned(wave.run(placed)[0].shape, BF16)
    graph = Graph(stream, lambda: wave.operation(placed)(**placed, out=out, stream=stream))
    for lengths in [3000, 1, 70, 0], [33] * 4, [0] * 4, [5, 2999, 2999, 900], [3000] * 4:
        placed["kv_lens"].set(lengths)
        stream.laps([graph.replay] * 2)
        assert_right(out.get(), None, arguments | {"kv_lens": ints(lengths)})


@pytest.mark.parametrize(
    ("tokens", "group", "dim", "kv_heads", "lengths"),
    [(4, 5, 256, 4, [10335]), (3, 8, 256, 1, [31257] * 3), (10, 8, 80, 4, [6868] * 2)],
)
def test_kernels_take_turns_in_one_workspace(wave, rng, tokens, group, dim, kv_heads, lengths):
    """What one leaves there must not upset the next one's count of arrivals."""
    own = wave.placed(drafts(rng, lengths, BF16, tokens, group, (dim, dim), kv_heads))
    wide = {"kv_lens": wave.place(ints(lengths, np.int64))}
    calls = [own, own | wide, own, own | {"options": fatattn.Options(tier="mma")}]
    turns, stream = [(call, wave.run(call)[0]) for call in calls] * 20, Stream()
    outs = [DeviceArray.empty(alone.shape, BF16) for _, alone in turns]
    for (call, _), out in zip(turns, outs, strict=True):
        stream.milliseconds(partial(fatattn.attention, **call, out=out, stream=stream))
    assert all(
        same_bits(out.to_numpy(), alone) for (_, alone), out in zip(turns, outs, strict=True)
    )


@BOTH
def test_parts_that_cannot_all_run_at_once(wave, rng, problem):
    """Another stream holds some multiprocessors, so the first parts give up waiting."""
    arguments = problem(rng, BATCHES["a part for each multiprocessor"])
    placed, busy, stream = wave.placed(arguments), Stream(), Stream()
    alone = wave.run(placed)[0]
    q = DeviceArray.from_numpy(randn(rng, 1, 128, 40, 128))
    k = DeviceArray.from_numpy(randn(rng, 1, 100_000, 1, 128))
    whole = fatattn.Options(splits=1)
    size = fatattn.explain("attention", q, k, k, options=whole).workspace_bytes
    scratch = {
        "out": DeviceArray.empty(q.shape, BF16),
        "workspace": DeviceArray.empty([size], np.uint8),
    }
    for _ in range(3):
        out = wave.poisoned(alone.shape, BF16)
        for _ in range(4):
            fatattn.attention(q, k, k, **scratch, options=whole, stream=busy)
        stream.milliseconds(partial(wave.operation(placed), **placed, out=out, stream=stream))
        busy.laps([])
        assert same_bits(out.get(), alone)
