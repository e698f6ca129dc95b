"""mla with lists of keys, sinks and fp8 caches, on every tier."""

from functools import partial

import numpy as np
import pytest

import fatattn
import harness
from fatattn._cuda import Graph, Stream
from fatattn.reference._latent import _mla_as_attention, _packed
from harness import BF16, assert_blind, assert_matches, ints, offsets, poison, same_bits
from latent_problems import (
    CACHES,
    E4M3,
    SCALE,
    cache_of,
    check_mla,
    random_cache,
    random_lists,
    random_values,
    run_mla,
    with_page_stride,
)
from test_large import sparse_array

randn = partial(harness.randn, dtype=BF16)  # like the caches, on Turing too
every_cache = pytest.mark.parametrize(("format", "dim"), CACHES)
some_caches = pytest.mark.parametrize(("format", "dim"), [CACHES[0], *CACHES[-2:]])


def types_of(backend):
    return [BF16] if backend.tier == "wgmma" else [BF16, np.float16]


def test_the_reference_on_a_case_worked_by_hand():
    cache = np.zeros((1, 2, 656), np.uint8)
    cache[0, 1, 0], cache[0, 1, 128] = 0x3C, 0xC0  # 1.5 and -2
    cache[0, 1, 512:528] = np.array([3, 0.25, 1, 1], "<f4").view(np.uint8)
    cache[0, 1, 528:530] = np.array([1], BF16).view(np.uint8)
    q = np.zeros((1, 1, 576))
    q[..., 512] = np.log(3)
    out, lse = fatattn.reference.mla(
        q, cache, scale=1, cache_format="fp8_ds_mla", indices=ints([[1, -1, 0, 1, 2]]),
        sinks=np.zeros(1), return_lse=True,
    )  # fmt: skip
    np.testing.assert_allclose(out[0, 0, [0, 1, 128]], [4.5 * 6 / 8, 0, -0.5 * 6 / 8])
    np.testing.assert_allclose(lse, [[np.log(8)]])


@every_cache
@pytest.mark.parametrize("heads", [1, 16, 20, 64, 128])
def test_lists_at_any_head_count(backend, rng, heads, format, dim):
    for dtype in types_of(backend):
        cache = random_cache(rng, format, dim, dtype=dtype)
        q, indices = randn(rng, 2, 2, heads, dim, dtype=dtype), random_lists(rng, 768, 2, 2, 333)
        check_mla(backend, q, **cache, indices=indices)


@every_cache
@pytest.mark.parametrize(("heads", "queries", "page_size"), [(16, 1, 64), (5, 7, 1), (128, 2, 16)])
def test_whole_requests(backend, rng, heads, queries, page_size, format, dim):
    width = -(-700 // page_size)
    for dtype in types_of(backend):
        cache = random_cache(rng, format, dim, 2 * width, page_size, dtype)
        check_mla(
            backend, randn(rng, 4, queries, heads, dim, dtype=dtype), **cache,
            page_table=random_lists(rng, 2 * width, 4, width), kv_lens=ints([700, 65, 0, 3]),
            sinks=randn(rng, heads, dtype=np.float32),
        )  # fmt: skip


@pytest.mark.parametrize(
    "arguments", [{}, {"causal": False}, {"scale": -0.1}, {"scale": 0.0}], ids=str
)
def test_an_unpaged_prompt(backend, rng, arguments):
    cache = random_cache(rng, "fp8_e4m3", 576, 2, 150)
    check_mla(backend, randn(rng, 2, 90, 6, 576), **cache, **arguments)


@some_caches
@pytest.mark.parametrize("splits", [None, 1, 5])
def test_two_lists_with_lengths_and_sinks(backend, rng, splits, format, dim):
    cache, extra = random_cache(rng, format, dim), random_cache(rng, format, dim, 200, 2)
    q, sinks = randn(rng, 3, 2, 24, dim), randn(rng, 24, dtype=np.float32) + 4
    check_mla(
        backend, q, **cache, sinks=sinks, options={"splits": splits},
        indices=random_lists(rng, 768, 3, 2, 128), index_lens=ints([128, 17, 0]),
        extra_cache=extra["cache"], extra_indices=random_lists(rng, 400, 3, 2, 512),
        extra_index_lens=ints([[512, 999], [-4, 301], [0, 1]], np.int64),
    )  # fmt: skip


@some_caches
@pytest.mark.parametrize("splits", [None, 1])
def test_skipped_entries_and_repeats(backend, rng, splits, format, dim):
    cache, indices = random_cache(rng, format, dim), random_lists(rng, 768, 5, 400)
    indices[0] = -1
    indices[1, :399] = -1
    indices[2, rng.random(400) < 0.5] = 768
    indices[3, 100:300] = [-(2**31), 2**31 - 1] * 100
    indices[4] = [5, 5, 5, 700] * 100
    out, lse = check_mla(
        backend, randn(rng, 5, 16, dim), **cache, indices=indices, options={"splits": splits}
    )
    assert_blind(out[0], lse[0])


@every_cache
def test_unlisted_slots_and_entries_past_a_length_may_hold_anything(backend, rng, format, dim):
    values = random_values(rng, 8, 16, dim)
    q, lengths = randn(rng, 3, 16, dim), ints([70, 1, 49])
    indices = 16 + random_lists(rng, 64, 3, 100)
    indices[:, ::7] = -1
    clean, _ = check_mla(
        backend, q, **cache_of(values, format), indices=indices, index_lens=lengths
    )
    dirty = cache_of(values, format)
    poison(dirty["cache"][:1]), poison(dirty["cache"][5:])
    indices[np.arange(100) >= lengths[:, None]] = 3
    assert same_bits(run_mla(backend, q, **dirty, indices=indices, index_lens=lengths)[0], clean)


def test_unused_pages_may_hold_nan(backend, rng):
    cache, q = random_cache(rng, "fp8_e4m3", 576, 9, 16), randn(rng, 2, 2, 16, 576)
    pages = {
        "page_table": ints([[1, -1, 2**30, 0, 0], [4, 3, 5, 2, -1]]),
        "kv_lens": ints([13, 50]),
    }
    clean, _ = check_mla(backend, q, **cache, **pages)
    for unused in cache["cache"][0], cache["cache"][1, 13:], cache["cache"][2, 2:]:
        poison(unused)
    assert same_bits(run_mla(backend, q, **cache, **pages)[0], clean)


@pytest.mark.parametrize("size", [1, 1e-6, 1e5])
def test_any_scale_is_read_whole(backend, rng, size):
    cache = random_cache(rng, "fp8_ds_mla", 576)
    scales = cache["cache"][..., 512:528].view("<f4")
    scales *= size * rng.uniform(-2, 2, scales.shape)
    scales[0, :5] = 0
    q = randn(rng, 2, 32, 576)
    q[..., :512] /= size
    check_mla(backend, q, **cache, indices=random_lists(rng, 768, 2, 300))


@pytest.mark.parametrize(("format", "dim"), CACHES[-2:])
def test_a_huge_key_that_gets_no_weight(backend, rng, format, dim):
    values, q = random_values(rng, 2, 64, dim), np.abs(randn(rng, 1, 16, dim))
    values[0, 3, :448] = -1e20
    check_mla(backend, q, **cache_of(values, format), indices=ints([np.arange(128)]))


@some_caches
@pytest.mark.parametrize("jump", [9, 200])
def test_a_late_maximum(backend, rng, jump, format, dim):
    values, q = random_values(rng, 15, 64, dim), randn(rng, 1, 40, dim)
    q[..., -1], q[:, 10:20, -1], values[..., -1] = 1 / SCALE, 0, 0
    values.reshape(-1, dim)[[100, 430, 600, 959], -1] = jump * np.array([1, 2, 2, 3])
    check_mla(
        backend,
        q,
        **cache_of(values, format),
        indices=ints([np.arange(960)]),
        options={"splits": 1},
    )


def test_an_infinite_sink_gives_zeros(backend, rng):
    sinks = np.array([np.inf, -np.inf, 0], np.float32)
    arguments = random_cache(rng, "fp8_ds_v4", 512) | {"indices": random_lists(rng, 768, 2, 200)}
    q = randn(rng, 2, 3, 512)
    out, _ = run_mla(backend, q, **arguments, sinks=sinks)
    assert not out[:, 0].astype(float).any()
    assert same_bits(out[:, 1], check_mla(backend, q, **arguments)[0][:, 1])


@pytest.mark.parametrize(
    "lengths", [[50, 7, 3, 0], [[n] for n in range(0, 60, 5)], list(range(12))], ids=str
)
def test_packed_queries_with_lists(backend, rng, lengths):
    arguments = random_cache(rng, "fp8_ds_mla", 576) | {
        "indices": random_lists(rng, 768, 12, 200),
        "index_lens": ints(lengths),
        "cu_seqlens_q": offsets([1, 6, 0, 2]) + 1,
        "sinks": randn(rng, 12),
    }
    q = randn(rng, 12, 12, 576)
    out, lse = check_mla(backend, q, **arguments)
    assert_blind(out[[0, 10, 11]], lse[[0, 10, 11]])
    buffer = np.full((12, 12, 1024), 7, BF16)
    run_mla(backend, q, **arguments, out=buffer[..., 1::2])
    assert same_bits(buffer[1:10, :, 1::2], out[1:10])
    assert (buffer[..., ::2] == 7).all() and (buffer[[0, 10, 11]] == 7).all()


@pytest.mark.parametrize("heads", [16, 72])
def test_a_mixed_batch_of_whole_requests(backend, rng, heads):
    counts = [1, 40, 0, 2, *[1] * 70]
    lengths = ints([900, 300, 9, 0, *rng.integers(1, 200, 70)])
    check_mla(
        backend, randn(rng, sum(counts) + 2, heads, 576), **random_cache(rng, "fp8_e4m3", 576),
        cu_seqlens_q=offsets(counts), kv_lens=lengths, page_table=random_lists(rng, 12, 74, 15),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("queries", "heads", "top"), [(100, 16, 700), (150, 64, 600), (1300, 3, 50), (4000, 1, 9)]
)
@pytest.mark.parametrize("format", ["16-bit", "fp8_ds_mla"])
def test_more_queries_than_blocks(gpu_backend, rng, format, queries, heads, top):
    lists = {
        "indices": random_lists(rng, 768, queries, top),
        "index_lens": rng.integers(0, 2 * top, queries),
    }
    check_mla(
        gpu_backend, randn(rng, queries, heads, 576), **random_cache(rng, format, 576), **lists
    )


def test_more_requests_than_blocks(gpu_backend, rng):
    check_mla(
        gpu_backend, randn(rng, 1500, 1, 2, 576), **random_cache(rng, "fp8_e4m3", 576),
        page_table=random_lists(rng, 12, 1500, 2), kv_lens=rng.integers(0, 70, 1500),
    )  # fmt: skip


@pytest.mark.parametrize("format", ["16-bit", "fp8_e4m3", "fp8_ds_mla"])
def test_rope_channels_apart(backend, rng, format):
    cache, q = random_cache(rng, format, 576), randn(rng, 2, 1, 20, 576)
    indices = random_lists(rng, 768, 2, 1, 100)
    joined, _ = check_mla(backend, q, **cache, indices=indices)
    if format != "fp8_ds_mla":
        cache |= {
            "cache": cache["cache"][..., :512].copy(),
            "k_rope": cache["cache"][..., 512:].copy(),
        }
    out, _ = check_mla(
        backend, q[..., :512].copy(), q_rope=q[..., 512:].copy(), **cache, indices=indices
    )
    assert same_bits(out, joined)


@pytest.mark.parametrize(("dim", "v_dim"), [(576, 576), (13, 7), (96, 64)])
@pytest.mark.parametrize(
    "dtypes", [(np.float32, np.float32), (BF16, np.float16), (np.float16, E4M3)], ids=str
)
def test_other_sizes_and_types(general_backend, rng, dim, v_dim, dtypes):
    q, cache = (
        randn(rng, 2, 3, 9, dim, dtype=dtypes[0]),
        randn(rng, 5, 30, 2 * dim, dtype=dtypes[1]),
    )
    indices = random_lists(rng, 150, 2, 3, 400)[..., ::2]
    check_mla(general_backend, q, cache=cache[..., ::2], v_dim=v_dim, indices=indices)


def test_a_scale_on_the_device_and_e4m3_as_bytes(backend, rng):
    cache, q = random_cache(rng, "fp8_e4m3", 576, 2, 100), randn(rng, 2, 1, 8, 576)
    expected, _ = check_mla(backend, q, **cache)
    out, _ = run_mla(
        backend, q, cache=cache["cache"].view(np.uint8), cache_format="fp8_e4m3",
        cache_scale=np.array([0.03], np.float32),
    )  # fmt: skip
    assert same_bits(out, expected)


def test_nothing_to_attend_to(backend, rng):
    cache, q = random_cache(rng, "fp8_ds_mla", 576), randn(rng, 2, 4, 576)
    indices = random_lists(rng, 768, 2, 9)
    assert run_mla(backend, q[:0], **cache, indices=indices[:0])[0].shape == (0, 4, 512)
    for changes in {"indices": indices[:, :0]}, {"indices": indices, "cache": cache["cache"][:0]}:
        assert not run_mla(backend, q, **cache | changes)[0].astype(float).any()
    assert (
        not run_mla(backend, q, **cache, cu_seqlens_q=ints([0]), indices=indices)[0]
        .astype(float)
        .any()
    )


@pytest.mark.parametrize("format", ["fp8_ds_mla", "fp8_ds_v4"])
def test_a_pool_past_4_gib(backend, rng, format):
    dim = 576 if format == "fp8_ds_mla" else 512
    values, pages = random_values(rng, 2, 64, dim), 120_000
    data = _packed(values, format)
    pool = sparse_array(backend, (pages, *data.shape[1:]), {(pages - 2) * data[0].nbytes: data * 0})
    first, formats = 64 * (pages - 2), {"cache_format": format}
    fatattn.append_latent(
        *backend.place([values.reshape(128, dim), pool, first + np.arange(128)]), **formats
    )
    q, indices = randn(rng, 2, 16, dim), random_lists(rng, 128, 2, 90)
    expected, _ = check_mla(backend, q, cache=data, **formats, indices=indices)
    assert same_bits(
        run_mla(backend, q, cache=pool, **formats, indices=indices + first)[0], expected
    )


def test_long_sums_lose_nothing(tensor_backend, rng):
    dtype, repeats = types_of(tensor_backend)[-1], 20_000
    cache, q = (
        cache_of(1 + random_values(rng, 1, 48, 576) / 10, "fp8_ds_mla"),
        randn(rng, 1, 9, 576, dtype=dtype),
    )
    once = ints([np.arange(48)])
    out, _ = run_mla(
        tensor_backend, q, **cache, indices=np.tile(once, repeats), options={"splits": 1}
    )
    assert_matches(out, None, **_mla_as_attention(q, **cache, indices=once, scale=SCALE))


@pytest.mark.parametrize("has_lists", [True, False])
def test_batch_invariant(backend, rng, has_lists):
    cache, q = random_cache(rng, "fp8_ds_mla", 576), randn(rng, 40, 1, 16, 576)
    keys = {"indices": random_lists(rng, 768, 40, 1, 500)}
    if not has_lists:
        keys = {"page_table": random_lists(rng, 12, 40, 9), "kv_lens": rng.integers(300, 576, 40)}
    options = {"batch_invariant": True}
    whole, _ = run_mla(backend, q, **cache, **keys, options=options)
    alone, _ = check_mla(
        backend, q[7:8], **cache, **{name: x[7:8] for name, x in keys.items()}, options=options
    )
    assert same_bits(whole[7:8], alone)


@pytest.mark.parametrize("has_lists", [True, False])
def test_a_graph_is_replayed_with_other_lengths(gpu_backend, rng, has_lists):
    name = "index_lens" if has_lists else "kv_lens"
    keys = (
        {"indices": random_lists(rng, 768, 3, 1, 1280)}
        if has_lists
        else {"page_table": random_lists(rng, 12, 3, 20)}
    )
    arguments = {"q": randn(rng, 3, 1, 16, 576), name: ints([1, 1, 1]), "scale": SCALE, **keys}
    arguments |= random_cache(rng, "fp8_ds_mla", 576)
    placed = {key: gpu_backend.place(x) for key, x in arguments.items()}
    placed |= {"out": gpu_backend.poisoned((3, 1, 16, 512), BF16), "options": gpu_backend.options()}
    placed["workspace"] = gpu_backend.poisoned(
        [fatattn.explain("mla", **placed).workspace_bytes], np.uint8
    )
    stream = Stream()
    graph = Graph(stream, lambda: fatattn.mla(**placed, stream=stream))
    for lengths in [1280, 3, 0], [0, 0, 0], [700, 1280, 64]:
        placed[name].set(lengths)
        graph.replay()
        assert_matches(placed["out"].get(), None, **_mla_as_attention(**arguments))


def test_pages_that_are_not_aligned(general_backend, rng):
    pages = with_page_stride(_packed(random_values(rng, 50, 1, 512), "fp8_ds_v4"), 4)
    arguments = {
        "cache": pages,
        "cache_format": "fp8_ds_v4",
        "indices": random_lists(rng, 50, 2, 30),
    }
    q = randn(rng, 2, 4, 512)
    check_mla(general_backend, q, **arguments)
    assert (
        "16-byte aligned" in fatattn.explain("mla", q, **arguments, scale=1, arch="sm_90").fallback
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"cache_format": None}, TypeError, "cache is uint8.*packed cache_format"),
        ({"cache_format": "q8_0"}, ValueError, "cache_format is 'q8_0'; it must be one of"),
        ({"cache_format": "fp8_ds_v4"}, ValueError, r"must be \[2, 8, 584\]: fp8_ds_v4"),
        ({"cache_scale": 2.0}, ValueError, "holds its own scales"),
        ({"q": np.zeros((3, 4, 512), BF16)}, ValueError, "cache has 576 channels, but q has 512"),
        ({"indices": np.zeros((3, 5), np.int64)}, TypeError, "indices is int64; it must be int32"),
        ({"indices": np.zeros((2, 5), np.int32)}, ValueError, "indices has shape"),
        ({"index_lens": ints([1, 2])}, ValueError, "one length for each request"),
        ({"kv_lens": ints([1, 2, 3])}, ValueError, "indices and kv_lens cannot both be given"),
        ({"extra_indices": np.zeros((3, 5), np.int32)}, ValueError, "without extra_cache"),
        ({"indices": None, "index_lens": ints([1])}, ValueError, "index_lens is given without"),
        ({"sinks": np.zeros(3, np.float32)}, ValueError, r"sinks has shape \[3\]"),
        ({"cache": np.zeros((2, 8, 657), np.uint8)[..., 1:]}, ValueError, "multiples of 4"),
        (
            {"cache": np.zeros((2, 8, 584), np.uint8)[:, ::2], "cache_format": "fp8_ds_v4"},
            ValueError,
            "cannot be sliced by token",
        ),
        (
            {"cache": np.zeros((2, 8, 132), np.uint8), "cache_format": "fp8_ds_index"},
            ValueError,
            "only select_keys reads",
        ),
    ],
)
def test_errors_name_their_cause(changes, error, message):
    arguments = {
        "q": np.zeros((3, 4, 576), BF16),
        "cache": np.zeros((2, 8, 656), np.uint8),
        "cache_format": "fp8_ds_mla",
        "indices": np.zeros((3, 5), np.int32),
    }
    with pytest.raises(error, match=message):
        fatattn.mla(**arguments | changes, scale=1)
