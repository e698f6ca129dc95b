from .norm import FusedRMSNormGated

__all__ = ["FusedRMSNormGated"]
