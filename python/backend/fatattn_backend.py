"""scikit-build-core, plus NVIDIA's compiler where no nvcc is new enough, and CUTLASS for sm_100."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (  # noqa: F401 - hooks that need no compiler
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

# The metapackage pins parts that match; a bare nvidia-cuda-nvcc does not.
COMPILER_WHEELS = "cuda-toolkit[nvcc,cccl,nvtx]==13.0.*"
OLDEST_TOOLKIT = 12, 5  # as in CMakeLists.txt
CUTLASS_WHEEL = "nvidia-cutlass==4.2.0.0"
ARCH_SETTINGS = "CUDA_ARCHS", "CMAKE_CUDA_ARCHITECTURES", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST"

Settings = dict[str, Any] | None


def _is_usable(nvcc: str) -> bool:
    try:
        result = subprocess.run([nvcc, "--version"], capture_output=True, text=True)
    except OSError:
        return False
    release = re.search(r"release (\d+)\.(\d+)", result.stdout)
    return bool(release and (int(release[1]), int(release[2])) >= OLDEST_TOOLKIT)


def _definitions(settings: Settings) -> dict[str, str]:
    """CMake's variables, by each of scikit-build-core's ways to set them. The last one wins."""
    settings = settings or {}

    def listed(name: str, variable: str) -> list[str]:
        value = os.environ.get(variable) or settings.get(name, "")
        return value.split(";") if isinstance(value, str) else list(value)

    pairs = [f"{key.removeprefix('cmake.define.')}={value}" for key, value in settings.items()]
    pairs += listed("cmake.define", "SKBUILD_CMAKE_DEFINE")
    flags = listed("cmake.args", "SKBUILD_CMAKE_ARGS")
    flags += shlex.split(os.environ.get("CMAKE_ARGS", ""))
    pairs += [flag.removeprefix("-D") for flag in flags]
    return {
        found[1]: found[2] for pair in pairs if (found := re.match(r"(\w+)(?::\w+)?=(.*)", pair))
    }


def _setting(settings: Settings, *names: str) -> str:
    """The first that is set, as in FatEnableCuda.cmake."""
    defined = _definitions(settings)
    values = (place.get(name, "") for name in names for place in (defined, os.environ))
    cleaned = (value.strip(";, \t\r\n\"'").lower() for value in values if value != "OFF")
    return next(filter(None, cleaned), "")


def _visible_archs() -> str:
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout


def _needs_cutlass_wheel(settings: Settings) -> bool:
    families = _setting(settings, "FATATTN_KERNELS")
    if _setting(settings, "CUTLASS_ROOT") or (families and "mla" not in families):
        return False
    archs = _setting(settings, *ARCH_SETTINGS) or "native"
    archs += f" {_visible_archs()}" if "native" in archs else ""
    return bool(re.search(r"\ball\b|blackwell(?!\+)|(?<!\d)10\.?0(?!\d|-virtual)", archs))


def _installed(path: str) -> Path | None:
    return next((place for folder in sys.path if (place := Path(folder, path)).exists()), None)


def _needs_compiler_wheels(settings: Settings) -> bool:
    """Looks where FatFindNvcc.cmake looks."""
    if _setting(settings, *ARCH_SETTINGS) == "none":
        return False
    if os.environ.get("CUDACXX") or "CMAKE_CUDA_COMPILER" in _definitions(settings):
        return False
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    candidates = [shutil.which("nvcc"), *(f"{root}/bin/nvcc" for root in roots if root)]
    return not any(nvcc and _is_usable(nvcc) for nvcc in candidates)


def _adding_compiler(hook: Callable[[Settings], list[str]]) -> Callable[[Settings], list[str]]:
    def requirements(config_settings: Settings = None) -> list[str]:
        extra = [COMPILER_WHEELS] if _needs_compiler_wheels(config_settings) else []
        extra += [CUTLASS_WHEEL] if _needs_cutlass_wheel(config_settings) else []
        return hook(config_settings) + extra

    return requirements


def _using_compiler(hook: Callable[..., str]) -> Callable[..., str]:
    def build_with_compiler(
        wheel_directory: str,
        config_settings: Settings = None,
        metadata_directory: str | None = None,
    ) -> str:
        if _needs_compiler_wheels(config_settings) and (nvcc := _installed("nvidia/cu13/bin/nvcc")):
            os.environ["CUDACXX"] = str(nvcc)
        if _needs_cutlass_wheel(config_settings) and (root := _installed("cutlass_library/source")):
            os.environ["CUTLASS_ROOT"] = str(root)
        return hook(wheel_directory, config_settings, metadata_directory)

    return build_with_compiler


get_requires_for_build_wheel = _adding_compiler(build.get_requires_for_build_wheel)
get_requires_for_build_editable = _adding_compiler(build.get_requires_for_build_editable)
build_wheel = _using_compiler(build.build_wheel)
build_editable = _using_compiler(build.build_editable)
