"""Show the GPU code in any wheel or shared library, and which GPUs it will run on."""

import argparse
import lzma
import mmap
import shutil
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from fatattn._binary.images import ELF_MAGIC, FATBIN_MAGIC, DamagedError, Module, modules_of
from fatattn._binary.kernels import find_cuobjdump, kernels_of

from ._common import print_json, print_table, with_progress

_GPUS = {
    60: "P100",
    61: "GTX 10, P40",
    70: "V100",
    75: "T4, RTX 20",
    80: "A100",
    86: "A10, RTX 30",
    87: "Jetson Orin",
    89: "L4, L40, RTX 40",
    90: "H100, H200",
    100: "B200",
    103: "B300",
    110: "Jetson Thor",
    120: "RTX 50",
    121: "DGX Spark",
}
_LATER_GPU = 990
_MOST_MEMBER_BYTES = 8 << 30
_SHOWN_KERNELS = 10
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=lambda text: Path(text).expanduser(), help="a wheel or a shared library"
    )
    parser.add_argument(
        "--kernels",
        action="store_true",
        help=f"list every kernel, not the {_SHOWN_KERNELS} largest",
    )


def _is_code(name: str, start: bytes) -> bool:
    return start in (ELF_MAGIC, FATBIN_MAGIC) or (name.endswith(".ptx") and bool(start))


def _members(wheel: Path) -> Iterator[tuple[str, Path]]:
    with zipfile.ZipFile(wheel) as archive:
        for member in with_progress(archive.infolist(), "Reading"):
            with archive.open(member) as source:
                start = source.read(4)
                if not _is_code(member.filename, start):
                    continue
                if member.file_size > _MOST_MEMBER_BYTES:
                    raise ValueError(f"{member.filename} is over the limit of 8 GiB")
                with NamedTemporaryFile() as copy:
                    copy.write(start)
                    shutil.copyfileobj(source, copy)
                    copy.flush()
                    yield member.filename, Path(copy.name)


def _binaries(file: Path) -> Iterator[tuple[str, Path]]:
    if not file.is_file():
        raise ValueError(f"{file} {'is not a file' if file.exists() else 'does not exist'}")
    with file.open("rb") as source:
        start = source.read(4)
    if _is_code(file.name, start):
        yield file.name, file
    elif start.startswith(b"PK"):
        try:
            yield from _members(file)
        except _ARCHIVE_ERRORS as error:
            raise ValueError(f"{file} is a truncated or damaged wheel: {error}") from None
    else:
        raise ValueError(
            f"{file} is {'neither a wheel nor a shared library' if start else 'empty'}"
        )


def _gpu(sm: int, modules: list[Module]) -> dict[str, Any]:
    forms = [
        {image.arch.is_ptx for image in module if image.arch.runs_on(sm)} for module in modules
    ]
    return {
        "arch": "later" if sm == _LATER_GPU else f"sm_{sm}",
        "cards": _GPUS.get(sm, ""),
        "machine_code_modules": sum(False in each for each in forms),
        "ptx_modules": forms.count({True}),
        "missing_modules": forms.count(set()),
    }


def _report(file: Path) -> dict[str, Any]:
    names, modules = [], []
    kernels: list[dict[str, Any]] = []
    problem = None if find_cuobjdump() else "it needs cuobjdump, from fatattn's `inspect` extra"
    for name, binary in _binaries(file):
        with (
            binary.open("rb") as source,
            mmap.mmap(source.fileno(), 0, prot=mmap.PROT_READ) as data,
        ):
            try:
                found = modules_of(data)
            except DamagedError as error:
                where = file if binary == file else f"{name} in {file}"
                raise ValueError(f"{where} cannot be read: {error}") from None
        names += [name] if found else []
        modules += found
        try:
            kernels += [] if problem else kernels_of(binary, found)
        except RuntimeError as error:
            problem = f"{name}: {error}"
    counts = Counter(image.arch for module in modules for image in module)
    return {
        "bytes": file.stat().st_size,
        "binaries": names,
        "modules": len(modules),
        "archs": [
            {
                "arch": str(arch),
                "modules": counts[arch],
                "stored_bytes": sum(i.stored_bytes for m in modules for i in m if i.arch == arch),
            }
            for arch in sorted(counts)
        ],
        "gpus": [_gpu(sm, modules) for sm in (*_GPUS, _LATER_GPU)] if modules else [],
        "kernels": None if problem else sorted(kernels, key=lambda each: -each["code_bytes"]),
        "kernels_problem": problem,
    }


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _verdict(gpu: dict[str, Any]) -> str:
    native, ptx, missing = (gpu[f"{form}_modules"] for form in ("machine_code", "ptx", "missing"))
    if not native + ptx:
        return "no"
    verdict = f"{native + ptx} of {native + ptx + missing} modules" if missing else "yes"
    return verdict + (f", {ptx} through PTX" if native and ptx else ", through PTX" if ptx else "")


def _print_kernels(kernels: list[dict[str, Any]], are_all_wanted: bool) -> None:
    shown = kernels if are_all_wanted else kernels[:_SHOWN_KERNELS]
    print_table(
        ["for", "code", "registers", "stack bytes", "kernel"],
        [
            [
                kernel["arch"],
                _size(kernel["code_bytes"]),
                str(kernel["registers"]),
                "unknown" if kernel["stack_bytes"] is None else str(kernel["stack_bytes"]),
                kernel["name"] if are_all_wanted else kernel["name"][:100],
            ]
            for kernel in shown
        ],
        numeric=(1, 2, 3),
    )
    spilling = sum(kernel["stack_bytes"] != 0 for kernel in kernels)
    print(f"\n{spilling} of {len(kernels)} kernels use a stack, for spills or local arrays.")
    if len(shown) < len(kernels):
        print("These are the largest; --kernels lists them all.")


def run(options: argparse.Namespace) -> int:
    report = _report(options.file)
    if options.json:
        print_json(report)
        return 0
    title = f"{options.file.name} ({_size(report['bytes'])})"
    if not report["modules"]:
        print(f"{title} holds no GPU code.")
        return 0
    print(
        f"{title} holds {report['modules']} GPU module(s) in {len(report['binaries'])} file(s).\n"
    )
    print_table(
        ["built for", "form", "modules", "stored"],
        [
            [
                row["arch"],
                "PTX" if row["arch"].startswith("compute") else "machine code",
                str(row["modules"]),
                _size(row["stored_bytes"]),
            ]
            for row in report["archs"]
        ],
        numeric=(2, 3),
    )
    print()
    print_table(
        ["GPU", "such as", "runs"],
        [[gpu["arch"], gpu["cards"], _verdict(gpu)] for gpu in report["gpus"]],
    )
    if any(0 < gpu["missing_modules"] < report["modules"] for gpu in report["gpus"]):
        print("\nWhere only some modules run, the library must choose among them at run time.")
    print()
    if report["kernels_problem"]:
        print(f"Kernels are not listed: {report['kernels_problem']}.")
    elif report["kernels"]:
        _print_kernels(report["kernels"], options.kernels)
    return 0
