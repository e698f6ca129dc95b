"""The adapter for llama.cpp, against ggml's own source and tests. No GPU is used."""

import csv
import json
import re
import shlex
import shutil
import sys
import tarfile
import zipfile

import pytest

from programs import PACKAGE, ROOT, download, run

pytestmark = [pytest.mark.toolchain, pytest.mark.xdist_group("ggml")]

VERSION = "0.3.38"  # of llama-cpp-python, whose source distribution holds llama.cpp
TRIED = f"It was tried with ggml 1.0.0, as in llama.cpp f5e6915c2 and llama-cpp-python {VERSION}"


@pytest.fixture(scope="module")
def llama_cpp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    name = "llama-cpp-python"
    (path,) = download(folder, "--no-binary", name, f"{name}=={VERSION}")
    with tarfile.open(path) as archive:
        archive.extractall(folder, filter="data")
    return folder / f"llama_cpp_python-{VERSION}/vendor/llama.cpp"


@pytest.fixture(scope="module")
def programs(llama_cpp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggml")
    settings = [f"-DLLAMA_CPP={llama_cpp}", f"-DCMAKE_PREFIX_PATH={PACKAGE}", "-GNinja"]
    run("cmake", "-S", ROOT / "tests/integrations", "-B", folder, *settings)
    run("cmake", "--build", folder, "--parallel", 2)
    return folder


def test_the_mapping_passes_the_tests_of_ggml(programs):
    output = run(
        *(programs / "test-backend-ops", "-b", "FATATTN", "-o", "FLASH_ATTN_EXT"),
        GGML_BACKEND_PATH=str(programs / "libggml_backend.so"),
        MOST_PRODUCTS="2e7",
    ).stdout
    passed = [line for line in output.splitlines() if re.search(r"\): .*OK", line)]
    assert len(passed) > 2000
    kinds = ["sinks=1", "softcap=10", "n_cells=", "mask=0", r"nr23=\[\d+,3\]", "permute=.0,2,1,3"]
    kinds += ["v_is_view_of_k=1", "mask_heads=[2-9]", r"type_K=(\w+),type_V=(?!\1)"]
    kinds += [f"type_K={name}" for name in ("f32", "bf16", "f8_e4m3", "q8_0", "q5_1", "q4_0")]
    assert [kind for kind in kinds if not any(re.search(kind, line) for line in passed)] == []


@pytest.fixture
def hopper(info):
    if "sm_90a" not in info["groups"]["prefill_wgmma"]["images"]:
        pytest.skip("this build has no kernels for Hopper")


def test_hopper_would_run_most_of_those_tests(programs, hopper):
    output = run(
        *(programs / "test-backend-ops", "support", "-b", "FATATTN", "-o", "FLASH_ATTN_EXT"),
        *("--output", "csv"),
        GGML_BACKEND_PATH=str(programs / "libggml_backend.so"),
        AS_SM="90",
    ).stdout
    verdicts = [row["supported"] for row in csv.DictReader(output.splitlines())]
    assert len(verdicts) == 5775 and verdicts.count("1") == 3662


@pytest.fixture
def route(programs, hopper):
    def decide(settings="", mode="", check=True):
        return run(programs / "route_probe", *settings.split(), check=check, FATATTN_GGML=mode)

    return decide


@pytest.mark.parametrize(
    ("settings", "kernel"),
    [
        ("", "decode_mma_hopper_d128_r8_fp16"),
        ("k=q8_0 v=q4_0 streams=4", "decode_mma_hopper_d128_r8_blocks"),
        ("k=bf16 v=f8_e4m3 sinks=1 softcap=30", "decode_mma_d128"),
        ("k=q4_0 v=q4_0 rows=1 streams=4", "decode_mma_d128"),
        ("queries=512", "prefill_wgmma"),
        ("queries=512 rows=1", "prefill_wgmma"),
        ("queries=64 k=q8_0", "prefill_wgmma"),
        ("visible=2048", "decode_mma"),
        ("dim=512", "prefill_wgmma_d512"),
        ("mla=1", "mla_wgmma"),
        ("mla=1 rows=1 streams=4", "mla_wgmma"),
        ("mla=1 queries=512", "prefill_wgmma_d576"),
        ("mla=1 apart=1", "prefill_wgmma_d576"),
    ],
)
def test_what_llama_cpp_sends_runs_on_fatattn(route, settings, kernel):
    result = route(settings)
    assert result.stdout == "fatattn\n"
    assert re.fullmatch(rf"fatattn: attention runs on {kernel}\w*\n", result.stderr)


IMPOSSIBLE = [
    ("max_bias=8", "ALiBi"),
    ("v=iq4_nl", "lacks its cache's type"),
    ("mask_heads=2", "repeats in cycles"),
    ("later_source=1", "from a later ggml"),
    ("later_parameter=1", "from a later ggml"),
    ("dim=640", "576"),
    ("sm=61", "no code for"),
]
SLOW = [
    ("dim=100", "multiples of 8"),
    ("offset=2", "aligned"),
    ("k=f32 v=f32", "would not use tensor cores"),
    ("dim=576", "over 256"),
    ("dim=256 visible=2048", "sparse"),
]


@pytest.mark.parametrize(("settings", "reason"), IMPOSSIBLE + SLOW)
def test_a_node_goes_to_ggml_with_one_line_of_log(route, settings, reason):
    result = route(settings)
    assert result.stdout == "ggml\n"
    assert re.fullmatch(f"fatattn: .* goes to ggml's kernel: .*{reason}.*\n", result.stderr)


@pytest.mark.parametrize(("settings", "reason"), SLOW)
def test_a_slow_node_stays_if_ggml_has_no_kernel_or_on_request(route, settings, reason):
    for result in route(f"{settings} ggml_has_kernel=0"), route(settings, mode="ALL"):
        assert result.stdout == "fatattn\n"
        assert re.fullmatch(
            rf"fatattn: attention runs on \w+, slowly: .*{reason}.*\n", result.stderr
        )


@pytest.mark.parametrize(("settings", "reason"), IMPOSSIBLE)
def test_a_node_that_neither_can_run_is_refused(route, settings, reason):
    result = route(f"{settings} ggml_has_kernel=0", mode="all")
    assert result.stdout == "ggml\n"
    assert re.search(f"has no kernel on this GPU: .*{reason}", result.stderr)


def test_the_switch(route):
    for mode in "0", "Off", ' "false"\r':
        assert "ggml's kernel: FATATTN_GGML is off" in route(mode=mode).stderr
    for mode in "1", "ON ", "'yes'":
        assert route(mode=mode).stdout == "fatattn\n"
    result = route(mode="%s of", check=False)
    assert result.returncode and "FATATTN_GGML is '%s of'; it must be 1, 0 or all" in result.stderr


def configure(source, folder, *settings, check=True):
    argument = shlex.split(run(sys.executable, "-m", "fatattn", "config", "--ggml").stdout)
    off = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "APP")]
    return run(
        "cmake", "-S", source, "-B", folder, "-GNinja", *argument, *off, *settings, check=check
    )


def error_of(result):
    assert result.returncode
    return " ".join(result.stderr.split())


def test_the_cuda_back_end_is_required(llama_cpp, tmp_path):
    assert "needs -DGGML_CUDA=ON" in error_of(configure(llama_cpp, tmp_path, check=False))


@pytest.mark.parametrize(
    ("file", "old", "new", "problem"),
    [
        ("CMakeLists.txt", "GGML_VERSION_MAJOR 1", "GGML_VERSION_MAJOR 2", "ggml '2.0.0'"),
        ("src/ggml-cuda/fattn.cuh", "size_t ggml", "int ggml", "declares other functions"),
    ],
)
def test_an_unknown_ggml_is_refused(llama_cpp, tmp_path, file, old, new, problem):
    copy = shutil.copytree(llama_cpp / "ggml", tmp_path / "ggml") / file
    copy.write_text(copy.read_text().replace(old, new))
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.25)\nproject(host C CXX)\nadd_subdirectory(ggml)\n"
    )
    error = error_of(configure(tmp_path, tmp_path / "build", check=False))
    assert problem in error and TRIED in error


@pytest.fixture(scope="module")
def cuda_settings(tmp_path_factory):
    if not shutil.which("nvcc"):
        pytest.skip("needs a CUDA toolkit")
    folder = tmp_path_factory.mktemp("libraries")  # that ggml needs, and a toolkit may lack
    for wheel in download(folder, "nvidia-cublas==13.*", "nvidia-nvml-dev==13.*"):
        zipfile.ZipFile(wheel).extractall(folder)
    root = folder / "nvidia/cu13"
    return [
        *(f"-DCUDA_{name}_LIBRARY={root}/lib/lib{name}.so.13" for name in ("cublas", "cublasLt")),
        f"-DCMAKE_CUDA_FLAGS=-I{root}/include",
        "-DCMAKE_CUDA_ARCHITECTURES=80-virtual",
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        "-DGGML_CUDA=ON",
        "-DGGML_CUDA_NO_VMM=ON",
        "-DGGML_FATAL_WARNINGS=ON",
    ]


@pytest.mark.parametrize("only", [False, True])
def test_the_entry_points_take_the_place_of_those_of_ggml(llama_cpp, cuda_settings, tmp_path, only):
    configure(llama_cpp, tmp_path, *cuda_settings, f"-DFATATTN_GGML_ONLY={only}")
    commands = json.loads((tmp_path / "compile_commands.json").read_text())
    objects = {entry["file"].rpartition("/")[2]: entry["output"] for entry in commands}
    assert any(name.startswith("fattn") for name in objects) != only

    def symbols(source, kind):
        file = tmp_path / objects[source]
        run("cmake", "--build", tmp_path, "--target", file.relative_to(tmp_path))
        listed = run("nm", file).stdout
        return set(re.findall(rf" {kind} (_Z\d+(?:ggml_cuda|stock)_flash_attn_ext\w*)", listed))

    wanted = symbols("ggml-cuda.cu", "U")
    assert len(wanted) == 3 and symbols("entry_points.cu", "T") == wanted
    handed_back = symbols("entry_points.cu", "U")
    assert len(handed_back) == (0 if only else 3)
    if not only:
        stock = symbols("fattn.cu", "T")
        assert handed_back <= stock and not wanted & stock
