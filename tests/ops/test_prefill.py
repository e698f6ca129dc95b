"""Prompts on the tensor cores: what needs many tiles, many blocks or a stopwatch."""

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream
from harness import (
    BF16,
    NARROW_FORMATS,
    Backend,
    assert_blind,
    assert_matches,
    ints,
    offsets,
    paged,
    poison,
    randn,
    same_bits,
    stored_as,
)
from test_attention import problem
from test_formats import awkward_rows

pytestmark = pytest.mark.gpu

HEAD_SIZES = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)]


@pytest.fixture
def backend(tensor_backend):
    return tensor_backend


@pytest.mark.parametrize("as_arch", [None, "sm_86"])
@pytest.mark.parametrize(
    "dims",
    [
        *HEAD_SIZES,
        8,
        40,
        72,
        136,
        200,
        264,
        320,
        392,
        576,
        (576, 512),
        (64, 200),
        (64, 400),
        (400, 64),
    ],
    ids=str,
)
def test_every_multiple_of_eight(backend, rng, dims, as_arch):
    dim, value_dim = dims if isinstance(dims, tuple) else (dims, dims)
    if backend.tier == "wgmma" and (as_arch or dim > 512):
        with pytest.raises(fatattn.UnsupportedError, match=r"lacks its instructions|up to 512"):
            backend.attention(*problem(rng, 1, 1, dim=dim), options={"as_arch": as_arch})
        return
    for queries, keys, dtype in [(257, 257, BF16), (150, 1000, np.float16), (2, 1000, BF16)]:
        inputs = problem(rng, queries, keys, (2, 1), dim, 1, dtype, value_dim)
        backend.check(*inputs, causal=True, options={"as_arch": as_arch})


@pytest.mark.parametrize("k_format", NARROW_FORMATS)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_pair_of_formats(backend, rng, dim, k_format):
    keys, values = (awkward_rows(rng, 1, 1027, 1, dim) for _ in "kv")
    for index, v_format in enumerate(NARROW_FORMATS):
        q = randn(rng, 1, 512, 1, dim, dtype=(BF16, np.float16, np.float32)[(index + dim) % 3])
        k, v = stored_as(keys, k_format), stored_as(values, v_format)
        backend.check(q, k, v, causal=True, k_format=k_format, v_format=v_format)


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
@pytest.mark.parametrize(
    ("k_format", "v_format", "dim"),
    [
        ("fp8_e4m3", "fp8_e5m2", 72),
        ("fp8_e4m3", "fp8_e4m3", 264),
        ("bf16", "q8_0", 96),
        ("q5_1", "bf16", 160),
        ("q4_1", "fp16", 352),
        ("q8_0", "q5_0", 512),
    ],
)
def test_cells_that_are_converted_in_part(backend, rng, k_format, v_format, dim, dtype):
    k, v = (stored_as(awkward_rows(rng, 2, 333, 3, dim), name) for name in (k_format, v_format))
    formats = {"k_format": k_format, "v_format": v_format}
    backend.check(randn(rng, 2, 70, 6, dim, dtype=dtype), k, v, causal=True, **formats)


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("dim", [64, 96, 128, 256, 512])
def test_softcap_in_plain_tiles(backend, rng, dim, dtype):
    q, k, v = problem(rng, 140, 900, (2, 1), dim, 1)
    sizes = np.exp2(rng.integers(-3, 4, (1, 140, 2, 1)))
    for softcap in 3.0, 50.0:
        backend.check((q * sizes).astype(dtype), k, v, softcap=softcap, causal=True)
    k, v = (stored_as(x.astype(np.float32), "fp8_e4m3") for x in (k, v))
    backend.check((q * sizes).astype(dtype), k, v, softcap=30.0, k_scale=2.0)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("splits", [None, 1])
def test_a_needle_among_128k_keys_in_fp8(backend, rng, splits, dtype):
    """Each query gives about half of its weight to one key, and the rest to all the others."""
    keys, dim, queries = 1 << 17, 64, 40
    q = randn(rng, 1, queries, 2, dim, dtype=dtype)
    k, v = randn(rng, 2, 1, keys, 1, dim, dtype=np.float32)
    first = q[0, :, 0].astype(np.float32)
    needles = np.linspace(0, keys - queries, queries).astype(int)
    k[0, needles, 0] = first * (12 * dim**0.5 / (first**2).sum(-1, keepdims=True))
    k, v = stored_as(k, "fp8_e4m3"), stored_as(1 + v, "fp8_e4m3")
    backend.check(q, k, v, causal=True, options={"splits": splits})


@pytest.mark.parametrize("heads", [(12, 12), (14, 2), (16, 4)], ids=str)
@pytest.mark.parametrize(("dim", "value_dim"), [*HEAD_SIZES, (128, 72), (320, 320)])
def test_more_items_than_blocks(backend, rng, dim, value_dim, heads):
    counts, lengths = [300, 1, 0, 513, 40, 129, 7, 400], [300, 700, 9, 513, 0, 600, 7, 130]
    q = randn(rng, sum(counts), heads[0], dim)
    k, v = (randn(rng, sum(lengths), heads[1], size) for size in (dim, value_dim))
    bounds = {"cu_seqlens_q": offsets(counts), "cu_seqlens_k": offsets(lengths)}
    backend.check(q, k, v, **bounds, causal=True, sinks=randn(rng, heads[0]))


@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize(("dim", "value_dim"), [*HEAD_SIZES, (128, 72), (320, 320), (64, 400)])
def test_blocks_with_nothing_to_attend_to(backend, rng, dim, value_dim, dtype):
    """Their zeros are written by other code than results are."""
    q, k, v = problem(rng, 150, 400, (2, 1), dim, 3, value_dim=value_dim)
    q, lengths = q.astype(dtype), ints([0, 400, 5])
    for step, splits in (1, None), (2, None), (1, 3):
        buffer = np.full((*q.shape[:-1], step * value_dim + 8), np.nan, dtype)
        out = buffer[..., : step * value_dim : step]
        _, lse = backend.attention(q, k, v, kv_lens=lengths, out=out, options={"splits": splits})
        assert_matches(out, lse, q, k, v, kv_lens=lengths)
        assert_blind(out[0], lse[0])
        assert np.isnan(buffer).sum() == buffer.size - out.size


@pytest.mark.parametrize("page_size", [1, 8, 16, 48, 256])
@pytest.mark.parametrize(("dim", "value_dim"), HEAD_SIZES)
def test_pages_with_nan_on_both_sides_give_the_dense_bits(backend, rng, dim, value_dim, page_size):
    lengths = [1000, 333]
    q, k, v = problem(rng, 200, 1000, (4, 2), dim, value_dim=value_dim)
    arguments = {"kv_lens": ints(lengths), "window": (390, 0), "options": {"splits": 2}}
    dense, _ = backend.check(q, k, v, **arguments)
    poison(k[0, :410])
    poison(v[0, :410])
    table, k, v = paged(rng, lengths, page_size, k, v, spare_entry=-1)
    table[0, : 410 // page_size] = 2147480000
    assert same_bits(backend.attention(q, k, v, page_table=table, **arguments)[0], dense)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("jump", [4, 9, 14, 200, 1e4])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_a_late_maximum_in_a_plain_tile(backend, rng, dim, value_dim, jump, dtype):
    """Keys are walked from the last, and most tiles are first tried against the old maximum."""
    q, k, v = problem(rng, 130, 900, (2, 1), dim, 1, dtype, value_dim=value_dim)
    q[..., 0], q[:, 70:90, :, 0], k[..., 0] = dim**0.5, 0, 0
    k[0, [600, 430, 300, 5], 0, 0] = jump * np.array([1, 2, 2, 3])
    backend.check(q, k, v, options={"splits": 1})


@pytest.mark.parametrize("dim", [72, 400])
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_fp32_queries_keep_their_range(backend, rng, size, dim):
    q, k, v = problem(rng, 150, 300, dim=dim, dtype=np.float16)
    q[:, ::2, :, : dim // 3 * 2] /= 8  # so that a row's largest lies in either half
    out, _ = backend.attention(q.astype(np.float32) * size, k, v, scale=0.1 / size)
    assert_matches(out.astype(np.float16), None, q, k, v, scale=0.1)


@pytest.mark.parametrize("axes", ["qk", "bhqk", "b11k"])
@pytest.mark.parametrize("dim", [64, 256])
def test_masks_of_whole_blocks(backend, rng, dim, axes):
    sizes = [{"b": 2, "h": 4, "q": 400, "k": 1500, "1": 1}[axis] for axis in axes]
    keeps = rng.random([*sizes[:-2], 2, 5]) < 0.5
    keeps = keeps.repeat(200, -2).repeat(300, -1)[..., : sizes[-2], :]
    backend.check(*problem(rng, 400, 1500, (4, 2), dim), mask=keeps, kv_lens=ints([1500, 1100]))


@pytest.mark.parametrize("dtype", [bool, np.float16, BF16, np.float32])
@pytest.mark.parametrize("dim", [128, 256])
def test_masks_of_whole_chunks(backend, rng, dim, dtype):
    shape = 2, 1, 150, 1024
    shares = rng.choice([0, 0.5, 1], 4).repeat(256)
    is_shown = rng.random(shape) < shares
    is_shown[:, :, 77, [0, 255, 256, 639, 640, 1023]] ^= True
    biases = np.where(is_shown, rng.standard_normal(shape) * (shares < 1), -np.inf)
    mask = is_shown if dtype is bool else biases.astype(dtype)
    backend.check(*problem(rng, 150, 1024, (4, 2), dim), mask=mask, kv_lens=ints([1024, 643]))


def test_a_mask_too_large_for_a_cell_per_tile(backend, rng):
    batch, keys = 1100, 1 << 17
    q, k, v = problem(rng, 40, keys, (1, 1), 8, batch=1)
    keeps = np.zeros(keys + batch, bool)
    keeps[70000:70300] = keeps[-1500:] = True
    mask = np.lib.stride_tricks.sliding_window_view(keeps, keys)[:batch, None, None]
    out, _ = backend.attention(
        *(np.broadcast_to(x, (batch, *x.shape[1:])) for x in (q, k, v)), mask=mask
    )
    for request in (0, 777, batch - 1):
        assert_matches(out[request, None], None, q, k, v, mask=mask[request])


def test_a_prompt_does_not_depend_on_its_batch_mates(backend, rng):
    q, k, v = problem(rng, 300, 2000, dim=64, batch=1)
    common = {"causal": True, "options": {"batch_invariant": True}}
    alone, _ = backend.check(q, k, v, **common)
    counts = [1, 2000, 300, 5]
    packed = randn(rng, sum(counts), 8, 64)
    packed[2001:2301] = q[0]
    caches = (np.broadcast_to(x, (4, *x.shape[1:])) for x in (k, v))
    out, _ = backend.attention(packed, *caches, cu_seqlens_q=offsets(counts), **common)
    assert same_bits(out[2001:2301], alone[0])


class Captured:
    """A call whose arrays live on the GPU, in a graph."""

    def __init__(self, backend, q, k, v, repeats=1, **arguments):
        self.placed = {
            name: backend.place(x)
            for name, x in (arguments | {"q": q, "k": k, "v": v, "out": np.empty_like(q)}).items()
        }
        self.placed["options"] = backend.options(strict=True)
        self.decision, self.stream = fatattn.explain("attention", **self.placed), Stream()
        self.workspace = DeviceArray.empty([self.decision.workspace_bytes], np.uint8)
        common = {"workspace": self.workspace, "stream": self.stream}
        self.graph = Graph(
            self.stream,
            lambda: [fatattn.attention(**self.placed, **common) for _ in range(repeats)],
        )

    def milliseconds(self):
        return min(self.stream.milliseconds(self.graph.replay) for _ in range(30))


@pytest.mark.parametrize("tokens", [60, 1500])
def test_a_graph_replays_with_other_mixes_of_prompts_and_steps(backend, rng, tokens):
    q, k, v = randn(rng, tokens, 16, 64), *randn(rng, 2, 64, 16, 2, 64)
    arguments = {"page_table": rng.integers(0, 64, (4, 300)).astype(np.int32), "causal": True}
    arguments |= {"cu_seqlens_q": offsets([1] * 4), "kv_lens": ints([1] * 4)}
    call = Captured(backend, q, k, v, repeats=2, **arguments)
    assert "by gangs" in str(call.decision).split("kernel:")[-1]
    for counts, lengths in [
        ([1, tokens - 3, 1, 1], [4800, 1600, 0, 77]),
        ([20, 0, 30, tokens - 50], [4800, 5, 30, 100]),
    ]:
        call.placed["cu_seqlens_q"].set(offsets(counts))
        call.placed["kv_lens"].set(lengths)
        call.placed["out"].set(np.nan)
        call.workspace.write(rng.integers(0, 256, 4099, np.uint8))
        call.graph.replay()
        assert_matches(call.placed["out"].get(), None, q, k, v, **arguments)


@pytest.mark.timing
def test_hidden_tiles_cost_nothing(backend, rng):
    q, k = np.tile(randn(rng, 1, 1024, 8, 128), (1, 32, 1, 1)), randn(rng, 1, 32768, 1, 128)
    causal, window, masked = (
        Captured(backend, q, k, k, causal=True, **hiding).milliseconds()
        for hiding in ({}, {"window": (1023, 0)}, {"mask": np.arange(32768) < 1024})
    )
    assert max(window, masked) <= causal / 8


@pytest.mark.timing
def test_a_mixed_batch_costs_what_its_parts_do(backend, rng):
    backend = Backend("auto") if backend.tier == "wgmma" else backend
    q, pool = randn(rng, 63 + 2048, 32, 128), np.tile(randn(rng, 64, 16, 8, 128), (256, 1, 1, 1))
    table, lengths = rng.permutation(64 * 256).astype(np.int32).reshape(64, 256), ints([4096] * 64)
    pool = backend.place(pool)

    def milliseconds(q, requests, **arguments):
        arguments |= {"page_table": table[requests], "kv_lens": lengths[requests], "causal": True}
        return Captured(backend, q, pool, pool, repeats=4, **arguments).milliseconds()

    apart = milliseconds(q[:63, None], slice(63)) + milliseconds(q[None, 63:], slice(63, 64))
    assert milliseconds(q, slice(64), cu_seqlens_q=offsets([1] * 63 + [2048])) <= 1.25 * apart
