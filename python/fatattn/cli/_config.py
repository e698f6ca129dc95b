"""Print the paths and flags for building against the C library in this package."""

import argparse
import shlex
from pathlib import Path

from fatattn import _native

from ._common import print_json

_MEANINGS = {
    "cflags": "compiler flags",
    "libs": "linker flags",
    "include_dir": "the folder that holds fatattn/fatattn.h",
    "library": "the shared library",
    "cmake_prefix": "for CMAKE_PREFIX_PATH, to find fatattn and FatKernels",
    "pkgconfig_dir": "for PKG_CONFIG_PATH",
    "ggml": "the CMake argument that sends llama.cpp's attention to fatattn",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, meaning in _MEANINGS.items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, dest="wanted", action="append_const", const=name, help=meaning)


def run(options: argparse.Namespace) -> int:
    prefix = Path(_native.__file__).parent
    values = {
        "cflags": shlex.quote(f"-I{prefix}/include"),
        "libs": shlex.join([f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lfatattn"]),
        "include_dir": f"{prefix}/include",
        "library": f"{prefix}/lib/libfatattn.so.1",
        "cmake_prefix": str(prefix),
        "pkgconfig_dir": f"{prefix}/lib/pkgconfig",
        "ggml": shlex.quote(
            f"-DCMAKE_PROJECT_ggml_INCLUDE={prefix}/lib/fatattn-ggml/adapter.cmake"
        ),
    }
    values = {name: values[name] for name in options.wanted or values}
    if options.json:
        print_json(values)
    elif options.wanted:
        print(*values.values())
    else:
        for name, value in values.items():
            print(f"--{name.replace('_', '-'):<15}{value}")
    return 0
