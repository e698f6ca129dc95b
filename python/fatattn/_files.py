"""Writing a file whole, or not at all."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path


def write_whole(
    path: str | os.PathLike[str], text: str, check: Callable[[Path], object] | None = None
) -> None:
    """`check` sees the draft, and may raise to keep the old file."""
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".fatattn-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if check:
            check(draft)
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise type(error)(f"{path} cannot be written: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
