"""A new project of kernels: the example under another name, with its own copy of fatkernels."""

import ast
import keyword
import re
import shutil
import sys
import tempfile
from pathlib import Path

from . import _native

_PACKAGE = Path(_native.__file__).parent
_EXAMPLE = _PACKAGE / "share/custom_kernel"
_NOT_SOURCE = "__pycache__"
_LONGEST_NAME = 64


def _example_files() -> list[Path]:
    return [path for path in _EXAMPLE.rglob("*.*") if _NOT_SOURCE not in path.parts[-2:]]


def _taken_names() -> set[str]:
    """Those that would shadow something that the project imports or defines."""
    names = {"fatattn", "fatkernels", "build", "cupy", "jax", "nanobind", "numpy"}
    for file in _EXAMPLE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Name | ast.FunctionDef):
                names.add(node.id if isinstance(node, ast.Name) else node.name)
    return names - {"gram", "_gram"} | sys.stdlib_module_names


def _check_name(name: str) -> None:
    # It names a module, a distribution, C functions and environment variables.
    if not re.fullmatch(r"[A-Za-z](\w*[A-Za-z0-9])?", name, re.ASCII) or keyword.iskeyword(name):
        raise ValueError(
            f"{name[:_LONGEST_NAME]!r} is not an identifier such as my_kernels. Use ASCII letters, "
            "digits and inner underscores, start with a letter, and avoid Python's keywords"
        )
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"the name has {len(name)} characters; it may have {_LONGEST_NAME}")
    if {name, f"_{name}"} & _taken_names():
        raise ValueError(f"{name!r} is taken by Python, or by something that the project uses")


def create_project(name: str) -> Path:
    """Makes the folder `name`, whole or not at all."""
    _check_name(name)
    folder = Path(name).absolute()
    if folder.is_symlink() or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise FileExistsError(f"{folder} exists already; nothing was written")

    def renamed(text: str) -> str:
        pattern = r"(?<![A-Za-z])(?:gram|GRAM)(?![A-Za-z])|(?<=lib)gram"
        return re.sub(pattern, lambda old: name.upper() if old[0].isupper() else name, text)

    with tempfile.TemporaryDirectory(prefix=".fatattn-", dir=folder.parent) as staging:
        draft = Path(staging, name)
        shutil.copytree(
            _PACKAGE / "lib/fatkernels",
            draft / "fatkernels",
            ignore=shutil.ignore_patterns(_NOT_SOURCE),
            copy_function=shutil.copyfile,
        )
        for source in _example_files():
            copy = draft / renamed(str(source.relative_to(_EXAMPLE)))
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(renamed(source.read_text()))
        draft.rename(folder)  # this replaces only an empty folder
    return folder
