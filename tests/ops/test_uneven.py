"""Batches whose requests differ in length and in query tokens, which the device shares out."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream
from fatattn.reference._latent import _mla_as_attention
from harness import BF16, USUAL_TYPE, assert_matches, ints, offsets, paged, randn, same_bits

SCALE = 192**-0.5

# The query tokens and the keys of each request.
BATCHES = {
    "one long": [(3, 9000), (3, 100), (3, 0), (3, 700), (3, 2)],
    "drafts beside prompts": [
        (1, 300),
        (17, 5000),
        (0, 50),
        (150, 150),
        (9, 1400),
        (40, 2500),
        (5, 3),
    ],
    "short prompts": [(70, 70), (1, 200), (130, 150)],
    "steps after a prompt": [(70, 200)] + [(1, 90)] * 140,
    "a chunk": [(139, 3000)],
    "more requests than threads": [(1 + i % 3 * 9 * (i % 50 == 0), 40) for i in range(450)]
    + [(12, 6000)],
}


def cache_of(rng, batch, page_size, *shape, count=2, dtype=USUAL_TYPE):
    """The arguments that describe the batch, and then its pools."""
    tokens, lengths = zip(*batch, strict=True)
    # Each request starts a little further into the same random rows.
    dense = [
        np.moveaxis(sliding_window_view(rows, max(lengths), axis=0), -1, 1)
        for rows in randn(rng, count, max(lengths) + len(batch), *shape, dtype=dtype)
    ]
    table, *pools = paged(rng, lengths, page_size, *dense)
    lists = {"cu_seqlens_q": offsets(tokens), "page_table": table, "kv_lens": ints(lengths)}
    return lists, *pools


def check_mla(backend, q, pool, options=None, **arguments):
    out, lse = backend.call(
        fatattn.mla, q, pool, scale=SCALE, **arguments, return_lse=True, options=options
    )
    assert_matches(out, lse, **_mla_as_attention(q, pool, scale=SCALE, **arguments))
    return out


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size"),
    [(16, 1, 128, 16), (15, 3, 64, 64), (4, 2, 256, 16), (8, 2, 72, 3), (4, 1, 512, 16)],
)
def test_attention(tensor_backend, rng, name, heads, kv_heads, dim, page_size):
    lists, k, v = cache_of(rng, BATCHES[name], page_size, kv_heads, dim)
    q = randn(rng, lists["cu_seqlens_q"][-1], heads, dim)
    first, _ = tensor_backend.check(q, k, v, causal=True, **lists)
    assert same_bits(tensor_backend.attention(q, k, v, causal=True, **lists)[0], first)


@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_a_first_part_that_starts_after_the_second_has_ended(tensor_backend, rng, dtype):
    """There are half as many blocks of rows again as a card has places, so many are cut in two."""
    lists, k, v = cache_of(rng, [(65, 4000)] * 8, 16, 8, 72, dtype=dtype)
    arguments = {"causal": True, "sinks": randn(rng, 32, dtype=np.float32) + 8, **lists}
    q = randn(rng, 8 * 65, 32, 72, dtype=dtype)
    first, _ = tensor_backend.check(q, k, v, **arguments, max_seqlen_q=65)
    assert same_bits(tensor_backend.attention(q, k, v, **arguments, max_seqlen_q=65)[0], first)

    lists, pool = cache_of(rng, [(9, 1200)] * 64, 64, 576, count=1, dtype=dtype)
    check_mla(tensor_backend, randn(rng, 64 * 9, 16, 576, dtype=dtype), pool, **lists)


@pytest.mark.parametrize("rules", ["window", "both sides", "mask and sinks", "fp32"])
def test_attention_under_other_rules(tensor_backend, rng, rules):
    lists, k, v = cache_of(rng, [(300, 2600), (2, 9000), (30, 90)], 16, 2, 64, dtype=np.float16)
    q = randn(rng, 332, 12, 64, dtype=np.float32 if rules == "fp32" else np.float16)
    arguments = {
        "window": {"window": (2450, 0)},
        "both sides": {"window": (4000, 70)},
        "mask and sinks": {
            "mask": np.repeat(rng.random((3, 1, 300, 36)) < 0.5, 256, axis=-1),
            "sinks": randn(rng, 12, dtype=np.float32),
        },
        "fp32": {"softcap": 5.0},
    }[rules]
    tensor_backend.check(q, k, v, **lists, **arguments)


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(("heads", "page_size"), [(16, 64), (5, 1)])
def test_mla(tensor_backend, rng, name, heads, page_size):
    lists, pool = cache_of(rng, BATCHES[name], page_size, 576, count=1)
    q = randn(rng, lists["cu_seqlens_q"][-1], heads, 576)
    first = check_mla(tensor_backend, q, pool, **lists)
    assert same_bits(tensor_backend.call(fatattn.mla, q, pool, scale=SCALE, **lists), first)


@pytest.mark.parametrize("heads", [16, 48])
@pytest.mark.parametrize(("q_type", "cache_type"), [(np.float16, BF16), (BF16, np.float16)])
@pytest.mark.parametrize("page_size", [1, 64])
def test_mla_over_the_other_16_bit_type(tensor_backend, rng, heads, q_type, cache_type, page_size):
    batch = [(1, length) for length in [3000, 200] + [0, 1, 48, 49, 97] * 40]
    lists, pool = cache_of(rng, batch, page_size, 576, count=1, dtype=cache_type)
    del lists["cu_seqlens_q"]
    q = randn(rng, len(lists["kv_lens"]), 1, heads, 576, dtype=q_type)
    check_mla(tensor_backend, q, pool, **lists)


@pytest.mark.parametrize("is_mla", [False, True])
def test_a_graph_replays_with_other_batches(tensor_backend, rng, is_mla):
    backend, stream = tensor_backend, Stream()
    dim = 576 if is_mla else 64
    q, pool = randn(rng, 200, 16, dim), randn(rng, 100, 64, 1, dim)
    table = ints([rng.permutation(100) for _ in range(6)])
    placed = {"cu_seqlens_q": offsets([0] * 6), "kv_lens": ints([0] * 6), "page_table": table}
    placed = {name: backend.place(value) for name, value in placed.items()}
    out = backend.poisoned((200, 16, min(dim, 512)), USUAL_TYPE)
    arrays = [q, pool[:, :, 0].copy()] if is_mla else [q, pool, pool]
    inputs = backend.place(arrays)
    operation = fatattn.mla if is_mla else fatattn.attention
    rules = {"causal": True, "scale": SCALE}
    workspace = DeviceArray.empty([80 << 20], np.uint8)
    common = {"out": out, "workspace": workspace, "stream": stream, "options": backend.options()}
    graph = Graph(stream, lambda: operation(*inputs, **placed, **rules, **common))
    for _ in range(6):
        cuts = ints([0, *np.sort(rng.integers(0, 201, 5)), 200])
        lengths = ints(rng.lognormal(6.5, 1.5, 6).clip(0, 6400))
        placed["cu_seqlens_q"].set(cuts)
        placed["kv_lens"].set(lengths)
        out.set(np.nan)
        workspace.write(rng.integers(0, 256, 1 << 20, np.uint8))
        graph.replay()
        lists = {"cu_seqlens_q": cuts, "kv_lens": lengths, "page_table": table, **rules}
        if is_mla:
            assert_matches(out.get(), None, **_mla_as_attention(*arrays, **lists))
        else:
            assert_matches(out.get(), None, *arrays, **lists)
    backend.check_guards()


@pytest.mark.parametrize("is_mla", [False, True])
def test_a_large_invariant_batch_gives_each_request_its_own_bits(gpu_backend, rng, is_mla):
    heads, dim = (16, 576) if is_mla else (8, 64)
    lengths = ints(rng.lognormal(5, 1.3, 700).clip(0, 9000))
    lengths[[0, 350, 699]] = 9000, 4000, 8000
    table = ints(rng.integers(0, 150, (700, 150)))
    q, pool = randn(rng, 700, 1, heads, dim), randn(rng, 150, 64, *[4] * (not is_mla), dim)

    def run(chosen):
        return gpu_backend.call(
            fatattn.mla if is_mla else fatattn.attention,
            q[chosen].copy(),
            *[pool] * (1 if is_mla else 2),
            scale=SCALE,
            page_table=table[chosen].copy(),
            kv_lens=lengths[chosen].copy(),
            options={"batch_invariant": True},
        )

    whole = run(slice(None))
    for chosen in [slice(0, 1), slice(350, 351), slice(699, 700), slice(1, 40), slice(300, 700)]:
        assert same_bits(run(chosen), whole[chosen])
    arguments = {"scale": SCALE, "page_table": table[:20], "kv_lens": lengths[:20]}
    if is_mla:
        assert_matches(whole[:20], None, **_mla_as_attention(q[:20], pool, **arguments))
    else:
        assert_matches(whole[:20], None, q[:20], pool, pool, **arguments)


@pytest.mark.parametrize(
    ("operation", "q", "cache"),
    [
        ("attention", (32, 128), (8, 128)),
        ("attention", (64, 128), (4, 128)),
        ("attention", (8, 256), (1, 256)),
        ("mla", (16, 576), (576,)),
        ("mla", (128, 576), (576,)),
    ],
)
def test_the_workspace_of_an_invariant_batch_stops_growing(operation, q, cache):
    def workspace_bytes(batch):
        pool = np.zeros((1, 64, *cache), BF16)
        return fatattn.explain(
            operation,
            np.broadcast_to(np.zeros(q, BF16), (batch, 1, *q)),
            *[pool] * (1 if operation == "mla" else 2),
            scale=SCALE,
            page_table=np.broadcast_to(ints(0), (batch, 2048)),
            kv_lens=np.broadcast_to(ints(0), (batch,)),
            options=fatattn.Options(batch_invariant=True),
            arch="sm_90",
        ).workspace_bytes

    assert workspace_bytes(1) < workspace_bytes(4096) == workspace_bytes(16384) < 256e6
