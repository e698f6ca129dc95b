"""What the commands share: the machine's description, tables and progress bars."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from fatattn._info import library_info

Item = TypeVar("Item")


def usable_device(ordinal: int) -> dict[str, Any]:
    """One GPU's description; raises, saying why, if this build cannot run on it."""
    info = library_info()
    if info["problem"]:
        raise RuntimeError(info["problem"])
    if not 0 <= ordinal < len(info["devices"]):
        raise ValueError(f"--device is {ordinal}, but there are {len(info['devices'])} GPU(s)")
    device: dict[str, Any] = info["devices"][ordinal]
    if device["problem"]:
        raise RuntimeError(device["problem"])
    return device


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[int] = ()
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, header in enumerate(headers):
        table.add_column(header, justify="right" if column in numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe gets whole lines
    console.print(table)


def with_progress(items: Sequence[Item], description: str) -> Iterable[Item]:
    """The bar goes to stderr, and only if that is a terminal."""
    console = Console(stderr=True)
    return track(
        items, description, console=console, transient=True, disable=not console.is_terminal
    )
