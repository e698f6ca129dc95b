"""Running compilers, CMake and child interpreters."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import fatattn

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fatattn.__file__).parent
LIBRARY = PACKAGE / "lib/libfatattn.so.1"
CUDA_13_ARCHS = "75;80;86;87;88;89;90;100;103;110;120;121"


def run(*command, check=True, cwd=None, **environment):
    if "PYTHONPATH" in environment and "PYTHONPATH" in os.environ:  # fatattn may be found by it
        environment["PYTHONPATH"] = f"{environment['PYTHONPATH']}:{os.environ['PYTHONPATH']}"
    result = subprocess.run(
        [str(word) for word in command],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        timeout=900,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python(script, check=True, **environment):
    return run(sys.executable, "-c", textwrap.dedent(script), check=check, **environment)


def download(folder, *requirements):
    run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, *requirements)
    return list(folder.iterdir())


def install(site, *arguments):
    run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", site, *arguments)


def run_checks(folder, site):
    """Runs a folder's check_*.py, in a process that also has the packages in `site`."""
    checks = sorted((ROOT / folder).glob("check_*.py"))
    report = run(sys.executable, "-m", "pytest", "--quiet", *checks, PYTHONPATH=str(site)).stdout
    assert re.search(r"\d\d passed", report) and "skipped" not in report, report


def compile_c(source, folder, include=PACKAGE / "include"):
    """Builds a C99 program against the installed library."""
    program = folder / Path(source).stem
    flags = ["-std=c99", "-O2", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{include}"]
    links = [LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}", "-lm", "-ldl"]
    run("cc", *flags, ROOT / source, "-o", program, *links)
    return program


def cmake_script(folder, body, **variables):
    """Runs CMake commands with the build system loaded. They leave their answer in `result`."""
    script = folder / "script.cmake"
    script.write_text(
        "cmake_minimum_required(VERSION 3.25)\n"
        f'include("{ROOT}/native/fatkernels/cmake/FatKernelsConfig.cmake")\n'
        f'{body}\nmessage(STATUS "${{result}}")\n'
    )
    result = run(
        "cmake",
        *(f"-D{name}={value}" for name, value in variables.items()),
        "-P",
        script,
        check=False,
    )
    return result.stdout.removeprefix("-- ").strip() if result.returncode == 0 else None, " ".join(
        result.stderr.split()
    )
