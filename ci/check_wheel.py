"""Holds a wheel to its images and its budget: python ci/check_wheel.py WHEEL sm_80 compute_80 ...

It needs fatattn installed, for `fatattn inspect`.
"""

import json
import subprocess
import sys

MOST_BYTES = 25_000_000


def main(wheel: str, *wanted: str) -> str | None:
    inspect = [sys.executable, "-m", "fatattn", "inspect", wheel]
    subprocess.run(inspect, check=True)
    report = json.loads(subprocess.check_output([*inspect, "--json"]))
    found = {row["arch"] for row in report["archs"]}
    if found != set(wanted):
        return f"{wheel} holds {sorted(found)}, and not {sorted(wanted)}"
    if report["bytes"] > MOST_BYTES:
        return f"{wheel} has {report['bytes']} bytes, and the budget is {MOST_BYTES}"
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
