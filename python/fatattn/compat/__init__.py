"""Other libraries' forward interfaces, on fatattn's kernels. They need PyTorch.

Change `import flash_attn` to `from fatattn.compat import flash_attn`, or call `install`.
"""

import sys
from importlib import import_module
from pkgutil import walk_packages
from types import ModuleType

from ._distributions import StandIn, announce

__all__ = ["install"]

# Each real distribution, and the modules that it brings.
_PROJECTS = {
    "causal-conv1d": ("causal_conv1d",),
    "flash-attn": ("flash_attn",),
    "flash-attn-3": ("flash_attn_3", "flash_attn_interface"),
    "flash-kda": ("flash_kda",),
    "flash-linear-attention": ("fla",),
    "flash-mla": ("flash_mla",),
    "sgl-kernel": ("sgl_kernel",),
}
_NAMES = {name: project for project, names in _PROJECTS.items() for name in names}


def _aliases(name: str) -> dict[str, ModuleType]:
    package = import_module(f".{name}", __name__)
    if sys.modules.get(name, package) is not package:
        raise RuntimeError(f"the real {name} has already been imported; call install() earlier")
    inner = walk_packages(getattr(package, "__path__", []), f"{package.__name__}.")
    modules = package, *(import_module(found.name) for found in inner)
    return {module.__name__.removeprefix(f"{__name__}."): module for module in modules}


def install(name: str, *more_names: str) -> None:
    """Makes `import name` give the module here, in this process, in place of the whole package."""
    aliases: dict[str, ModuleType] = {}
    stand_ins = []
    for each in (name, *more_names):
        if each not in _NAMES:
            raise ValueError(f"{each!r} has no stand-in; there are {', '.join(sorted(_NAMES))}")
        modules = _PROJECTS[_NAMES[each]]
        for module in modules:
            aliases |= _aliases(module)
        if version := getattr(aliases[modules[0]], "__version__", None):
            stand_ins.append(StandIn(_NAMES[each], version, modules))
    sys.modules.update(aliases)
    announce(stand_ins)


def __getattr__(name: str) -> ModuleType:
    if name in _NAMES:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
