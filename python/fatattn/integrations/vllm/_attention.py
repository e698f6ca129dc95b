"""Ordinary attention over vLLM's paged cache. A step is one call, however the batch is mixed."""

from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

import fatattn

from ._common import CommonBackend, options, refuse_given
from ._names import BLOCK_FORMATS, NAME

_FP8_FORMATS = {"fp8": "fp8_e4m3", "fp8_e4m3": "fp8_e4m3", "fp8_e5m2": "fp8_e5m2"}
_BLOCK_CHANNELS = 32
_BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


def _row_size(format: str | None, channels: int) -> int:
    """In elements of the cache."""
    if format not in _BLOCK_BYTES:
        return channels
    return channels // _BLOCK_CHANNELS * _BLOCK_BYTES[format]


@dataclass
class Metadata:
    """The fields of vLLM's own that a step needs. Its wrappers add to it, as for local chunks."""

    num_actual_tokens: int
    query_start_loc: Tensor
    max_query_len: int
    seq_lens: Tensor
    max_seq_len: int
    block_table_tensor: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor


class Builder(AttentionMetadataBuilder):
    # fatattn plans from the lengths on the device, so there is nothing to build or to refresh.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Metadata:
        return Metadata(*(getattr(common_attn_metadata, field.name) for field in fields(Metadata)))

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        pass


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        refuse_given(NAME, **others)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.sinks, self.kv_sharing_target_layer_name = sinks, kv_sharing_target_layer_name
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self._window = (sliding_window - 1,) * 2 if sliding_window else None
        self._softcap = logits_soft_cap or None
        self._format = (
            kv_cache_dtype if kv_cache_dtype in BLOCK_FORMATS else _FP8_FORMATS.get(kv_cache_dtype)
        )
        self._options = options(get_current_vllm_config())

    def _pools(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Views of K and V, which share each row of [pages, heads, page_size], and their format."""
        rows = (kv_cache.view(torch.uint8) if self._format else kv_cache).transpose(1, 2)
        k, v = rows.tensor_split([_row_size(self._format, self.head_size)], -1)
        stored = {"k_format": self._format, "v_format": self._format}
        if self.kv_cache_dtype in _FP8_FORMATS:
            stored |= {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        return k, v, stored

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        k, v, stored = self._pools(layer, kv_cache)
        tokens = len(slot_mapping)
        fatattn.append_kv(key[:tokens], value[:tokens], k, v, slot_mapping, **stored)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        batch = attn_metadata
        if batch is None:  # vLLM is measuring memory
            return output.zero_()
        k, v, stored = self._pools(layer, kv_cache)
        q, out = query[: batch.num_actual_tokens], output[: batch.num_actual_tokens]

        def attend(causal: bool, kv_lens: Tensor, out: Tensor | None) -> Tensor:
            return fatattn.attention(
                q,
                k,
                v,
                causal=causal,
                scale=self.scale,
                window=self._window,
                softcap=self._softcap,
                sinks=self.sinks,
                alibi_slopes=self.alibi_slopes,
                cu_seqlens_q=batch.query_start_loc,
                max_seqlen_q=batch.max_query_len,
                max_seqlen_k=batch.max_seq_len,
                kv_lens=kv_lens,
                page_table=batch.block_table_tensor,
                out=out,
                options=self._options,
                **stored,
            )

        if isinstance(batch.causal, Tensor):
            # Diffusion models say it for each request. One with no keys gives zeros at no cost.
            causal_lens = batch.seq_lens * batch.causal.bool()
            attend(True, causal_lens, out).add_(attend(False, batch.seq_lens - causal_lens, None))
        else:
            attend(batch.causal, batch.seq_lens, out)
        return output


class Backend(CommonBackend):
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", *_FP8_FORMATS, *BLOCK_FORMATS)
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:
            return spec
        (format,) = (name for name, dtype in BLOCK_FORMATS.items() if dtype == spec.dtype)
        sizes = spec.head_size, spec.head_size_v
        if any(size % _BLOCK_CHANNELS for size in sizes):
            raise fatattn.UnsupportedError(
                f"a {format} cache needs head sizes that are multiples of 32, not {sizes}"
            )
        return replace(spec, state_content_bytes=_row_size(format, sum(sizes)))

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_non_causal = supports_per_head_quant_scales = supports_sink
