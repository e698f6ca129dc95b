"""Sparse MLA. vLLM's indexer lists each token's keys, and prompts read them as decodes do."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view
from vllm.v1.kv_cache_interface import AttentionSpec

from ._latent import LatentBackend, LatentLayer, Query
from ._names import SPARSE_NAME


class Builder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)


class Impl(LatentLayer, SparseMLACommonImpl):
    supports_dense_mha_prefill = False
    group_conversion_decode_only = True

    def _forward_mqa_kernel(
        self,
        q: Query,
        kv_cache: Tensor,
        topk_indices: Tensor,
        valid_counts: Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[Tensor, None]:
        # vLLM counts slots in rows of the whole allocation, and puts the valid ones first.
        rows, _ = flat_kv_row_view(kv_cache, block_size)
        lists = {"indices": topk_indices, "index_lens": valid_counts[:, None]}
        return self._attend(q, rows[:, None], layer, **lists)


class Backend(LatentBackend):
    @staticmethod
    def get_name() -> str:
        return SPARSE_NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return align_blocks_to_rows(spec)
