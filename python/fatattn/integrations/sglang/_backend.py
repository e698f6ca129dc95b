"""Ordinary attention over SGLang's paged cache. A step is one call, however the batch is mixed."""

import logging
from functools import partial
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.layout.paged_view import paged_kv_view
from torch import Tensor

from fatattn.integrations._sizes import TILE_KEYS
from fatattn.torch import append_kv, attention, merge

from ._drafts import Trees, drafts_trees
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
    tree_masks: Tensor | None  # then the lengths leave out the draft tokens


class Backend(AttentionBackend):
    forward_metadata: Step
    _lengths_before_drafts: Tensor

    def __init__(self, runner: Any) -> None:
        check(runner)
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self._page_size = runner.page_size
        self._is_in_capture = False
        self._trees = Trees(runner) if drafts_trees(runner) else None
        if self._page_size % TILE_KEYS:
            logger.warning("fatattn is faster with --page-size 16, or a multiple of it")

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph works out its own tables, and fatattn plans on the device."""
        if self._trees:
            self._trees.reserve(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def init_forward_metadata_out_graph(self, batch: Any, in_capture: bool = False) -> None:
        verifies = batch.forward_mode.is_target_verify()
        if in_capture and not verifies and not batch.forward_mode.is_decode_or_idle():
            raise refusal("whole CUDA graphs of prompts")
        self._is_in_capture = in_capture
        self._lengths_before_drafts = batch.seq_lens
        if verifies:
            self.update_verify_buffers_to_fill_after_draft(batch.spec_info, None)

    def update_verify_buffers_to_fill_after_draft(self, drafts: Any, _: int | None) -> None:
        """SGLang calls this too, if it planned the step before the drafts were made."""
        mask = getattr(drafts, "custom_mask", None)
        if self._trees and mask is not None and len(mask):  # an idle rank has none
            self._trees.read(mask, self._lengths_before_drafts)

    def init_forward_metadata_in_graph(self, batch: Any) -> None:
        if batch.forward_mode.is_idle():
            return
        # The scheduler may change the lengths and its table once this has run, so they are copied.
        lengths = {"kv_lens": batch.seq_lens.to(torch.int32, copy=True)}
        drafts = batch.spec_info.draft_token_num if batch.forward_mode.is_target_verify() else 0
        trees = self._trees if drafts else None
        if drafts and not trees:
            lengths["kv_lens"] += drafts
        is_unknown = self._is_in_capture or batch.seq_lens_cpu is None
        longest = None if is_unknown else int(batch.seq_lens_cpu.max()) + drafts
        lengths["max_seqlen_k"] = longest
        if not drafts and not batch.forward_mode.is_decode():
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
            trees.masks(len(batch.seq_lens)) if trees else None,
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
        rows = (-1,) if "cu_seqlens_q" in step.lengths else (len(places.page_table), -1)
        attend = partial(
            attention,
            q.reshape(*rows, layer.tp_q_head_num, layer.qk_head_dim),
            scale=layer.scaling,
            softcap=layer.logit_cap or None,
        )
        cached = {"sinks": sinks, "page_table": places.page_table, **step.lengths, **scales}
        if step.tree_masks is None:
            window = layer.sliding_window_size
            out = attend(
                k_cache,
                v_cache,
                causal=layer.attn_type == AttentionType.DECODER,
                window=(window, window) if window >= 0 else None,
                **cached,
            )
        elif k is None or v is None:
            raise refusal("trees of drafts in layers that share a cache")
        else:  # a mask over all keys would be as long as the cache
            own = (x.unflatten(0, rows) for x in (k, v))
            parts = (
                attend(k_cache, v_cache, return_lse=True, **cached),
                attend(*own, mask=step.tree_masks, return_lse=True),
            )
            out, _ = merge(*zip(*parts, strict=True))
        return out.view(len(q), -1).to(layer.out_dtype or out.dtype)

    forward_decode = forward_extend
