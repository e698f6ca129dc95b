"""One of COUNT shares of `fatattn check` on GPU 0: check_share.py COUNT INDEX [GROUP...]"""

import itertools
import sys

from fatattn._check.cases import cases_of
from fatattn.cli._check import _groups
from fatattn.cli._common import usable_device


def main(count: int, index: int, groups: list[str]) -> bool:
    cases = cases_of(0, groups or _groups(usable_device(0), are_verified=True))
    has_failed = False
    for case in itertools.islice(cases, index, None, count):
        outcome = case()
        is_right = outcome.excess <= 1
        # In one write, since the shares print side by side.
        print(f"{outcome.kernel} {'ok' if is_right else 'FAILED'}\n", end="", flush=True)
        has_failed |= not is_right
    return has_failed


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
