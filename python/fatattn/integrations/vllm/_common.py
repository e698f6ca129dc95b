"""What the back ends for attention and for MLA share."""

from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

import fatattn
from fatattn.integrations._sizes import MOST_CHANNELS, TILE_KEYS

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def options(config: VllmConfig) -> fatattn.Options | None:
    if not envs.VLLM_BATCH_INVARIANT:
        return None
    if config.scheduler_config.enable_chunked_prefill or config.cache_config.enable_prefix_caching:
        raise fatattn.UnsupportedError(
            "fatattn's bits depend on where a prompt is cut, so VLLM_BATCH_INVARIANT needs "
            "--no-enable-chunked-prefill and --no-enable-prefix-caching"
        )
    return fatattn.Options(batch_invariant=True)


def refuse_given(backend: str, **arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise fatattn.UnsupportedError(f"the attention back end {backend} lacks {', '.join(given)}")


class CommonBackend(AttentionBackend):
    supported_dtypes = DTYPES

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(TILE_KEYS)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MOST_CHANNELS

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
