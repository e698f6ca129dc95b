"""What the dense and the sparse back end for MLA share: the latent cache and the call on it."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

import fatattn

from ._common import CommonBackend, options, refuse_given

_FORMATS = {"fp8": "fp8_e4m3", "fp8_e4m3": "fp8_e4m3", "fp8_ds_mla": "fp8_ds_mla"}

Query: TypeAlias = Tensor | tuple[Tensor, Tensor]


class LatentLayer:
    """It stands before one of vLLM's classes, which takes the arguments."""

    supports_pcp = False
    scale: float
    kv_lora_rank: int

    def __init__(self, **layer: Any) -> None:
        lacking = "alibi_slopes", "sliding_window", "logits_soft_cap"
        refuse_given("for MLA", **{name: layer[name] for name in lacking})
        super().__init__(**layer)
        self.supports_quant_query_input = False
        self._format = _FORMATS.get(layer["kv_cache_dtype"])
        self._options = options(get_current_vllm_config())

    def _stored(self, cache: Tensor, scale: Tensor) -> dict[str, Any]:
        return {
            "cache": cache.view(torch.uint8) if self._format else cache,
            "cache_format": self._format,
            "cache_scale": scale if self._format == "fp8_e4m3" else None,
        }

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            slots = slot_mapping.flatten()
            latent, k_rope = kv_c_normed[: len(slots)], k_pe[: len(slots), 0]
            stored = self._stored(kv_cache, k_scale)
            fatattn.append_latent(latent, slots=slots, k_rope=k_rope, **stored)

    def _attend(self, q: Query, cache: Tensor, layer: Any, **keys: Any) -> tuple[Tensor, None]:
        latent, q_rope = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], -1)
        stored = self._stored(cache, layer._k_scale)
        if self._format != "fp8_ds_mla":  # which knows where its rope channels are
            stored["cache"], stored["k_rope"] = stored["cache"].tensor_split(
                [self.kv_lora_rank], -1
            )
        out = fatattn.mla(
            latent,
            scale=self.scale,
            q_rope=q_rope,
            v_dim=self.kv_lora_rank,
            out=torch.empty_like(latent, memory_format=torch.contiguous_format),
            options=self._options,
            **stored,
            **keys,
        )
        return out, None


class LatentBackend(CommonBackend):
    supported_kv_cache_dtypes = ("auto", "float16", "bfloat16", *_FORMATS)

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size == 576  # the only size that has kernels on tensor cores
