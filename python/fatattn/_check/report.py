"""The file that `fatattn check --report` writes, for a bug report."""

import json
import platform
from typing import Any

from fatattn._files import write_whole

# Only what is named here is copied, so that nothing personal can come along.
_OF_LIBRARY = "version", "cuda_runtime", "cuda_driver"
_OF_GPU = "ordinal", "name", "sm", "multiprocessors", "shared_memory", "images"


def write_report(path: str, info: dict[str, Any], verdict: dict[str, Any]) -> None:
    tuning = info["tuning_file"]
    failures = verdict["failures"]
    if tuning:
        failures = [text.replace(tuning["path"], "<the tuning file>") for text in failures]
    report = {
        **{name: info[name] for name in _OF_LIBRARY},
        "processor": platform.machine(),
        "has_tuning_file": bool(tuning),
        "gpus": [{name: device[name] for name in _OF_GPU} for device in info["devices"]],
        **verdict,
        "failures": failures,
    }
    write_whole(path, json.dumps(report, indent=2) + "\n")
