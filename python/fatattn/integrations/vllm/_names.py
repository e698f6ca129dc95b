"""The back ends and cache types that vLLM learns of. Their code is imported only when chosen."""

import torch
from vllm.config.cache import is_known_kv_cache_dtype, register_kv_cache_dtype
from vllm.v1.attention.backends.mla.prefill.registry import (
    MLAPrefillBackendEnum,
    register_mla_prefill_backend,
)
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import KVQuantMode

NAME, MLA_NAME, SPARSE_NAME = "FATATTN", "FATATTN_MLA", "FATATTN_MLA_SPARSE"
# A cache's spec holds its element type but not its format's name, so each has a type of its own.
BLOCK_FORMATS = {"q8_0": torch.int8, "q4_0": torch.uint8}


class _BlockFormat:
    name: str

    def torch_dtype(self) -> torch.dtype:
        return BLOCK_FORMATS[self.name]

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


def add_names() -> None:
    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__package__}._attention.Backend")
        register_backend(MLA_NAME, f"{__package__}._mla.Backend")
        register_backend(SPARSE_NAME, f"{__package__}._sparse.Backend")
    if NAME not in MLAPrefillBackendEnum.__members__:
        register_mla_prefill_backend(NAME, f"{__package__}._mla.Prefill")
    for name in BLOCK_FORMATS:
        if not is_known_kv_cache_dtype(name):
            register_kv_cache_dtype(name)(type(name, (_BlockFormat,), {"name": name}))
