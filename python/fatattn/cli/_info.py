"""Show what this build holds, and what each GPU would run."""

import argparse

from fatattn._info import library_info

from ._common import print_json, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def _cuda(version: int) -> str:
    return f"CUDA {version // 1000}.{version % 1000 // 10}" if version else "none"


def run(options: argparse.Namespace) -> int:
    info = library_info()
    file = info["tuning_file"]
    problems = [part["problem"] or "" for part in (file, *info["devices"])] if file else []
    is_refused = any("FATATTN_TUNING" in problem for problem in problems)
    if options.json:
        print_json(info)
        return is_refused

    devices = info["devices"]
    print(f"fatattn {info['version']}")
    print(f"built with: {_cuda(info['cuda_runtime'])}; driver: {_cuda(info['cuda_driver'])}")
    for device in devices:
        print(
            f"GPU {device['ordinal']}: {device['name']}, sm_{device['sm']}, "
            f"{device['multiprocessors']} multiprocessors, "
            f"{device['shared_memory'] // 1024} KB of shared memory; tuning: {device['tuning']}"
        )
        if device["problem"]:
            print(f"  cannot be used: {device['problem']}")
    if info["problem"]:
        print(f"no GPU can be used: {info['problem']}")
    if file and file["problem"]:
        print(f"tuning cannot be used: {file['problem']}")
    for gpu in file["gpus"] if file else []:
        print(f"{file['path']} has {gpu['rows']} row(s) for {gpu['name']} (sm_{gpu['sm']})")
    print()
    print_table(
        ["kernel group", "built for", *(f"on GPU {device['ordinal']}" for device in devices)],
        [
            [
                name + ("" if group["verified"] else " (unverified)"),
                ", ".join(group["images"]) or "not built",
                *(device["images"].get(name, "-") for device in devices),
            ]
            for name, group in info["groups"].items()
        ],
    )
    return is_refused
