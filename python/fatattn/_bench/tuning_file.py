"""Writing tuning files. Only the C library judges them."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fatattn._files import write_whole
from fatattn._info import library_info

VARIABLE = "FATATTN_TUNING"
_CARD = "name", "sm", "multiprocessors"
_LENGTHS = "batch", "queries", "capacity"
_SIZES = "operation", "dtype", "k_format", "v_format", "heads", "kv_heads", "dim", "value_dim"

Json = dict[str, Any]


@contextmanager
def using(path: Path | None) -> Iterator[None]:
    earlier = os.environ.get(VARIABLE, "")
    os.environ[VARIABLE] = str(path or "")
    try:
        yield
    finally:
        os.environ[VARIABLE] = earlier


def shape_class(shape: Json) -> tuple[Any, ...]:
    """Equal for the shapes that share a row."""
    lengths = (max(int(shape[name]) - 1, 0).bit_length() for name in _LENGTHS)
    return *(shape[name] for name in _SIZES), *lengths


def document(device: Json, rows: list[Json]) -> Json:
    gpu = {name: device[name] for name in _CARD} | {"rows": rows}
    return {"format": "fatattn tuning", "version": 1, "gpus": [gpu]}


def _check(path: Path) -> None:
    with using(path):
        if problem := library_info()["tuning_file"]["problem"]:
            raise ValueError(f"{problem}. Nothing was written.")


def check_destination(path: Path) -> None:
    """Fails before the sweep, if its result could not be added to `path`."""
    if path.exists():
        _check(path)
    if not os.access(path.resolve().parent, os.W_OK):
        raise ValueError(f"{path} cannot be written: its folder is missing or read-only")


def update(path: Path, device: Json, shapes: list[Json], rows: list[Json]) -> None:
    """Replaces this card's rows for `shapes` with `rows`, and keeps all else."""
    folder = os.open(path.resolve().parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)  # several cards may be tuned at once
        check_destination(path)
        fresh = document(device, [])
        whole = json.loads(path.read_bytes()) if path.exists() else fresh
        own = [gpu for gpu in whole["gpus"] if all(gpu[name] == device[name] for name in _CARD)]
        if not own:
            whole["gpus"] += (own := fresh["gpus"])
        swept = set(map(shape_class, shapes))
        kept = [row for row in own[0]["rows"] if shape_class(row["shape"]) not in swept]
        own[0]["rows"] = kept + rows
        write_whole(path, json.dumps(whole, indent=1) + "\n", _check)
    finally:
        os.close(folder)
