"""Attention over a cache that is divided among the ranks of a process group."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fatattn._operations import flag, window_sides
from fatattn._options import Options

from ._functions import attention, merge


def _from_all_ranks(own: Tensor, group: Any) -> Tensor:
    stack = own.new_empty(dist.get_world_size(group), *own.shape)
    dist.all_gather(list(stack), own.contiguous(), group=group)
    return stack


def _visible(queries: int, keys: int, lengths: Tensor, window: Any, group: Any) -> Tensor:
    """[B, 1, Sq, Sk]. Positions depend on the other ranks' lengths, which only the device knows."""
    keys_from_here = _from_all_ranks(lengths.long(), group)[dist.get_rank(group) :].sum(0)
    positions = keys_from_here[:, None] + torch.arange(-queries, 0, device=lengths.device)
    positions, columns = positions[:, None, :, None], torch.arange(keys, device=lengths.device)
    left, right = window
    if left is None:
        return columns <= positions + right
    is_reached = columns >= positions - left
    return is_reached if right is None else is_reached & (columns <= positions + right)


def sharded_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    kv_lens: Tensor | None = None,
    page_table: Tensor | None = None,
    k_format: str | None = None,
    v_format: str | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    return_lse: bool = False,
    options: Options | None = None,
) -> Any:
    """`attention` over the keys of all ranks, in rank order. Every rank gets the whole result.

    All ranks of `group` call it, with the same `q` [B, Sq, H, D] and settings. `k`, `v`, `kv_lens`
    and `page_table` describe the rank's own keys, of which there may be none.
    """
    left, right = (None, None) if window is None else window_sides(window)
    if min(left or 0, right or 0) < 0:
        raise ValueError(f"window is {window}; a side cannot be negative. None leaves it open")
    if q.ndim != 4:
        raise ValueError(f"q has shape {list(q.shape)}; it must be [B, Sq, H, D]")
    is_causal = flag("causal", causal)
    # The last query has no right side.
    right = None if q.shape[1] == 1 else 0 if is_causal else right
    mask = None
    if left is not None or right is not None:
        keys = k.shape[1] * (1 if page_table is None else page_table.shape[-1])
        lengths = q.new_full(q.shape[:1], keys, dtype=torch.long) if kv_lens is None else kv_lens
        mask = _visible(q.shape[1], keys, lengths, (left, right), group)
    out, lse = attention(
        q, k, v, scale=scale, softcap=softcap, sinks=None if dist.get_rank(group) else sinks,
        mask=mask, kv_lens=kv_lens, page_table=page_table, k_format=k_format, v_format=v_format,
        k_scale=k_scale, v_scale=v_scale, return_lse=True, options=options,
    )  # fmt: skip
    parts = _from_all_ranks(torch.cat([out.float(), lse[..., None]], -1), group)
    out, lse = merge(parts[..., :-1], parts[..., -1])
    return (out.to(q.dtype), lse) if return_lse else out.to(q.dtype)
