"""The cache of flash_attn_with_kvcache: finding its rows, and appending to it."""

from typing import Any

import torch
from torch import Tensor

from fatattn.torch import append_kv

from ._conventions import check_tables, is_readable, places


def _inside(positions: Tensor, x: Tensor, table: Tensor) -> Tensor:
    """One for each token of x. Padding may stand past the table, which the CPU would refuse."""
    flat = positions.expand(x.shape[:-2]).flatten()
    return flat.where(flat < len(table), -1) if flat.is_cpu else flat


def _turn_alone(q: Tensor, positions: Tensor, tables: dict[str, Any]) -> None:
    """As a write of no heads."""
    none = q.new_empty(len(q), 0, q.shape[-1])
    caches = none.new_empty(2, 0, 1, *none.shape[1:])
    slots = torch.full_like(positions, -1)
    append_kv(none, none, caches[0], caches[1], slots, q=q, positions=positions, **tables)


class Cache:
    def __init__(
        self,
        batch: int,
        k_cache: Tensor,
        v_cache: Tensor,
        cache_seqlens: Tensor | int | None,
        cache_batch_idx: Tensor | None,
        cache_leftpad: Tensor | None,
        page_table: Tensor | None,
    ) -> None:
        if k_cache.ndim != 4 or v_cache.ndim != 4:
            raise ValueError("k_cache and v_cache must each have 4 axes")
        if isinstance(cache_seqlens, int):
            cache_seqlens = k_cache.new_full([batch], cache_seqlens, dtype=torch.int32)
        # Without a table, each row of the cache is one page.
        if cache_batch_idx is not None and page_table is None:
            page_table = cache_batch_idx[:, None]
        elif cache_batch_idx is not None and page_table is not None:
            rows = cache_batch_idx.clamp(0, len(page_table) - 1)
            page_table = page_table[rows].where((rows == cache_batch_idx)[:, None], -1)
        elif page_table is None and k_cache.shape[0] > batch:
            k_cache, v_cache = k_cache[:batch], v_cache[:batch]
        self.k, self.v, self.table = k_cache, v_cache, page_table
        self.lengths: Tensor | None = cache_seqlens
        self.leftpad = cache_leftpad
        self.capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])

    def _slots(self, sequences: Tensor, positions: Tensor) -> Tensor:
        size = self.k.shape[1]
        if self.table is not None:
            sequences = self.table[sequences, positions.clamp(0, self.capacity - 1) // size].long()
        return sequences * size + positions % size

    def append(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        rotary_cos: Tensor | None,
        rotary_sin: Tensor | None,
        rotary_interleaved: bool,
        scores: dict[str, Any],
        rotary_seqlens: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k_new: Tensor | None = None,
        attention_chunk: int = 0,
    ) -> Tensor:
        """Writes k and v, if there are any, after each sequence. Gives q, rotated as k was."""
        if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
            raise ValueError("k and v, like rotary_cos and rotary_sin, come both or not at all")
        if k is None or v is None:
            if rotary_cos is not None or cu_seqlens_k_new is not None:
                raise ValueError("rotary_cos and cu_seqlens_k_new apply only with new k and v")
            return q
        if self.lengths is None:
            raise ValueError("cache_seqlens must say where to append k and v")

        sequences, indices = places(k, cu_seqlens_k_new)
        positions = self.lengths[sequences] + indices
        is_kept = (positions >= 0) & (positions < self.capacity)
        if cu_seqlens_k_new is None:
            counts = k.shape[1]
        else:
            counts = cu_seqlens_k_new.diff()
            is_kept = is_kept & (indices >= 0) & (indices < counts[sequences])
        if is_readable(k) and (self.lengths + counts > self.capacity).any():
            raise ValueError(f"cache_seqlens and k together pass the capacity of {self.capacity}")
        slots = torch.where(is_kept, self._slots(sequences, positions), -1).flatten()
        written = k.flatten(0, -3), v.flatten(0, -3), self.k, self.v, slots
        if rotary_cos is None or rotary_sin is None:
            append_kv(*written)
        else:
            check_tables(k, rotary_cos, rotary_sin)
            starts = self.lengths if rotary_seqlens is None else rotary_seqlens
            if is_readable(k) and (starts + counts > len(rotary_cos)).any():
                raise ValueError(f"the new keys pass the {len(rotary_cos)} positions of rotary_cos")
            tables = {"cos": rotary_cos, "sin": rotary_sin, "interleaved": rotary_interleaved}
            turns = _inside(starts[sequences] + indices, k, rotary_cos)
            q = q.clone(memory_format=torch.contiguous_format)
            # Without an order among the queries, all stand at the first new position.
            is_ordered = scores["causal"] or scores["window"] != (None, None) or attention_chunk
            is_aligned = q.shape[:-2] == k.shape[:-2] and cu_seqlens_q is cu_seqlens_k_new
            if is_aligned and (is_ordered or (q.ndim == 4 and q.shape[1] == 1)):
                append_kv(*written, q=q.flatten(0, -3), positions=turns, **tables)
            else:
                append_kv(*written, positions=turns, **tables)
                owners, offsets = places(q, cu_seqlens_q)
                at = starts[owners] + offsets if is_ordered else starts[owners]
                _turn_alone(q.flatten(0, -3), _inside(at, q, rotary_cos), tables)
        self.lengths = self.lengths + counts
        return q

    def arguments(self) -> dict[str, Any]:
        """For `attention`."""
        if self.leftpad is None:
            return {"k": self.k, "v": self.v, "page_table": self.table, "kv_lens": self.lengths}
        # As pages of one token. A mask would let NaN in the padding through.
        positions = self.leftpad[:, None] + torch.arange(self.capacity, device=self.k.device)
        sequences = torch.arange(self.leftpad.shape[0], device=self.k.device)[:, None]
        lengths = self.capacity if self.lengths is None else self.lengths
        return {
            "k": self.k.flatten(0, 1)[:, None],
            "v": self.v.flatten(0, 1)[:, None],
            "page_table": self._slots(sequences, positions),
            "kv_lens": (lengths - self.leftpad).clamp(min=0),
        }
