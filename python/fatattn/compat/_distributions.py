"""Package metadata for the stand-ins. transformers and others look for it before they import."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import Distribution, DistributionFinder, packages_distributions
from pathlib import Path
from typing import Any


@dataclass
class StandIn(Distribution):
    project: str
    release: str
    modules: Sequence[str]

    def read_text(self, filename: str) -> str | None:
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: {self.project}\nVersion: {self.release}\n"
            "Summary: fatattn's stand-in\n",
            "top_level.txt": "\n".join(self.modules),
        }.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent.joinpath(path)


class _Finder(DistributionFinder):
    def __init__(self) -> None:
        self.stand_ins: dict[str, StandIn] = {}

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[StandIn]:
        name = context and context.name and re.sub(r"[-_.]+", "-", context.name).lower()
        return (each for each in self.stand_ins.values() if name in (None, each.project))


_finder = _Finder()


def announce(stand_ins: Sequence[StandIn]) -> None:
    _finder.stand_ins |= {each.project: each for each in stand_ins}
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    # If transformers is already imported, it remembers having found nothing.
    for name, value in vars(sys.modules.get("transformers.utils.import_utils", object)).items():
        if name == "PACKAGE_DISTRIBUTION_MAPPING":
            value.update(packages_distributions())
        elif hasattr(value, "cache_clear") and re.search("flash|conv1d|distribution", name):
            value.cache_clear()
