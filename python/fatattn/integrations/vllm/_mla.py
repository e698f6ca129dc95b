"""Dense MLA. Short requests attend to the latent cache; vLLM expands it for the longer ones."""

from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import fatattn

from ._common import DTYPES, options
from ._latent import LatentBackend, LatentLayer, Query
from ._names import MLA_NAME, NAME

# Expanding a key costs DeepSeek as many products as it then saves for 170 queries.
_MOST_LATENT_QUERIES = 128


class Builder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = _MOST_LATENT_QUERIES


class Impl(LatentLayer, MLACommonImpl):
    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        # vLLM chooses this apart, and right after. One flag should choose both.
        config = get_current_vllm_config().attention_config
        if config.mla_prefill_backend is None:
            config.mla_prefill_backend = MLAPrefillBackendEnum[NAME]

    def forward_mqa(
        self, q: Query, kv_c_and_k_pe_cache: Tensor, attn_metadata: MLACommonMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        return self._attend(
            q,
            kv_c_and_k_pe_cache,
            layer,
            # The short requests come first.
            cu_seqlens_q=attn_metadata.query_start_loc[: attn_metadata.num_decodes + 1],
            max_seqlen_q=min(attn_metadata.max_query_len, _MOST_LATENT_QUERIES),
            kv_lens=attn_metadata.decode.seq_lens,
            page_table=attn_metadata.decode.block_table,
        )


class Prefill(MLAPrefillBackend):
    supported_dtypes = DTYPES

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._options = options(self.vllm_config)

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def _attend(self, *qkv: Tensor, return_lse: bool, **arguments: Any) -> Any:
        result = fatattn.attention(
            *qkv, scale=self.scale, return_lse=return_lse, options=self._options, **arguments
        )
        # vLLM merges by [heads, tokens].
        return (result[0], result[1].T.contiguous()) if return_lse else result

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        starts, most = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        lists = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        hints = {"max_seqlen_q": most, "max_seqlen_k": most}
        return self._attend(
            q, k, v, return_lse=return_softmax_lse, causal=True, out=out, **lists, **hints
        )

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> Any:
        lists = {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_k": chunk.cu_seq_lens}
        hints = {"max_seqlen_q": chunk.max_query_len, "max_seqlen_k": chunk.max_seq_len}
        return self._attend(q, k, v, return_lse=True, out=out, **lists, **hints)


class Backend(LatentBackend, MLACommonBackend):
    @staticmethod
    def get_name() -> str:
        return MLA_NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder
