"""Say which kernel a call would run, and why. With --arch, it needs no GPU."""

import argparse
import dataclasses
from typing import Any

import fatattn
from fatattn._cuda import DeviceArray
from fatattn._frameworks import ON_CPU
from fatattn._info import library_info

from ._common import print_json
from ._shapes import MODELS, add_shape_arguments, workload_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help=f"one of {', '.join(MODELS)}")
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--arch", help="decide for a typical card of this architecture, such as sm_86"
    )
    where.add_argument(
        "--device", type=int, help="the GPU to decide for (default 0, or else the CPU)"
    )
    parser.add_argument("--tier", help="force a tier")
    add_shape_arguments(parser)


def run(options: argparse.Namespace) -> int:
    device = options.device
    if device is None:
        device = 0 if library_info()["devices"] and options.tier != "cpu" else ON_CPU

    def placeholder(name: str, shape: tuple[int, ...], dtype: Any) -> DeviceArray:
        return DeviceArray.placeholder(shape, dtype, device)

    workload = workload_from(options, options.model)
    decision = fatattn.explain(
        workload.operation,
        **workload.arguments(placeholder),
        arch=options.arch,
        options=fatattn.Options(tier=options.tier),
    )
    if options.json:
        fields = dataclasses.asdict(decision)
        print_json({name.lstrip("_"): value for name, value in fields.items()})
    else:
        print(decision)
    return 0
