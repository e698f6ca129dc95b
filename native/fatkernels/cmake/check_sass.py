"""Holds the compiled kernels to their declarations: python check_sass.py kernel_groups.json

Each group must hold exactly the images that the registry claims. Each kernel must contain the
opcodes that its group expects, and use no local memory unless the group may spill. A kernel that
only traps stands for a variant that its architecture lacks.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path


def cuobjdump(*arguments: str) -> str:
    # NVIDIA's wheels install their programs off PATH.
    path = os.pathsep.join(
        [*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), os.environ["PATH"]]
    )
    program = shutil.which("cuobjdump", path=path)
    if not program:
        sys.exit("cuobjdump was not found: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm")
    return subprocess.check_output(
        [program, *arguments], text=True, env=os.environ | {"PATH": path}
    )


def expected_opcodes(group: dict[str, str], sm: str, found: set[str]) -> set[str]:
    if "BPT" in found and not found & {"LDG", "STG"}:
        return set()
    has_async_copies = int(sm.rstrip("af")) >= 80
    return {name for name in group["expect_sass"].split() if name != "LDGSTS" or has_async_copies}


def faults(name: str, group: dict[str, str]) -> Iterator[str]:
    declared = set(group["images"].split())
    for file in group["objects"].split(";"):
        found = {f"{sm}-virtual" for sm in re.findall(r"sm_(\w+)\.ptx", cuobjdump("-lptx", file))}
        for image in cuobjdump("-sass", file).split("Fatbin elf code:")[1:]:
            sm = image.split("arch = sm_")[1].split()[0]  # the only line that tells 100f from 100
            found.add(f"{sm}-real")
            kernels = image.split("Function : ")[1:]
            print(f"{name}: {len(kernels)} kernels for sm_{sm}")
            for kernel in kernels:
                where = f"{kernel.split()[0]} for sm_{sm}"
                opcodes = set(re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z][A-Z0-9]+)", kernel))
                if missing := expected_opcodes(group, sm, opcodes) - opcodes:
                    yield f"{where} lacks {', '.join(sorted(missing))}"
                # ptxas 13.0 misencodes this form when it carries stream_if's cache hint.
                if sm == "90" and re.search(r"LDGSTS\S* \[R\d+\+UR", kernel):
                    yield f"{where} adds a uniform register to cp.async's shared address"
                if opcodes & {"LDL", "STL"} and not group["may_spill"]:
                    yield f"{where} uses local memory"
        if found != declared:
            yield f"{name} is declared for {sorted(declared)}, but holds {sorted(found)}"


def main(manifest: str) -> str | None:
    groups = json.loads(Path(manifest).read_text())
    return (
        "\n".join(fault for name, group in groups.items() for fault in faults(name, group)) or None
    )


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
