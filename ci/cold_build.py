"""Holds a cold `ci/wheel` on two cores to the budget: python ci/cold_build.py ARCHS [--twice]

With --twice, it builds again at the same path, and the two wheels must have the same bytes.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
CORES = 2
MINUTES_FOR_ONE_ARCH, MINUTES_FOR_ALL = 5, 25
MOST_GIGABYTES = 16


def resident_bytes(pid: int) -> int:
    total = 0
    with suppress(psutil.NoSuchProcess):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total


def cold_build(archs: str) -> str:
    """Gives the wheel's digest."""
    shutil.rmtree(ROOT / "build/portable", ignore_errors=True)
    environment = os.environ | {
        "CUDA_ARCHS": archs,
        "CCACHE_RECACHE": "1",
        "CMAKE_BUILD_PARALLEL_LEVEL": str(CORES),
    }
    start, peak = time.monotonic(), 0
    build = subprocess.Popen([ROOT / "ci/wheel"], env=environment, stdout=sys.stderr)
    while build.poll() is None:
        peak = max(peak, resident_bytes(build.pid))
        time.sleep(0.25)
    if build.returncode:
        sys.exit("the build failed")
    minutes = (time.monotonic() - start) / 60
    wheel = max(ROOT.glob("dist/*.whl"), key=lambda file: file.stat().st_mtime).read_bytes()
    digest = hashlib.sha256(wheel).hexdigest()
    print(f"{archs}: {minutes:.1f} min, {peak / 1e9:.1f} GB, {len(wheel) / 1e6:.1f} MB, {digest}")
    most_minutes = MINUTES_FOR_ONE_ARCH if archs.isdecimal() else MINUTES_FOR_ALL
    if minutes > most_minutes or peak > MOST_GIGABYTES * 1e9:
        sys.exit(f"the budget is {most_minutes} minutes and {MOST_GIGABYTES} GB")
    return digest


def main() -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archs")
    parser.add_argument("--twice", action="store_true")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    os.environ.setdefault("SOURCE_DATE_EPOCH", str(int(time.time())))
    digests = {cold_build(options.archs) for _ in range(1 + options.twice)}
    return "the two builds differ" if len(digests) > 1 else None


if __name__ == "__main__":
    sys.exit(main())
