"""Ordinary attention over SGLang's paged cache. A step is one call, however the batch is mixed."""

import logging
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from torch import Tensor

from fatattn.integrations._sizes import TILE_KEYS
from fatattn.torch import append_kv, attention

from ._limits import FP8_DTYPES, check, refusal

_WINDOW = IdSpaceKind.SLIDING_WINDOW

logger = logging.getLogger(__name__)


class Places(NamedTuple):
    """Where a batch lies in one pool. Layers with a window may have a pool of their own."""

    page_table: Tensor
    slots: Tensor


class Step(NamedTuple):
    lengths: dict[str, Any]
    in_full_pool: Places
    in_window_pool: Places | None


class Backend(AttentionBackend):
    forward_metadata: Step

    def __init__(self, runner: Any) -> None:
        check(runner)
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self._page_size = runner.page_size
        self._is_in_capture = False
        if self._page_size % TILE_KEYS:
            logger.warning("fatattn is faster with --page-size 16, or a multiple of it")

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is none: a graph works out its own tables, and fatattn plans on the device."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, batch: Any, in_capture: bool = False) -> None:
        if in_capture and not batch.forward_mode.is_decode_or_idle():
            raise refusal("whole CUDA graphs of prompts")
        self._is_in_capture = in_capture

    def init_forward_metadata_in_graph(self, batch: Any) -> None:
        if batch.forward_mode.is_idle():
            return
        # The scheduler may change the lengths and its table once this has run, so they are copied.
        lengths = {"kv_lens": batch.seq_lens.to(torch.int32, copy=True)}
        longest = None if self._is_in_capture else int(batch.seq_lens_cpu.max())
        lengths["max_seqlen_k"] = longest
        if not batch.forward_mode.is_decode():
            lengths["cu_seqlens_q"] = torch.nn.functional.pad(
                batch.extend_seq_lens.cumsum(0), (1, 0)
            )
            lengths["max_seqlen_q"] = max(batch.extend_seq_lens_cpu)
        tokens = self.req_to_token_pool.req_to_token
        page_starts = tokens[batch.req_pool_indices, : longest : self._page_size]

        def places(page_starts: Tensor, slots: Tensor) -> Places:
            return Places(page_starts // self._page_size, slots)

        ids = page_starts, batch.out_cache_loc
        self.forward_metadata = Step(
            lengths,
            places(*ids),
            places(*(self.runner_ids.ids_in(_WINDOW, own) for own in ids))
            if self.kv_layers.routes_to(_WINDOW)
            else None,
        )

    def _cache(self, layer: Any) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """K and V as [pages, page_size, heads, channels], and their scales."""
        k, v = self.kv_layers.read(layer.layer_id).kv()
        scales = {}
        if k.dtype in FP8_DTYPES:
            scales["k_scale"] = layer.k_scale_float or layer.k_scale
            scales["v_scale"] = layer.v_scale_float or layer.v_scale
        return (
            paged_kv_view(k, self._page_size, layer.tp_k_head_num, layer.qk_head_dim),
            paged_kv_view(v, self._page_size, layer.tp_v_head_num, layer.v_head_dim),
            scales,
        )

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if given := [name for name, value in others.items() if value is not None]:
            raise refusal(", ".join(given))
        step = self.forward_metadata
        places = step.in_full_pool
        if step.in_window_pool and self.kv_layers.plays(layer.layer_id, _WINDOW):
            places = step.in_window_pool
        k_cache, v_cache, scales = self._cache(layer)
        if save_kv_cache and k is not None:
            append_kv(k, v, k_cache, v_cache, places.slots[: len(k)], **scales)
        rows = (len(q),) if "cu_seqlens_q" in step.lengths else (len(q), 1)
        window = layer.sliding_window_size
        out = attention(
            q.reshape(*rows, layer.tp_q_head_num, layer.qk_head_dim),
            k_cache,
            v_cache,
            causal=layer.attn_type == AttentionType.DECODER,
            scale=layer.scaling,
            window=(window, window) if window >= 0 else None,
            softcap=layer.logit_cap or None,
            sinks=sinks,
            page_table=places.page_table,
            **step.lengths,
            **scales,
        )
        return out.view(len(q), -1).to(layer.out_dtype or out.dtype)

    forward_decode = forward_extend
