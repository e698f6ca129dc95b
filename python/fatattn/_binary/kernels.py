"""The kernels in a file's machine code, through NVIDIA's cuobjdump."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .images import Module, sections


@cache
def find_cuobjdump() -> str | None:
    # NVIDIA's wheels install their programs off PATH.
    folders = [f"{folder}/nvidia/cu13/bin" for folder in sys.path]
    folders += [*os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which("cuobjdump", path=os.pathsep.join(folders))


def _cuobjdump(*arguments: str, folder: str) -> str:
    result = subprocess.run(
        [str(find_cuobjdump()), *arguments], cwd=folder, capture_output=True, text=True
    )
    if result.returncode:
        raise RuntimeError(f"cuobjdump could not read it: {' '.join(result.stderr.split())}")
    return result.stdout


@cache
def _demangled(name: str) -> str:
    runtime = ctypes.CDLL("libstdc++.so.6")
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    address = runtime.__cxa_demangle(name.encode(), None, None, None) if name[:2] == "_Z" else None
    if not address:
        return name
    text = ctypes.string_at(address).decode().removeprefix("void ")
    runtime.free(ctypes.c_void_p(address))
    return text


def kernels_of(file: Path, modules: list[Module]) -> Iterator[dict[str, Any]]:
    archs = [image.arch for module in modules for image in module if not image.arch.is_ptx]
    if not archs:
        return
    with TemporaryDirectory() as folder:
        # A link, because what is extracted is named after the input.
        Path(folder, "in").symlink_to(file.resolve())
        reports = _cuobjdump("-res-usage", "in", folder=folder).split("Resource usage:")[1:]
        listing = _cuobjdump("-xelf", "all", "in", folder=folder)
        cubins = re.findall(r"^Extracting ELF file +\d+: (.+)$", listing, re.MULTILINE)
        if not len(archs) == len(reports) == len(cubins):
            raise RuntimeError(f"cuobjdump read {len(reports)} of its {len(archs)} images")
        for arch, report, cubin in zip(archs, reports, cubins, strict=True):
            sizes = {name: size for name, _, size in sections(Path(folder, cubin).read_bytes())}
            for name, registers, stack in re.findall(
                r"Function (.+):\s+REG:(\d+) STACK:(\w+)", report
            ):
                yield {
                    "name": _demangled(name),
                    "arch": str(arch),
                    "code_bytes": sizes.get(f".text.{name}", 0),
                    "registers": int(registers),
                    "stack_bytes": int(stack) if stack.isdecimal() else None,
                }
