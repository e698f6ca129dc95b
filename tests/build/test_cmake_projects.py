"""The CMake functions in other people's projects."""

import json
import re

import pytest

from programs import PACKAGE, run

pytestmark = pytest.mark.toolchain

SETTINGS = "CUDA_ARCHS", "CMAKE_CUDA_ARCHITECTURES", "CUDAARCHS", "TORCH_CUDA_ARCH_LIST"
LIBRARY = """
    fat_kernel_group(tiles SOURCES kernel.cu ARCHS {archs})
    add_library(host SHARED host.cpp)
    fat_add_kernel_groups(host REGISTRY "${{PROJECT_BINARY_DIR}}/host.inc")
    add_library(other OBJECT other.cu)
"""


class Project:
    def __init__(self, folder, nvcc):
        self.folder, self.build, self.nvcc = folder, folder / "build", nvcc
        for name in ("kernel.cu", "other.cu", "host.cpp"):
            (folder / name).write_text("")

    def configure(self, body, *flags, languages="CXX", before="", **environment):
        """Gives the exit status, and all that CMake said."""
        (self.folder / "CMakeLists.txt").write_text(f"""
            cmake_minimum_required(VERSION 3.25)
            project(stranger LANGUAGES {languages})
            {before}
            find_package(FatKernels CONFIG REQUIRED)
            fat_enable_cuda()
            {body}
        """)
        flags = [*flags, f"-DCMAKE_PREFIX_PATH={PACKAGE}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
        environment = dict.fromkeys(SETTINGS, "") | {"CUDACXX": self.nvcc} | environment
        result = run(
            "cmake", "-S", self.folder, "-B", self.build, *flags, check=False, **environment
        )
        return result.returncode, " ".join((result.stdout + result.stderr).split())

    def command(self, source):
        entries = json.loads((self.build / "compile_commands.json").read_text())
        (entry,) = (entry for entry in entries if entry["file"].endswith(source))
        return entry["command"]

    def images(self, source):
        return set(
            re.findall(r"\w+_\d+[af]?", "".join(re.findall(r"code=\[.*?\]", self.command(source))))
        )


@pytest.fixture
def project(tmp_path, nvcc):
    return Project(tmp_path, nvcc)


def test_the_request_comes_from_the_first_setting_that_is_set(project):
    body, environment = LIBRARY.format(archs="75+"), {}
    for name, value, flags, group, others in [
        ("TORCH_CUDA_ARCH_LIST", "8.0 8.6+PTX", [], "sm_80 sm_86 compute_86", None),
        ("CUDAARCHS", "89-real", [], "sm_89", None),
        ("CMAKE_CUDA_ARCHITECTURES", "", ["-DCMAKE_CUDA_ARCHITECTURES=75-real"], "sm_75", None),
        ("CUDA_ARCHS", "90a", [], "sm_90a compute_90", "sm_75"),
    ]:
        environment[name] = value
        status, text = project.configure(body, *flags, **environment)
        assert status == 0 and f"GPU targets, from {name}:" in text
        assert project.images("kernel.cu") == set(group.split())
        assert project.images("other.cu") == set((others or group).split())
    status, text = project.configure(body, "-UCMAKE_CUDA_ARCHITECTURES", CUDAARCHS="banana")
    assert status and "CUDAARCHS: 'banana' is not" in text


def test_cmakes_own_default_is_no_request_but_the_projects_is(project):
    if "nvidia/cu13" in project.nvcc:
        pytest.skip("CMake alone cannot link with NVIDIA's compiler wheels")
    body = LIBRARY.format(archs="75+")
    for _ in range(2):
        project.configure(body, languages="CXX CUDA", TORCH_CUDA_ARCH_LIST="8.9")
        assert project.images("kernel.cu") == project.images("other.cu") == {"sm_89", "compute_89"}
    before = "set(CMAKE_CUDA_ARCHITECTURES 86-real)"
    project.configure(body, languages="CXX CUDA", before=before, TORCH_CUDA_ARCH_LIST="8.9")
    assert project.images("kernel.cu") == project.images("other.cu") == {"sm_86"}


def test_a_gpu_that_gets_no_group_is_named(project):
    body = LIBRARY.format(archs="75 90a")
    status, text = project.configure(body, CUDA_ARCHS="75;86;89;90")
    assert status == 0 and re.findall(r"can be built for sm_(\d+)", text) == ["86", "89"]
    assert project.images("kernel.cu") == {"sm_75", "sm_90a"}
    status, text = project.configure(body, CUDA_ARCHS="80")
    assert status and "for any of 80-real 80-virtual. Its groups are for: 75 90a." in text
    assert project.configure(body, CUDA_ARCHS="none")[0] == 0


def test_two_libraries_share_a_project(project):
    (project.folder / "kernel.cu").write_text("""
        #if TILE != 16 || !defined(LINKED) || !defined(__CUDACC_EXTENDED_LAMBDA__)
        #error
        #endif
        __global__ void kernel() {}
    """)
    (project.folder / "launch.cpp").write_text("""
        #include <cuda_runtime_api.h>
        static_assert(TILE == 16 && LINKED);
        int count() { int devices = 0; return cudaGetDeviceCount(&devices), devices; }
    """)
    status, text = project.configure(
        """
        add_library(settings INTERFACE)
        target_compile_definitions(settings INTERFACE LINKED)
        fat_kernel_group(a SOURCES kernel.cu launch.cpp ARCHS 80+
          OPTIONS -DTILE=16 --extended-lambda LINK settings)
        fat_kernel_group(b SOURCES other.cu ARCHS 80)
        foreach(name first second third fourth)
          add_library(${name} SHARED host.cpp)
        endforeach()
        fat_add_kernel_groups(first GROUPS b REGISTRY first.inc)
        fat_add_kernel_groups(second REGISTRY second.inc)
        fat_kernel_group(a SOURCES other.cu ARCHS 75+)
        fat_add_kernel_groups(third REGISTRY third.inc)
        fat_add_kernel_groups(fourth GROUPS b a REGISTRY fourth.inc)
        """,
        "-DCMAKE_SHARED_LINKER_FLAGS=-Wl,--no-undefined",
        "-DCMAKE_CXX_STANDARD=17",
        CUDA_ARCHS="80",
    )
    assert status == 0, text
    for name, groups in {"first": "b", "second": "a", "third": "a", "fourth": "ba"}.items():
        assert re.findall(r"GROUP\((\w)", (project.build / f"{name}.inc").read_text()) == list(
            groups
        )
    assert "-X" not in project.command("launch.cpp")
    run("cmake", "--build", project.build, "--parallel", "2")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("fat_add_kernel_groups(host GROUPS nope RUNTIME x)", "'nope' is not a kernel group"),
        ("fat_add_kernel_groups(host RUNTIME a-b)", "RUNTIME is 'a-b'"),
        ("fat_add_kernel_groups(host)", "needs RUNTIME or REGISTRY"),
        ("fat_kernel_group(tiles SOURCES other.cu ARCHS 90a)", "'tiles' is declared twice"),
    ],
)
def test_a_wrong_declaration_is_named(tmp_path, line, words):
    body = (
        f"fat_kernel_group(tiles SOURCES kernel.cu ARCHS 80+)\nadd_library(host host.cpp)\n{line}"
    )
    status, text = Project(tmp_path, "").configure(body, CUDA_ARCHS="none")
    assert status and words in text
