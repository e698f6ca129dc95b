"""Prompts whose cache is copied to the workspace, a slab at a time."""

import re

import numpy as np
import pytest

import fatattn
from harness import (
    BF16,
    IS_TURING,
    NARROW_FORMATS,
    assert_matches,
    bf16_arch,
    ints,
    offsets,
    paged,
    randn,
    same_bits,
    stored_as,
)
from test_formats import awkward_rows
from test_prefill import Captured

gpu = pytest.mark.gpu


@pytest.fixture
def backend(tensor_backend):
    return tensor_backend


def explained(arguments, **options):
    arch = "sm_90" if options.get("tier") == "wgmma" else "75" if IS_TURING else bf16_arch()
    return fatattn.explain("attention", **arguments, arch=arch, options=fatattn.Options(**options))


def slab_count(arguments, **options):
    found = re.search(r"in (\d+) slab", str(explained(arguments, **options)))
    return int(found[1]) if found else 0


def shaped(*shape, dtype):
    return np.broadcast_to(np.zeros(shape[-1], dtype), shape)


def fp8_call(queries, keys, batch=1, kv_heads=8):
    cache = shaped(batch, keys, kv_heads, 128, dtype=stored_as(np.zeros(1), "fp8_e4m3").dtype)
    return {"q": shaped(batch, queries, 4 * kv_heads, 128, dtype=BF16), "k": cache, "v": cache}


@pytest.mark.parametrize(
    ("queries", "keys", "batch", "slabs"),
    [
        (64, 8192, 1, 0),
        (512, 256, 1, 0),
        (512, 8192, 1, 1),
        (512, 16384, 1, 2),
        (512, 1 << 18, 1, 8),
        (512, 1 << 19, 1, 0),
        (512, 1 << 15, 16, 16),
        (128, 512, 67, 5),
    ],
)
def test_the_count_of_slabs_and_their_bound(queries, keys, batch, slabs):
    call = fp8_call(queries, keys, batch)
    assert slab_count(call) == slabs
    plain = call | dict.fromkeys("kv", shaped(*call["k"].shape, dtype=BF16))
    extra = explained(call).workspace_bytes - explained(plain).workspace_bytes
    assert (extra > 0 or not slabs) and extra < 129 << 20


@gpu
@pytest.mark.parametrize("format", [name for name in NARROW_FORMATS if name != "fp16"])
@pytest.mark.parametrize(("dim", "value_dim"), [(64, 64), (96, 160), (256, 256), (512, 512)])
def test_a_slab_gives_the_bits_of_reading_in_place(backend, rng, format, dim, value_dim):
    if IS_TURING and (format == "bf16" or dim > 320):
        pytest.skip("beyond Turing's tensor cores")
    k, v = (stored_as(awkward_rows(rng, 1, 777, 3, size), format) for size in (dim, value_dim))
    q = randn(rng, 1, 260, 6, dim, dtype=np.float16 if format == "bf16" else BF16)
    common = {"k": k, "v": v, "k_format": format, "v_format": format}
    assert [slab_count(common | {"q": part}) for part in (q, q[:, :128])] == [1, 0]
    common["options"] = {"batch_invariant": True}
    assert same_bits(
        backend.check(q, **common)[0][:, :128], backend.attention(q[:, :128], **common)[0]
    )


def padded(cache, room):
    """A table with far more room than the keys need, so that a round takes few heads."""
    table, k, v = cache
    wide = np.full((len(table), room // k.shape[1]), -1, np.int32)
    wide[:, : table.shape[1]] = table
    return {"page_table": wide, "k": k, "v": v}


@gpu
@pytest.mark.parametrize("axes", [None, "11qk", "bhqk"])
def test_rounds_of_heads_and_requests(backend, rng, axes):
    batch, heads, queries, keys = 3, 8, 130, 1 << 18
    lengths = [700, 130, 333]
    k, v = (stored_as(x, "fp8_e4m3") for x in randn(rng, 2, batch, 704, 2, 128))
    arguments = padded(paged(rng, lengths, 16, k, v), keys + 16) | {
        "q": randn(rng, batch, queries, heads, 128),
        "kv_lens": ints(lengths),
        "max_seqlen_k": keys,
        "sinks": randn(rng, heads),
        "alibi_slopes": rng.random((batch, heads), np.float32) / 50,
        "k_scale": np.float32([0.5, 2]),
        "v_scale": np.float32([3, 0.25]),
    }
    if axes:
        sizes = [{"b": batch, "h": heads, "1": 1}[axis] for axis in axes[:2]]
        keeps = rng.random((*sizes, 1, keys)) < np.arange(keys) / 200 - 1
        arguments["mask"] = np.broadcast_to(keeps, (*sizes, queries, keys))
    assert slab_count(arguments) == 6
    backend.check(**arguments, causal=True)


@gpu
def test_a_last_round_that_repeats_requests(backend, rng):
    lengths = rng.integers(1, 300, 13)
    k, v = (stored_as(x, "fp8_e4m3") for x in randn(rng, 2, 13, 304, 1, 64))
    arguments = padded(paged(rng, lengths, 16, k, v), 1 << 17) | {"q": randn(rng, 13, 64, 8, 64)}
    arguments |= {"kv_lens": ints(lengths), "max_seqlen_k": 1 << 16}
    assert slab_count(arguments) == 2
    backend.check(**arguments)


@gpu
@pytest.mark.parametrize("window", [None, (600, 0), (530, 70)], ids=str)
@pytest.mark.parametrize("layout", ["dense", "packed", "paged"])
def test_only_the_keys_in_use_are_copied(backend, rng, layout, window):
    counts, lengths = [300, 1, 0, 20, 150], [1500, 900, 5, 1000, 100]
    k, v = (stored_as(x, "q8_0") for x in randn(rng, 2, 5, 1500, 2, 64))
    arguments = {"q": randn(rng, sum(counts), 8, 64), "cu_seqlens_q": offsets(counts)}
    if layout == "dense":
        arguments = {"q": randn(rng, 5, 130, 8, 64), "k": k, "v": v}
    elif layout == "packed":
        k, v = (np.concatenate([x[i, :count] for i, count in enumerate(lengths)]) for x in (k, v))
        arguments |= {"k": k, "v": v, "cu_seqlens_k": offsets(lengths)}
    else:
        table, k, v = paged(rng, lengths, 5, k, v, spare_entry=-1)
        arguments |= {"k": k, "v": v, "page_table": table, "kv_lens": ints(lengths)}
    arguments |= {"k_format": "q8_0", "v_format": "q8_0", "window": window}
    assert slab_count(arguments) == 1
    backend.check(**arguments, alibi_slopes=rng.random(8, np.float32) / 100)


@gpu
def test_small_pages_of_a_long_prompt(backend, rng):
    table, k, v = paged(rng, [4200], 1, *randn(rng, 2, 1, 4200, 1, 64))
    arguments = {"q": randn(rng, 1, 400, 8, 64), "k": k, "v": v, "page_table": table}
    assert slab_count(arguments, tier=backend.tier) == (backend.tier == "wgmma")
    backend.check(**arguments, causal=True)


@gpu
@pytest.mark.parametrize("dim", [64, 512])
def test_a_graph_replays_with_keys_that_spill(backend, rng, dim):
    k, v = (stored_as(x, "fp8_e4m3") for x in randn(rng, 2, 64, 16, 2, dim))
    q = randn(rng, 260, 8, dim)
    arguments = {"page_table": rng.integers(0, 64, (2, 128)).astype(np.int32), "causal": True}
    arguments |= {"cu_seqlens_q": offsets([200, 60]), "kv_lens": ints([1, 1]), "max_seqlen_k": 600}
    call = Captured(backend, q, k, v, repeats=2, **arguments)
    assert "outgrow a slab" in str(call.decision)
    for lengths in [600, 600], [600, 601], [2048, 70], [300, 900]:
        call.placed["kv_lens"].set(lengths)
        call.placed["out"].set(np.nan)
        call.workspace.poison()
        call.graph.replay()
        assert_matches(
            call.placed["out"].get(), None, q, k, v, **arguments | {"kv_lens": ints(lengths)}
        )


@gpu
def test_a_workspace_that_was_sized_for_fewer_keys_still_serves(backend, rng):
    q, cache = randn(rng, 1, 130, 4, 64), stored_as(randn(rng, 1, 900, 1, 64), "fp8_e4m3")
    options = backend.options()
    placed = [backend.place(x) for x in (q, cache[:, :100], cache[:, :100])]
    size = fatattn.explain("attention", *placed, options=options).workspace_bytes
    with pytest.warns(fatattn.FallbackWarning, match="workspace is smaller"):
        out, _ = backend.attention(q, cache, cache, workspace=np.zeros(size, np.uint8))
    assert_matches(out, None, q, cache, cache)
    with pytest.raises(ValueError, match="the workspace has"):
        backend.attention(q, cache, cache, workspace=np.zeros(size - 1, np.uint8))
