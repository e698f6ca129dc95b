"""The library's statuses and warnings, as Python's."""

import sys
import warnings
from typing import Any, NoReturn


class UnsupportedError(ValueError, RuntimeError):
    """The call is valid, but the build, a forced tier, `strict` or autograd rules it out."""

    __module__ = "fatattn"


class FallbackWarning(UserWarning):
    """This call cannot take the GPU's quickest way. It is given once for each cause."""

    __module__ = "fatattn"


_EXCEPTIONS: dict[int, type[Exception]] = {1: ValueError, 2: TypeError, 3: UnsupportedError}
_warned: set[str] = set()


def raise_status(status: int, message: bytes) -> NoReturn:
    raise _EXCEPTIONS.get(status, RuntimeError)(message.decode(errors="replace"))


def refuse_dtype(name: str, array: Any) -> NoReturn:
    dtype = getattr(array, "dtype", "of a type")
    raise TypeError(
        f"{name} is {dtype}, which fatattn does not take. Values are float16, bfloat16 or float32; "
        "caches may also be float8 or uint8; indices are int32 or int64"
    )


def refuse_argument(name: str, reason: str) -> NoReturn:
    """For an argument of another library's interface."""
    raise UnsupportedError(f"{name} is not supported: {reason}")


def warn_once(operation: str, cause: str) -> None:
    _warn(f"{operation} falls back to the simt tier. The tensor-core kernel was refused: {cause}.")


def warn_of_small_workspace() -> None:
    _warn(
        "attention reads a prompt's cache in place, or MLA gets a general kernel, which is slower: "
        "workspace is smaller than explain(...).workspace_bytes."
    )


def _warn(message: str) -> None:
    if message in _warned:
        return
    level = 1
    while sys._getframe(level - 1).f_globals.get("__name__", "").startswith("fatattn."):
        level += 1
    warnings.warn(message, FallbackWarning, stacklevel=level)
    # Not reached if the warning is an error, which must then repeat.
    _warned.add(message)
