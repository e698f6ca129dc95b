"""sgl-kernel's MLA decoding interface."""

from .attention import cutlass_mla_decode, cutlass_mla_get_workspace_size

__all__ = ["cutlass_mla_decode", "cutlass_mla_get_workspace_size"]
