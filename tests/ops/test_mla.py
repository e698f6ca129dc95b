"""Multi-head latent attention, on every tier."""

import numpy as np
import pytest

import fatattn
from fatattn._cuda import DeviceArray, Graph, Stream
from fatattn._info import library_info
from fatattn.reference._latent import _mla_as_attention
from harness import (
    BF16,
    USUAL_TYPE,
    assert_blind,
    assert_matches,
    ints,
    offsets,
    paged,
    poison,
    randn,
    same_bits,
)
from test_large import sparse_array

SCALE = 192**-0.5
HAS_HOPPER_KERNEL = any("mla_mma_hopper" in x["images"] for x in library_info()["devices"][:1])


def run(backend, q, cache, **arguments):
    return backend.call(fatattn.mla, q, cache, **{"scale": SCALE, **arguments}, return_lse=True)


def check(backend, q, cache, options=None, **arguments):
    exact = _mla_as_attention(q, cache, **{"scale": SCALE, **arguments})
    # Hopper has a kernel of its own for few rows, which would hide that of the other cards.
    if backend.tier == "mma" and not options and q.shape[-2] <= 16 and HAS_HOPPER_KERNEL:
        assert_matches(*run(backend, q, cache, options={"as_arch": "sm_80"}, **arguments), **exact)
    out, lse = run(backend, q, cache, options=options, **arguments)
    assert_matches(out, lse, **exact)
    return out, lse


def apart(q, cache):
    return {
        "q": q[..., :512].copy(),
        "cache": cache[..., :512].copy(),
        "q_rope": q[..., 512:].copy(),
        "k_rope": cache[..., 512:].copy(),
    }


def test_the_reference_on_a_case_worked_by_hand():
    q, cache = np.array([[[[0.0, 1]]]]), np.array([[[4.0, 0], [8, np.log(3)]]])
    np.testing.assert_allclose(fatattn.reference.mla(q, cache, scale=1, v_dim=1), [[[[7]]]])


@pytest.mark.parametrize("heads", [1, 4, 8, 12, 16, 20, 64, 96, 128])
def test_any_head_count_and_page_size(backend, rng, heads):
    lengths = [700, 65, 3]
    for queries, page_size, dtype in [(1, 64, BF16), (2, 1, np.float16), (4, 16, BF16)]:
        table, pool = paged(
            rng, lengths, page_size, randn(rng, 3, 700, 576, dtype=dtype), spare_entry=-1
        )
        q = randn(rng, 3, queries, heads, 576, dtype=dtype)
        check(backend, q, pool, page_table=table, kv_lens=ints(lengths))


@pytest.mark.parametrize(
    "arguments", [{}, {"causal": False}, {"scale": -0.1}, {"scale": 0.0}], ids=str
)
@pytest.mark.parametrize("queries", [8, 30])
def test_rope_channels_joined_or_apart(backend, rng, queries, arguments):
    q, cache = randn(rng, 2, queries, 5, 576), randn(rng, 2, 300, 576)
    joined, _ = check(backend, q, cache, **arguments)
    out, _ = check(backend, **apart(q, cache), **arguments)
    assert same_bits(out, joined)


@pytest.mark.parametrize(
    "dtypes", [(np.float32, np.float32), (np.float32, BF16), (BF16, np.float16)], ids=str
)
@pytest.mark.parametrize(("dim", "rope", "v_dim"), [(512, 64, 512), (13, 3, 7), (64, 32, 64)])
def test_other_sizes_and_types(general_backend, rng, dim, rope, v_dim, dtypes):
    q, q_rope = (randn(rng, 2, 3, 4, size, dtype=dtypes[0]) for size in (dim, rope))
    cache, k_rope = (randn(rng, 2, 150, size, dtype=dtypes[1]) for size in (dim, rope))
    check(general_backend, q, cache, v_dim=v_dim)
    check(general_backend, q, cache, v_dim=v_dim, q_rope=q_rope, k_rope=k_rope)


@pytest.mark.parametrize("longest", [8, 20])
def test_packed_queries_and_a_strided_output(backend, rng, longest):
    counts, lengths = [1, longest, 0, 2, 5], ints([77, 300, 9, 0, 3], np.int64)
    q, cache = randn(rng, sum(counts), 12, 576), randn(rng, 5, 300, 576)
    arguments = {"cu_seqlens_q": offsets(counts), "max_seqlen_q": longest, "kv_lens": lengths}
    out, _ = check(backend, q, cache, **arguments)
    buffer = np.full((len(q), 12, 1024), 7, q.dtype)
    run(backend, q, cache, **arguments, out=buffer[..., 1::2])
    assert same_bits(buffer[..., 1::2], out) and (buffer[..., ::2] == 7).all()


@pytest.mark.parametrize("splits", [None, 1, 4])
def test_empty_sequences(backend, rng, splits):
    q, cache = randn(rng, 4, 1, 16, 576), randn(rng, 4, 4097, 576)
    out, lse = check(backend, q, cache, kv_lens=ints([0, 1, 0, 4097]), options={"splits": splits})
    assert_blind(out[::2], lse[::2])
    assert run(backend, q[:0], cache[:0])[0].shape == (0, 1, 16, 512)
    assert not run(backend, q, cache[:, :0])[0].astype(np.float32).any()


@pytest.mark.parametrize("spare_entry", [-1, 2147480000])
def test_unused_slots_may_hold_nan(backend, rng, spare_entry):
    q, cache, lengths = randn(rng, 2, 2, 16, 576), randn(rng, 2, 104, 576), ints([13, 98])
    clean, _ = check(backend, q, cache, kv_lens=lengths)
    table, pool = paged(rng, lengths, 4, cache, spare_entry=spare_entry)
    poison(cache[0, 13:])
    assert same_bits(run(backend, q, cache, kv_lens=lengths)[0], clean)
    assert same_bits(run(backend, q, pool, kv_lens=lengths, page_table=table)[0], clean)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("jump", [9, 14, 1e3])
def test_a_late_maximum(backend, rng, jump, dtype):
    q, cache = randn(rng, 1, 1, 40, 576, dtype=dtype), randn(rng, 1, 900, 576, dtype=dtype)
    q[..., -1], q[:, :, 10:20, -1], cache[..., -1] = 1 / SCALE, 0, 0
    cache[0, [100, 430, 600, 899], -1] = jump * np.array([1, 2, 2, 3])
    check(backend, q, cache, options={"splits": 1})


def test_the_last_pages_of_a_huge_pool(backend, rng):
    q, data, table = randn(rng, 1, 1, 16, 576), randn(rng, 4, 64, 576), ints([[3, 0, 2, 1]])
    expected, _ = check(backend, q, data, page_table=table)
    pool = sparse_array(backend, (60000, 64, 576), {58255 * data[0].nbytes: data})
    q, table = backend.place([q, table + 58255])
    out = fatattn.mla(q, pool, scale=SCALE, page_table=table, options=backend.options())
    assert same_bits(out.get(), expected)


@pytest.mark.parametrize("heads", [16, 64])
def test_a_row_does_not_depend_on_its_batch_mates(gpu_backend, rng, heads):
    request, pool = randn(rng, heads, 576), randn(rng, 128, 64, 576)
    results = []
    for batch, position, others in [(1, 0, 1), (33, 17, 3), (257, 0, 1)]:
        counts, lengths = np.full(batch, others), rng.integers(0, 8191, batch)
        table, place_of = rng.integers(0, 128, (batch, 128 + batch)), rng.permutation(128)
        counts[position], lengths[position], table[position, :128] = 1, 8191, place_of
        q = np.tile(request, (counts.sum(), 1, 1))
        arguments = {"cu_seqlens_q": offsets(counts), "max_seqlen_q": others, "kv_lens": lengths}
        arguments |= {"page_table": table, "options": {"batch_invariant": True}}
        out, _ = run(gpu_backend, q, pool[np.argsort(place_of)], **arguments)
        results.append(out[position * others])
    assert all(same_bits(result, results[0]) for result in results)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32, 128])
@pytest.mark.parametrize("as_arch", ["sm_86", "sm_80"])
def test_as_a_lesser_card(tensor_backend, rng, as_arch, heads):
    if tensor_backend.tier == "wgmma":
        pytest.skip("those cards have no wgmma")
    table, pool = rng.integers(0, 40, (70, 40)), randn(rng, 40, 64, 576)
    lengths = np.where(np.arange(70) % 23, rng.integers(0, 99, 70), 2560)
    q = randn(rng, 70, 1, heads, 576)
    check(tensor_backend, q, pool, page_table=table, kv_lens=lengths, options={"as_arch": as_arch})


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [512, 513])
def test_batches_on_both_sides_of_the_limit_for_early_plans(tensor_backend, rng, batch):
    table, pool = rng.integers(0, 40, (batch, 5)), randn(rng, 40, 16, 576)
    q, lengths = randn(rng, batch, 1, 4, 576), rng.integers(0, 81, batch)
    check(tensor_backend, q, pool, page_table=table, kv_lens=lengths)


@pytest.mark.gpu
@pytest.mark.parametrize("splits", [None, 1, 2, 16, 64])
@pytest.mark.parametrize("batch", [2, 64, 256])
def test_mostly_empty_splits_finish_while_another_stream_holds_the_gpu(
    tensor_backend, rng, batch, splits
):
    q, pool = randn(rng, 4, 1, 16, 576) * USUAL_TYPE(100), randn(rng, 64, 64, 576)
    table, lengths = rng.integers(0, 64, (4, 512)), ints([1, 127, 129, 32768])
    picked = np.arange(4 - batch % 4, 4 - batch % 4 + batch) % 4
    placed = {
        "q": q[picked],
        "cache": pool,
        "page_table": table[picked],
        "kv_lens": lengths[picked],
    }
    placed["out"] = np.full((batch, 1, 16, 512), np.nan, q.dtype)
    placed = {name: tensor_backend.place(x) for name, x in placed.items()}
    placed |= {"scale": SCALE, "options": tensor_backend.options(splits=splits)}
    workspace = DeviceArray.empty([fatattn.explain("mla", **placed).workspace_bytes], np.uint8)
    workspace.write(rng.integers(0, 256, 4099, np.uint8))
    stream, other, x = Stream(), Stream(), DeviceArray.from_numpy(randn(rng, 1, 2048, 4, 128))
    graph = Graph(stream, lambda: fatattn.mla(**placed, workspace=workspace, stream=stream))
    graph.replay()
    first, spare = placed["out"].get().copy(), DeviceArray.empty(x.shape, x.dtype)
    for replay in range(1000):
        if replay % 100 == 0:
            fatattn.attention(
                x, x, x, out=spare, stream=other, options=fatattn.Options(tier="simt")
            )
        graph.replay()
    assert same_bits(placed["out"].get(), first)
    last = picked[-4:]
    problem = _mla_as_attention(
        q[last], pool, scale=SCALE, page_table=table[last], kv_lens=lengths[last]
    )
    assert_matches(first[-4:], None, **problem)


Q, CACHE = np.zeros((2, 1, 4, 576), BF16), np.zeros((2, 9, 576), BF16)


@pytest.mark.parametrize(
    ("changes", "exception", "message"),
    [
        ({"scale": None}, ValueError, "scale is required"),
        ({"cache": CACHE[:, :, None]}, ValueError, r"cache has shape.*\[pages, page_size, D\]"),
        ({"cache": CACHE[..., :512]}, ValueError, "cache has 512 channels, but q has 576"),
        ({"cache": CACHE[:1]}, ValueError, "cache has a batch of 1.*needs page_table"),
        ({"cache": CACHE.astype("u1")}, TypeError, "cache is uint8"),
        ({"v_dim": 577}, ValueError, "v_dim is 577"),
        ({"v_dim": 0}, ValueError, "v_dim is 0"),
        ({"q_rope": Q[..., :64]}, ValueError, "q_rope is given without k_rope"),
        ({"q_rope": Q[..., :64], "k_rope": CACHE[..., :64]}, ValueError, "must not hold the rope"),
        (apart(Q, CACHE) | {"q_rope": Q[..., :32]}, ValueError, "q_rope has shape"),
        (apart(Q, CACHE) | {"k_rope": CACHE[:, :5, :64]}, ValueError, "k_rope has shape"),
        ({"kv_lens": ints([1, 10])}, ValueError, r"kv_lens\[1\] is 10"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(changes, exception, message):
    out = np.full((2, 1, 4, 512), 7, BF16)
    with pytest.raises(exception, match=message):
        fatattn.mla(**{"q": Q, "cache": CACHE, "scale": 1, "out": out, **changes})
    assert (out == 7).all()
