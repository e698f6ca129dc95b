"""What the C library says of its build and of this machine."""

import json
from typing import Any

from . import _native


def library_info() -> dict[str, Any]:
    return dict(json.loads(_native.info()))
