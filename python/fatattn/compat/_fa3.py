"""What FlashAttention-3 adds to attention: fp8 queries, `qv`, chunks and unused queries."""

from typing import Any

import torch
from torch import Tensor

from fatattn._errors import refuse_argument
from fatattn._options import Options
from fatattn.torch import mla

from ._conventions import heads_first, padded_attention, places, split_options, whole

_MLA_ARGUMENTS = ("scale", "causal", "cu_seqlens_q", "max_seqlen_q", "kv_lens", "page_table")


def scheduling(num_splits: int, sm_margin: int) -> Options | None:
    if sm_margin:
        refuse_argument("sm_margin", "fatattn's kernels use every multiprocessor")
    return split_options("num_splits", num_splits)


def widened(x: Any) -> Any:
    return x.to(torch.bfloat16) if x is not None and x.element_size() == 1 else x


def _descaled(x: Tensor, cu_seqlens: Tensor | None, *descales: Tensor | None) -> Tensor:
    """Each descale is [B, Hkv]."""
    given = [descale for descale in descales if descale is not None]
    if not given:
        return x
    factors = (given[0] if len(given) == 1 else given[0] * given[1])[places(x, cu_seqlens)[0]]
    grouped = x.unflatten(-2, (factors.shape[-1], -1)) * factors[..., None, None]
    return grouped.flatten(-3, -2).to(x.dtype)


def _longest(lengths: Tensor | None, most: int) -> int:
    """max_seqlen_q and max_seqlen_k may be too low, and so cannot size a mask."""
    if lengths is None or not lengths.numel() or torch.compiler.is_compiling():
        return most
    if lengths.is_cuda and torch.cuda.is_current_stream_capturing():
        return most
    return min(max(int(lengths.max()), 1), most)


def _chunk_mask(q: Tensor, k: Tensor, chunk: int, arguments: dict[str, Any]) -> Tensor:
    """[B, 1, Sq, Sk]: a query sees the keys of the chunk that holds its own position."""
    table, offsets = arguments.get("page_table"), arguments.get("cu_seqlens_q")
    lengths = arguments.get("kv_lens")
    if lengths is None and arguments.get("cu_seqlens_k") is not None:
        lengths = arguments["cu_seqlens_k"].diff()
    queries = _longest(None if offsets is None else offsets.diff(), q.shape[-3])
    keys = _longest(lengths, k.shape[-3] * (1 if table is None else table.shape[1]))
    firsts = (keys if lengths is None else lengths) - (
        queries if offsets is None else offsets.diff()
    )
    firsts = firsts[:, None] if isinstance(firsts, Tensor) else firsts
    positions = firsts + torch.arange(queries, device=q.device)[None]
    return (positions // chunk)[:, None, :, None] == torch.arange(keys, device=q.device) // chunk


def _without_unused_queries(seqused_q: Tensor, arguments: dict[str, Any]) -> dict[str, Any]:
    """Each sequence's unused queries become a sequence of their own, which has no keys."""

    def interleaved(even: Tensor, odd: Tensor) -> Tensor:
        return torch.stack([even, odd.to(even.dtype)], 1).flatten()

    queries, keys, lengths = (
        arguments[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "kv_lens")
    )
    return arguments | {
        "cu_seqlens_q": torch.cat(
            [interleaved(queries[:-1], queries[:-1] + seqused_q), queries[-1:]]
        ),
        "cu_seqlens_k": torch.cat([interleaved(keys[:-1], keys[1:]), keys[-1:]]),
        "kv_lens": None if lengths is None else interleaved(lengths, torch.zeros_like(lengths)),
    }


def _with_qv(q: Tensor, qv: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
    """The score also has qv.v, which over one KV head is `mla`."""
    if arguments["scale"] is None:
        arguments["scale"] = (q.shape[-1] + qv.shape[-1]) ** -0.5
    extras = [arguments.get(name) for name in ("softcap", "mask", "cu_seqlens_k")]
    is_plain = all(extra is None for extra in (*extras, *arguments["window"]))
    if not is_plain or k.shape[-2] > 1 or k.element_size() == 1:
        return padded_attention(torch.cat([q, qv], -1), torch.cat([k, v], -1), v, **arguments)
    names = *_MLA_ARGUMENTS, "return_lse", "options"
    kept = {name: arguments[name] for name in names if name in arguments}
    result = mla(qv, v[:, :, 0], q_rope=q, k_rope=k[:, :, 0], v_dim=v.shape[-1], **kept)
    return result if arguments["return_lse"] else (result, None)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    attention_chunk: int,
    seqused_q: Tensor | None = None,
    **arguments: Any,
) -> Any:
    q_descale, k_descale, v_descale = descales
    offsets = arguments.get("cu_seqlens_q")
    q = _descaled(widened(q), offsets, q_descale, k_descale)
    if seqused_q is not None:
        arguments = _without_unused_queries(seqused_q, arguments)
    if attention_chunk:
        arguments["mask"] = _chunk_mask(q, k, whole(attention_chunk), arguments)
    if qv is None:
        out, lse = padded_attention(q, k, v, **arguments)
    else:
        out, lse = _with_qv(q, _descaled(widened(qv), offsets, v_descale), k, v, **arguments)
    out = _descaled(out, offsets, v_descale)
    return out if lse is None else (out, heads_first(lse, -torch.inf if k.numel() else torch.inf))
