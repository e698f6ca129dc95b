"""The FlashAttention-2 and -3 interfaces, against float64."""

import itertools

import numpy as np
import pytest

import fatattn
from fatattn import reference
from tensors import (
    assert_attention,
    assert_lse,
    assert_tuned,
    ints,
    offsets,
    randn,
    to_numpy,
    torch,
)

fa2, fa3 = fatattn.compat.flash_attn, fatattn.compat.flash_attn_interface
INF = float("inf")


@pytest.mark.parametrize("dim", [59, 128])
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (113, 203), (90, 33)])
def test_dense_calls_and_their_lse(device, kernels, dim, queries, keys):
    q, k, v = (
        randn(device, 2, n, h, dim).requires_grad_() for n, h in [(queries, 6), *[(keys, 2)] * 2]
    )
    slopes = torch.rand(2, 6, device=device)
    window = torch.tensor([20, 5])
    out, lse, third = fa2.flash_attn_func(
        q, k, v, 0.0, None, False, window, 9.0, slopes, True, True
    )
    rules = {"window": (20, 5), "softcap": 9.0, "alibi_slopes": slopes}
    assert_attention(out, q, k, v, **rules)
    assert_lse(lse, INF, q, k, v, **rules)
    assert third.numel() == 0

    out, lse = fa3.flash_attn_func(q, k, v, 0.1, True, window_size=(30, -1), return_attn_probs=True)
    rules = {"scale": 0.1, "causal": True, "window": (30, None)}
    assert_attention(out, q, k, v, **rules)
    assert_lse(lse, -INF, q, k, v, **rules)
    assert_tuned(kernels, device)
    with pytest.raises(RuntimeError, match="forward only"):
        out.sum().backward()


def test_packed_forms_and_padding_helpers(device):
    from fatattn.compat.flash_attn.bert_padding import pad_input, unpad_input

    qkv, lengths = randn(device, 3, 40, 3, 2, 64), ints(device, [40, 0, 17])
    q, k, v = qkv.unbind(2)
    for out in (
        fa2.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        fa2.flash_attn_kvpacked_func(q, qkv[:, :, 1:], causal=True),
        fa3.flash_attn_qkvpacked_func(qkv, causal=True),
        fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), None, True, num_heads_q=2),
    ):
        assert_attention(out, q, k, v, causal=True)

    is_real = torch.arange(40, device=device) < lengths[:, None]
    rows, indices, cuts, longest, used = unpad_input(qkv, is_real)
    assert cuts.tolist() == [0, 40, 40, 57] and longest == 40 and torch.equal(used, lengths)
    assert torch.equal(pad_input(rows, indices, 3, 40), qkv * is_real[..., None, None, None])
    packed = {"cu_seqlens_q": cuts, "cu_seqlens_k": cuts}
    out, lse, _ = fa2.flash_attn_varlen_qkvpacked_func(rows, cuts, longest, return_attn_probs=True)
    assert_attention(out, *rows.unbind(1), **packed)
    assert_lse(lse, INF, *rows.unbind(1), **packed)
    again = fa2.flash_attn_varlen_kvpacked_func(rows[:, 0], rows[:, 1:], cuts, cuts, 40, 40)
    assert torch.equal(again, out)


def test_varlen_over_pages(device):
    q, (k, v) = randn(device, 30, 4, 64), randn(device, 2, 6, 16, 2, 64)
    cuts, table = offsets(device, [9, 21]), ints(device, [[4, 1, 0], [2, 5, 3]])
    key_cuts = offsets(device, [20, 41])
    out = fa2.flash_attn_varlen_func(
        q, k, v, cuts, key_cuts, 21, 41, causal=True, block_table=table
    )
    paged = {"page_table": table, "kv_lens": key_cuts.diff()}
    assert_attention(out, q, k, v, cu_seqlens_q=cuts, causal=True, **paged)


def rotate(x, angles, positions, interleaved):
    """As complex numbers, in float64. x is [tokens, H, D]."""
    pairs, result = angles.shape[1], x.double().clone()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turned = torch.complex(result[..., real], result[..., imaginary])
    turned = turned * torch.exp(1j * angles[positions].double())[:, None]
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)


@pytest.mark.parametrize("library", [fa2, fa3], ids=["fa2", "fa3"])
@pytest.mark.parametrize("layout", ["dense", "indexed", "leftpad", "indexed leftpad", "paged"])
@pytest.mark.parametrize(
    ("interleaved", "causal"), [(None, True), (True, True), (False, True), (False, False)]
)
def test_the_cache_call_appends_rotates_and_attends(
    device, kernels, library, layout, interleaved, causal
):
    lengths, new, capacity = [30, 9], 3, 48
    rows = [3, 1] if "indexed" in layout else [0, 1]
    pads = [11, 0] if "leftpad" in layout else [0, 0]
    q, (k, v) = randn(device, 2, new, 4, 64), randn(device, 2, 2, new, 2, 64)
    caches = torch.full((2, 4, capacity, 2, 64), torch.nan, dtype=q.dtype, device=device)
    for row, pad, length in zip(rows, pads, lengths, strict=True):
        caches[:, row, pad:length] = randn(device, 2, length - pad, 2, 64)
    expected, angles = caches.clone(), 6 * torch.rand(capacity, 16, device=device)

    arguments = {"cache_seqlens": ints(device, lengths), "causal": causal, "num_splits": 2}
    if "indexed" in layout:
        arguments["cache_batch_idx"] = ints(device, rows)
    if "leftpad" in layout:
        arguments["cache_leftpad"] = ints(device, pads)
    if interleaved is not None:
        arguments |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
        arguments["rotary_interleaved"] = interleaved
    if layout == "paged":
        order = torch.randperm(12, device=device)
        caches = caches.view(2, 12, 16, 2, 64)[:, order.argsort()]
        arguments["block_table" if library is fa2 else "page_table"] = order.view(4, 3)[:2].int()
    out, lse = library.flash_attn_with_kvcache(
        q, *caches, k, v, **arguments, return_softmax_lse=True
    )
    written = caches[:, order].view_as(expected) if layout == "paged" else caches

    assert arguments["cache_seqlens"].tolist() == lengths and lse.shape == (2, 4, new)
    for i, (row, pad, length) in enumerate(zip(rows, pads, lengths, strict=True)):
        queries, keys, positions = q[i], k[i], list(range(length, length + new))
        if interleaved is not None:
            keys = rotate(keys, angles, positions, interleaved)
            queries = rotate(queries, angles, positions if causal else [length] * new, interleaved)
        expected[:, row, length : length + new] = torch.stack([keys, v[i]])
        visible = expected[:, row, None, pad : length + new]
        assert_attention(out[i, None], queries[None], *visible, causal=causal)
    torch.testing.assert_close(written, expected, equal_nan=True)
    assert_tuned(kernels, device)


def test_fa3_appends_packed_tokens_at_their_own_rotary_positions(device):
    counts, lengths, starts = [4, 0, 1], [5, 8, 2], [20, 0, 7]
    q, k, v = randn(device, 3, 5, 2, 32)
    caches, angles, cuts = (
        randn(device, 2, 3, 16, 2, 32),
        torch.rand(30, 16).to(device),
        offsets(device, counts),
    )
    expected = caches.clone()
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, angles.cos(), angles.sin(), ints(device, lengths), causal=True,
        cu_seqlens_q=cuts, cu_seqlens_k_new=cuts, max_seqlen_q=4,
        rotary_seqlens=ints(device, starts),
    )  # fmt: skip
    q, k = (rotate(x, angles, [20, 21, 22, 23, 7], True) for x in (q, k))
    expected[:, [0, 0, 0, 0, 2], [5, 6, 7, 8, 2]] = torch.stack([k, v])
    torch.testing.assert_close(caches, expected)
    assert_attention(
        out, q, *expected, cu_seqlens_q=cuts, kv_lens=ints(device, [9, 8, 3]), causal=True
    )


def test_fa3_ignores_rotary_seqlens_without_tables(device):
    (q, k, v), caches = randn(device, 3, 2, 1, 2, 32), randn(device, 2, 2, 16, 2, 32)
    lengths = ints(device, [5, 9])
    for new, added in (((), 0), ((k, v), 1)):
        out = fa3.flash_attn_with_kvcache(
            q, *caches, *new, cache_seqlens=lengths, rotary_seqlens=lengths
        )
        assert_attention(out, q, *caches, kv_lens=lengths + added)


def test_fa3_queries_in_chunks_stand_at_their_own_positions(device):
    (q, k, v), caches = randn(device, 3, 1, 6, 2, 32), randn(device, 2, 1, 16, 2, 32)
    angles, chunks = 6 * torch.rand(16, 16, device=device), torch.arange(16, device=device) // 4
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, None, angles.cos(), angles.sin(), 10, attention_chunk=4
    )
    turned = rotate(q[0], angles, list(range(10, 16)), True)
    assert_attention(out, turned[None], *caches, mask=chunks[10:, None] == chunks)


@pytest.mark.parametrize("library", [fa2, fa3], ids=["fa2", "fa3"])
def test_appending_to_a_full_cache_harms_no_other_request(device, library):
    (q, k, v), caches = randn(device, 3, 3, 2, 2, 32), randn(device, 2, 3, 16, 2, 32)
    angles, expected = torch.rand(16, 16, device=device), caches.clone()
    arguments = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "causal": True}
    arguments["cache_seqlens"] = ints(device, [16, 5, 15])
    if device == "cpu":
        with pytest.raises(ValueError, match="pass the capacity of 16"):
            library.flash_attn_with_kvcache(q, *caches, k, v, **arguments)
    else:
        out = library.flash_attn_with_kvcache(q, *caches, k, v, **arguments)
        expected[:, 1, 5:7] = torch.stack([rotate(k[1], angles, [5, 6], True), v[1]])
        expected[:, 2, 15] = torch.stack([rotate(k[2, :1], angles, [15], True), v[2, :1]])[:, 0]
        turned = rotate(q[1], angles, [5, 6], True)
        assert_attention(out[1:2], turned[None], *caches[:, 1:2, :7], causal=True)
    torch.testing.assert_close(caches, expected)


@pytest.mark.parametrize("library", [fa2, fa3], ids=["fa2", "fa3"])
def test_varlen_with_low_bounds_and_rows_of_no_sequence(device, library):
    q, (k, v) = randn(device, 50, 4, 64), randn(device, 2, 300, 2, 64)
    cuts = {"cu_seqlens_q": offsets(device, [40]), "cu_seqlens_k": offsets(device, [300])}
    bounds = {"max_seqlen_q": 32, "max_seqlen_k": 256}
    torch.full_like(q, torch.nan)  # for the allocator to hand out again
    out, lse, *_ = library.flash_attn_varlen_func(q, k, v, **cuts, **bounds, return_attn_probs=True)
    assert_attention(out, q, k, v, **cuts)
    assert_lse(lse, INF if library is fa2 else -INF, q, k, v, **cuts)
    if library is fa3:
        chunks = torch.arange(300, device=device) // 70
        out = fa3.flash_attn_varlen_func(q, k, v, **cuts, **bounds, attention_chunk=70)
        assert_attention(out, q, k, v, **cuts, mask=chunks[260:, None] == chunks)


def test_text_for_a_flag_is_refused_before_the_cache_is_written():
    (q, k, v), caches = randn("cpu", 3, 1, 1, 2, 32), torch.zeros(2, 1, 16, 2, 32).bfloat16()
    with pytest.raises(TypeError, match="causal must be True or False"):
        fa2.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=3, causal="False")
    assert not caches.any()
    with pytest.raises(TypeError, match="is_causal must be True or False"):
        fatattn.torch.scaled_dot_product_attention(q, k, v, is_causal="False")


def test_the_rotary_kernel_undoes_itself_and_spares_tokens_of_no_sequence(device):
    from fatattn.compat.flash_attn.ops.triton.rotary import apply_rotary

    x, angles = randn(device, 9, 2, 16, dtype=torch.float32), torch.rand(4, 8, device=device)
    tables, cuts = (angles.cos(), angles.sin()), offsets(device, [4, 1])
    turned = apply_rotary(x, *tables, 0, cuts, 4, True)
    torch.testing.assert_close(
        turned, torch.cat([rotate(x[:5], angles, [0, 1, 2, 3, 0], True), x[5:]])
    )
    torch.testing.assert_close(apply_rotary(turned, *tables, 0, cuts, 4, True, conjugate=True), x)
    with pytest.raises(ValueError, match="have 4 positions, but a token stands at 8"):
        apply_rotary(x[None], *tables)


def test_rotary_embedding_alone(device):
    from fatattn.compat.flash_attn.layers.rotary import apply_rotary_emb

    x, angles = randn(device, 2, 5, 3, 40), torch.rand(20, 8, device=device)
    expected = [rotate(x[i], angles, list(range(at, at + 5)), False) for i, at in enumerate([9, 0])]
    result = apply_rotary_emb(x, angles.cos(), angles.sin(), seqlen_offsets=ints(device, [9, 0]))
    torch.testing.assert_close(result, torch.stack(expected))


def test_fa3_used_lengths_and_chunks(device):
    room, used_q, used_k = [20, 30], [12, 30], [19, 25]
    (q, k, v), cuts = randn(device, 3, 50, 2, 64), offsets(device, room)
    used = ints(device, used_q), ints(device, used_k)
    out = fa3.flash_attn_varlen_func(
        q, k, v, cuts, cuts, 30, 30, *used, causal=True, attention_chunk=8
    )
    for start, queries, keys in zip([0, 20], used_q, used_k, strict=True):
        mask = (np.arange(queries)[:, None] + keys - queries) // 8 == np.arange(keys) // 8
        rows, columns = slice(start, start + queries), slice(start, start + keys)
        inputs = q[None, rows], k[None, columns], v[None, columns]
        assert_attention(out[None, rows], *inputs, causal=True, mask=mask)
    assert not out[12:20].any()
    dense = q[None, :9], k[None], v[None]
    mask = np.arange(41, 50)[:, None] // 16 == np.arange(50) // 16
    assert_attention(fa3.flash_attn_func(*dense, attention_chunk=16), *dense, mask=mask)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_fa3_qv(device, kernels, kv_heads):
    q, qv = randn(device, 2, 2, 8, 64), randn(device, 2, 2, 8, 512)
    k, v = randn(device, 2, 70, kv_heads, 64), randn(device, 2, 70, kv_heads, 512)
    out = fa3.flash_attn_with_kvcache(q, k, v, qv=qv, cache_seqlens=50, causal=True)
    joined = torch.cat([q, qv], -1), torch.cat([k, v], -1)[:, :50], v[:, :50]
    assert_attention(out, *joined, causal=True)
    assert_tuned(kernels, device)
    assert kernels[0].startswith("mla") == (kv_heads == 1)


def test_fa3_fp8_with_descales(device):
    q, k, v = (randn(device, 2, 40, heads, 64, dtype=torch.float8_e4m3fn) for heads in (4, 2, 2))
    descales = 0.5 + torch.rand(3, 2, 2, device=device)
    out = fa3.flash_attn_func(q, k, v, None, True, None, *descales)
    values = (
        x.double() * descale.repeat_interleave(x.shape[2] // 2, 1)[:, None, :, None]
        for x, descale in zip((q, k, v), descales, strict=True)
    )
    exact = reference.attention(*map(to_numpy, values), causal=True)
    assert out.dtype == torch.bfloat16
    assert np.linalg.norm(to_numpy(out.double()) - exact) < 0.01 * np.linalg.norm(exact)


def test_fa3_combines_parts_and_marks_an_empty_cache(device):
    q, k, v = randn(device, 3, 1, 20, 2, 64)
    parts = [
        fa3.flash_attn_func(q, k[:, at], v[:, at], return_attn_probs=True)
        for at in (slice(7), slice(7, 20))
    ]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    assert_attention(fa3.flash_attn_combine(outs.float(), lses.mT, out_dtype=q.dtype)[0], q, k, v)
    assert fa3.flash_attn_func(q, k[:, :0], v[:, :0], return_attn_probs=True)[1].isposinf().all()


def test_the_cache_call_compiles(device):
    q, (k, v), angles = (
        randn(device, 2, 1, 4, 64),
        randn(device, 2, 2, 1, 2, 64),
        torch.rand(32, 32),
    )
    caches = [randn(device, 2, 32, 2, 64) for _ in "kv"]
    copies = [cache.clone() for cache in caches]
    rest = k, v, angles.cos().to(device), angles.sin().to(device), ints(device, [5, 20])
    compiled = torch.compile(fa2.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, *caches, *rest), fa2.flash_attn_with_kvcache(q, *copies, *rest))
    assert all(itertools.starmap(torch.equal, zip(caches, copies, strict=True)))
    compiled = torch.compile(fa3.flash_attn_func, fullgraph=True, backend="aot_eager")
    assert_attention(compiled(q, *caches), q, *caches)


def test_what_is_refused_is_named_and_nothing_is_written():
    x, cache = torch.ones(1, 2, 1, 8), torch.zeros(1, 4, 1, 8)
    for call, words in [
        (lambda: fa2.flash_attn_func(x, x, x, 0.1), "dropout_p"),
        (lambda: fa3.flash_attn_with_kvcache(x, cache, cache, x, x, sm_margin=8), "sm_margin"),
        (lambda: fa2.flash_attn_with_kvcache(x, cache, cache, x, x), "cache_seqlens"),
        (lambda: fa2.flash_attn_with_kvcache(x, cache, cache, x, x, cache_seqlens=3), "capacity"),
        (lambda: fa2.flash_attn_with_kvcache(x, cache, cache, x, None), "k and v"),
        (lambda: fa2.flash_attn_with_kvcache(x, cache, cache, None, None, x, x), "rotary_cos"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    assert not cache.any()
