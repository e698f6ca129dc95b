"""The calls of a saved call log, as workloads."""

import json
import reprlib
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from fatattn._types import FORMAT_CODES

from .workload import Attention, Kda, Mla, Tunable

_NEWEST_VERSION = 1
_MOST_BYTES = 16 << 20
_MOST_NOTES = 20
_KINDS: dict[str, type[Tunable]] = {"attention": Attention, "mla": Mla, "kda": Kda}
_WORDS: dict[str, list[Any]] = {
    "dtype": ["fp32", "fp16", "bf16"],
    "k_format": list(FORMAT_CODES),
    "v_format": list(FORMAT_CODES),
    "gate": ["bounded", "softplus", "scalar"],
    "causal": [False, True],
}


def _value(shape: dict[str, Any], name: str) -> Any:
    value: Any = shape.get(name)
    if name in _WORDS:
        if value not in _WORDS[name]:
            raise ValueError(f"{name} is {reprlib.repr(value)}; it must be one of {_WORDS[name]}")
        return value
    if type(value) not in (int, float) or value % 1 or not 0 <= value < 1 << 40:
        raise ValueError(f"{name} is {reprlib.repr(value)}; it must be a whole number from 0 up")
    return int(value)


def _workload(row: Any) -> Tunable | str:
    """Or else why there is none."""
    if not isinstance(row, dict) or not isinstance(shape := row.get("shape"), dict):
        raise ValueError("it has no shape")
    kind = _KINDS.get(str(row.get("operation")))
    if not kind:
        return f"{row.get('operation')!s:.40} has no settings to tune"
    names = [
        field.name for field in fields(kind) if field.name not in ("model", "masked", "drafts")
    ]
    values = {name: _value(shape, name) for name in names}
    if not all(value for name, value in values.items() if name not in ("page_size", "causal")):
        return "it has nothing to compute"
    latent = [shape.get(name) for name in ("dim", "value_dim", "k_format")]
    if kind is Mla and latent != [576, 512, values["dtype"]]:
        return "mla has settings only for 576/512 channels of one type"
    name = "{} {heads}/{kv_heads}x{dim}".format(
        kind.operation, **{"kv_heads": 1, "dim": 576} | values
    )
    return kind(name, **values)


def logged_workloads(path: Path) -> list[Tunable]:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} is too large for a call log: the limit is {_MOST_BYTES} bytes")
    try:
        log = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not a saved call log: {error}") from None
    if not isinstance(log, dict) or log.get("format") != "fatattn call log":
        raise ValueError(f'{path} is not a saved call log: it lacks "format": "fatattn call log"')
    if log.get("version") not in range(1, _NEWEST_VERSION + 1):
        raise ValueError(
            f"{path} has version {reprlib.repr(log.get('version'))}; "
            f"this fatattn reads up to {_NEWEST_VERSION}"
        )
    workloads, left_out = [], []
    for number, row in enumerate(log["rows"] if isinstance(log.get("rows"), list) else [], 1):
        try:
            found = _workload(row)
        except ValueError as error:
            raise ValueError(f"{path} is damaged: in row {number}, {error}") from None
        if isinstance(found, str):
            left_out.append(f"row {number} of {path} is left out: {found}")
        else:
            workloads.append(found)
    if len(left_out) > _MOST_NOTES:
        left_out[_MOST_NOTES:] = [f"so are {len(left_out) - _MOST_NOTES} more rows"]
    for note in left_out:
        print(note, file=sys.stderr)
    if not workloads:
        raise ValueError(f"{path} has no call of attention, mla or kda")
    return list(dict.fromkeys(workloads))
