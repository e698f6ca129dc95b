"""The header's version. FATATTN_VARIANT=cu12 adds the local label +cu12, which PyPI refuses."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

HEADER = Path(__file__).parents[2] / "native/include/fatattn/fatattn.h"


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, str]:
    (version,) = re.findall(r'#define FATATTN_VERSION "(.+)"', HEADER.read_text())
    variant = os.environ.get("FATATTN_VARIANT", "").strip().lower()
    if not re.fullmatch("[a-z0-9]*", variant):
        raise ValueError(f"FATATTN_VARIANT is {variant!r}; it must be letters and digits, as cu12")
    return {"version": f"{version}+{variant}" if variant else version}
