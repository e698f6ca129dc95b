"""Other libraries' forward interfaces, on fatattn's kernels. They need PyTorch.

Change `import flash_attn` to `from fatattn.compat import flash_attn`, or call `install`.
"""

import sys
from importlib import import_module
from pkgutil import walk_packages
from types import ModuleType

__all__ = ["install"]

_NAMES = ("fla", "flash_attn", "flash_attn_interface", "flash_kda", "flash_mla", "sgl_kernel")


def install(name: str, *more_names: str) -> None:
    """Makes `import name` give the module here, in this process, in place of the whole package."""
    aliases = {}
    for each in (name, *more_names):
        if each not in _NAMES:
            raise ValueError(f"{each!r} has no stand-in; there are {', '.join(_NAMES)}")
        package = import_module(f".{each}", __name__)
        if sys.modules.get(each, package) is not package:
            raise RuntimeError(f"the real {each} has already been imported; call install() earlier")
        inner = walk_packages(getattr(package, "__path__", []), f"{package.__name__}.")
        for module in (package, *(import_module(found.name) for found in inner)):
            aliases[module.__name__.removeprefix(f"{__name__}.")] = module
    sys.modules.update(aliases)


def __getattr__(name: str) -> ModuleType:
    if name in _NAMES:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
