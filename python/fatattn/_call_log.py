"""A tally of the calls that a piece of code makes."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _native
from ._files import write_whole


class CallLog:
    """Print it for a table. Reading it waits for the calls so far."""

    __module__ = "fatattn"

    def __init__(self) -> None:
        self._open: object = None
        self._texts = "", ""

    def _read(self) -> tuple[str, str]:
        if self._open is not None:
            self._texts = _native.read_call_log(self._open)
        return self._texts

    @property
    def rows(self) -> list[dict[str, Any]]:
        """By operation, shape and kernel, the costliest first."""
        return list(json.loads(self._read()[1])["rows"])

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON, which `fatattn tune` and `fatattn bench` take as `--shapes`."""
        write_whole(path, self._read()[1])

    def __str__(self) -> str:
        return self._read()[0].rstrip()


@contextmanager
def call_log() -> Iterator[CallLog]:
    """Logs every thread's calls until the block ends."""
    log = CallLog()
    log._open = _native.open_call_log()
    try:
        yield log
    finally:
        try:
            log._read()
        finally:
            log._open = None
