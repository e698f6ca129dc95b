"""The CMake functions, and a plain CMake build."""

import os
import re
import shutil

import pytest

from programs import CUDA_13_ARCHS, ROOT, cmake_script, run

pytestmark = pytest.mark.toolchain

PARSE = 'fat_parse_archs(result REQUEST "${R}" SUPPORTED ${S} VISIBLE ${V} PROCESSOR "${P}")'
ALL = "75-real;80-real;86-real;89-real;90-real;100-real;120-real;120-virtual"


def parse(folder, request, supported=CUDA_13_ARCHS, visible="", processor="x86_64"):
    return cmake_script(folder, PARSE, R=request, S=supported, V=visible, P=processor)


@pytest.mark.parametrize(
    ("request_text", "targets"),
    [
        ("80;90;100", "80-real;90-real;100-real;100-virtual"),
        ("100, 80 ,90,80", "80-real;90-real;100-real;100-virtual"),
        ("10.0 12.0", "100-real;120-real;120-virtual"),
        ("SM_80", "80-real;80-virtual"),
        ('"8.0"\r', "80-real;80-virtual"),
        ("9.0a", "90a-real;90-virtual"),
        ("12.0f", "120f-real;120-virtual"),
        ("12.1A", "121a-real;121-virtual"),
        ("90a,100a", "90a-real;100a-real;100-virtual"),
        ("100f;100;100a", "100-real;100-virtual"),
        ("8.6+PTX;", "86-real;86-virtual"),
        ("8.0+ptx;9.0", "80-real;80-virtual;90-real;90-virtual"),
        ("80-real", "80-real"),
        ("80-Virtual", "80-virtual"),
        ("compute_75", "75-virtual"),
        ("All", ALL),
        ("Ampere;Hopper", "80-real;86-real;86-virtual;90-real;90-virtual"),
        ("all-major", "75-real;80-real;90-real;100-real;110-real;120-real;120-virtual"),
        ("NONE", ""),
    ],
)
def test_spellings(tmp_path, request_text, targets):
    assert parse(tmp_path, request_text) == (targets, "")


def test_targets_out_of_reach_are_skipped_with_a_warning(tmp_path):
    targets, messages = parse(tmp_path, "7.0;7.5;8.0;8.9;9.0;10.0+PTX;15.0")
    assert targets == "75-real;80-real;89-real;90-real;100-real;100-virtual"
    assert "skipping '7.0'" in messages and "skipping '15.0'" in messages


@pytest.mark.parametrize(
    ("request_text", "words"),
    [
        ("80;banana", "'banana' is not"),
        ("80a", "'80a' is not"),
        ("99", "'99' is not"),
        ("8", "'8' is not"),
        ("61;70", "can build none of"),
        ("native", "none is visible"),
        ("none;80", "cannot be combined"),
    ],
)
def test_nonsense_fails_and_is_named(tmp_path, request_text, words):
    targets, messages = parse(tmp_path, request_text)
    assert targets is None and words in messages


def test_unset_follows_the_machine(tmp_path):
    targets, messages = parse(tmp_path, "")
    assert targets == "80-real;80-virtual" and "no GPU is visible" in messages
    for request in ("", "native"):
        assert parse(tmp_path, request, visible="8.9;7.5")[0] == "75-real;89-real;89-virtual"


def test_all_follows_the_processor_and_the_toolkit(tmp_path):
    assert {"87-real", "110-real"} < set(parse(tmp_path, "all", processor="aarch64")[0].split(";"))
    assert parse(tmp_path, "all", supported=f"61;70;{CUDA_13_ARCHS}")[0] == f"61-real;70-real;{ALL}"


@pytest.mark.parametrize(
    ("archs", "targets", "images"),
    [
        ("80+", "75-real;90-real;100-real;100-virtual", "90-real;100-real;100-virtual"),
        ("80+", "75-real;75-virtual", ""),
        ("75", "75-real;80-real;80-virtual", "75-real"),
        ("7.5;sm_86", "75-real;75-virtual;86-virtual;89-real", "75-real;86-virtual"),
        ("75", "80-real;80-virtual", ""),
        ("90a", "80-real;90-real;100-real", "90a-real"),
        ("90a", "80-real;90-virtual", ""),
        ("100f", "100-real;103a-real;120-real", "100f-real"),
        ("100f", "90-real;101-real;110-real;120-real", ""),
    ],
)
def test_a_group_gets_the_targets_it_can_use(tmp_path, archs, targets, images):
    body = "fat_group_images(result ARCHS ${A} TARGETS ${T})"
    assert cmake_script(tmp_path, body, A=archs, T=targets)[0] == images


def old_nvcc(folder, version):
    """It answers as one from before family targets does."""
    path = folder / "bin/nvcc"
    path.parent.mkdir()
    path.write_text(f"""#!/bin/sh
case "$1" in
  --version) echo "Cuda compilation tools, release {version}, V{version}.1" ;;
  --list-gpu-arch) echo compute_80 compute_90 compute_100 ;;
  *) exit 1 ;;
esac
""")
    path.chmod(0o755)
    return path


def test_an_nvcc_without_family_targets_gets_their_chips(tmp_path):
    body = """fat_find_nvcc(nvcc supported 12.5)
        fat_parse_archs(targets REQUEST "80;100f" SUPPORTED ${supported})
        fat_group_images(result ARCHS 100f TARGETS ${targets})"""
    images, messages = cmake_script(tmp_path, body, CMAKE_CUDA_COMPILER=old_nvcc(tmp_path, "12.8"))
    assert images == "100a-real" and "building '100f' as 100" in messages


def test_an_nvcc_that_is_too_old_is_named_or_passed_over(tmp_path, monkeypatch):
    nvcc = old_nvcc(tmp_path, "12.4")
    result = run(
        "cmake",
        "-S",
        ROOT,
        "-B",
        tmp_path / "build",
        check=False,
        CUDACXX=str(nvcc),
        CUDA_ARCHS="80",
    )
    assert "from CUDA 12.4, but this project needs nvcc 12.5" in " ".join(result.stderr.split())

    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert cmake_script(tmp_path, "fat_find_nvcc(result supported)")[0] == str(nvcc)
    assert cmake_script(tmp_path, "fat_find_nvcc(result supported 12.5)")[0] != str(nvcc)

    monkeypatch.syspath_prepend(ROOT / "python/backend")
    backend = pytest.importorskip("fatattn_backend")
    assert not backend._is_usable(str(nvcc))
    nvcc.write_text(nvcc.read_text().replace("12.4", "12.5"))
    assert backend._is_usable(str(nvcc))


def test_installs_refuses_a_shallow_clone(tmp_path):
    def git(*words):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words)

    git("init", "--quiet", tmp_path / "whole")
    for _ in range(2):
        git("-C", tmp_path / "whole", "commit", "--quiet", "--allow-empty", "--message=empty")
    git("clone", "--quiet", "--depth=1", f"file://{tmp_path}/whole", tmp_path / "shallow")
    (tmp_path / "shallow/ci").mkdir()
    script = shutil.copy(ROOT / "ci/installs", tmp_path / "shallow/ci")  # alone, so it cannot go on
    result = run(script, check=False)
    assert result.returncode == 2 and "needs the whole history" in result.stderr


def test_an_unknown_kernel_family_is_named(tmp_path):
    result = run(
        "cmake",
        "-S",
        ROOT,
        "-B",
        tmp_path,
        check=False,
        CUDA_ARCHS="none",
        FATATTN_KERNELS="decode,nope",
    )
    assert result.returncode != 0 and "'nope' is not a kernel family" in result.stderr


@pytest.mark.parametrize(("megabytes", "is_plenty"), [(100_000_000, False), (1, True)])
def test_no_more_compilers_run_than_memory_holds(tmp_path, megabytes, is_plenty):
    settings = ["-DCUDA_ARCHS=none", f"-DFAT_MEGABYTES_PER_JOB={megabytes}"]
    run("cmake", "-G", "Ninja", "-S", ROOT, "-B", tmp_path, *settings)
    rules = (tmp_path / "CMakeFiles/rules.ninja").read_text()
    jobs = int(re.search(r"pool fat_compilers\s+depth = (\d+)", rules)[1])
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    assert 100 < jobs <= memory if is_plenty else jobs == 1
    steps = (tmp_path / "build.ninja").read_text()
    assert steps.count("pool = fat_compilers") == steps.count(": CXX_COMPILER") > 10


def test_division_and_schedules(native_build):
    run(native_build / "tests/native/core_checks")
    run(native_build / "tests/native/prefill_items")


def test_a_serialised_wgmma_fails_the_compile():
    launcher = ["sh", ROOT / "native/fatkernels/cmake/refuse_slow_code.sh"]
    report = "ptxas info : (C7513) Potential Performance Loss: wgmma.mma_async instructions"
    refused = run(*launcher, "echo", report, check=False)
    assert refused.returncode == 1 and report in refused.stderr
    assert run(*launcher, "echo", "a; remark").stderr == "a; remark\n"
    assert run(*launcher, "sh", "-c", "exit 3", check=False).returncode == 3


@pytest.fixture
def needs_cutlass(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "python/backend")
    monkeypatch.chdir(ROOT)
    backend = pytest.importorskip("fatattn_backend")
    for name in ("CUTLASS_ROOT", "FATATTN_KERNELS", *backend.ARCH_SETTINGS):
        monkeypatch.delenv(name, raising=False)
    return lambda settings: backend.CUTLASS_WHEEL in backend.get_requires_for_build_wheel(settings)


@pytest.mark.parametrize(
    ("archs", "families", "is_needed"),
    [
        *((archs, "", True) for archs in ("all", "80;90;100", "10.0+PTX", "100F")),
        *((archs, "", False) for archs in ("none", "80,90", "110 120", "sm_103", "100-virtual")),
        ("100", "decode,kda", False),
        ("100", "MLA", True),
    ],
)
def test_cutlass_is_required_only_for_its_targets(
    monkeypatch, needs_cutlass, archs, families, is_needed
):
    monkeypatch.setenv("FATATTN_KERNELS", families)
    assert needs_cutlass({"cmake.define.CUDA_ARCHS": archs}) == is_needed


@pytest.mark.parametrize(
    ("environment", "settings", "is_needed"),
    [
        ({"TORCH_CUDA_ARCH_LIST": "9.0 10.0+PTX"}, {}, True),
        ({"TORCH_CUDA_ARCH_LIST": "Blackwell"}, {}, True),
        ({"TORCH_CUDA_ARCH_LIST": "10.0", "CUDAARCHS": "90"}, {}, False),
        ({"CUDAARCHS": "90"}, {"cmake.define.CMAKE_CUDA_ARCHITECTURES": "100"}, True),
        ({"CUDAARCHS": "90"}, {"cmake.args": "-DCMAKE_CUDA_ARCHITECTURES:STRING=100"}, True),
        ({"CMAKE_ARGS": "'-DCMAKE_CUDA_ARCHITECTURES=90;100'"}, {}, True),
        ({"CMAKE_ARGS": "-DCMAKE_CUDA_ARCHITECTURES=100", "CUDA_ARCHS": "90"}, {}, False),
    ],
)
def test_the_backend_reads_the_request_as_cmake_does(
    monkeypatch, needs_cutlass, environment, settings, is_needed
):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert needs_cutlass(settings) == is_needed
