"""Start a project for CUDA kernels of your own, built and dispatched as fatattn's are."""

import argparse

from fatattn._project import create_project

from ._common import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="of the new folder, and of its Python package")


def run(options: argparse.Namespace) -> int:
    folder = create_project(options.name)
    if options.json:
        print_json({"folder": str(folder)})
    else:
        print(f"Made {folder.name}/. Its README says what to edit. To build it:\n")
        print(f'    cd {folder.name} && CUDA_ARCHS="80;90" pip wheel .')
    return 0
