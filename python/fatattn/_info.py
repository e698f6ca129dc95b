"""What the C library says of its build and of this machine."""

import json
from typing import Any

from . import _native


def library_info() -> dict[str, Any]:
    return dict(json.loads(_native.info()))


def runs_as_turing(device: dict[str, Any]) -> bool:
    """A later card does too, if it loads Turing's PTX."""
    return any(
        name.endswith("_mma") and image.endswith("_75") for name, image in device["images"].items()
    )
