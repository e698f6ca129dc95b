"""Fast attention kernels for NVIDIA GPUs, for NumPy, PyTorch and CuPy arrays."""

from importlib import import_module
from types import ModuleType

from . import _native
from ._call_log import CallLog, call_log
from ._errors import FallbackWarning, UnsupportedError
from ._explain import Decision, explain
from ._operations import (
    append_kv,
    append_latent,
    attention,
    dequantize,
    gated_norm,
    kda,
    merge,
    mla,
    quantize,
    select_keys,
    short_conv,
)
from ._options import Options

__version__: str = _native.version()

__all__ = [
    "CallLog",
    "Decision",
    "FallbackWarning",
    "Options",
    "UnsupportedError",
    "append_kv",
    "append_latent",
    "attention",
    "call_log",
    "dequantize",
    "explain",
    "gated_norm",
    "kda",
    "merge",
    "mla",
    "quantize",
    "select_keys",
    "short_conv",
]


def __getattr__(name: str) -> ModuleType:
    # Loaded on first use, because they import frameworks.
    if name in ("compat", "reference", "torch", "transformers"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module 'fatattn' has no attribute {name!r}")
