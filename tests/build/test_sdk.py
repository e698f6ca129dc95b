"""The C library and the build system as other projects meet them: packages and examples."""

import json
import shlex
import shutil
import sys
import zipfile
from importlib.util import find_spec

import pytest

from programs import PACKAGE, ROOT, python, run

EXAMPLES = ROOT / "examples"
STRICT_C = "-Wall -Wextra -Werror"
RIGHT = "attention_cpu: right\n"


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def config(*flags):
    return run(sys.executable, "-m", "fatattn", "config", *flags).stdout.strip()


@pytest.fixture(
    scope="module", params=["wheel", pytest.param("cmake", marks=pytest.mark.toolchain)]
)
def prefix(request, tmp_path_factory):
    if request.param == "wheel":
        return PACKAGE
    folder = tmp_path_factory.mktemp("sdk")
    run("cmake", "--install", request.getfixturevalue("native_build"), "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def environment(prefix):
    (folder,) = prefix.glob("lib*/pkgconfig")
    loader = {} if prefix == PACKAGE else {"LD_LIBRARY_PATH": str(folder.parent)}
    return {"PKG_CONFIG_PATH": str(folder), **loader}


def build_c_examples(folder, prefix):
    settings = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_C_FLAGS={STRICT_C}"]
    run("cmake", "-S", EXAMPLES / "c", "-B", folder, *settings)
    run("cmake", "--build", folder)


def build_with_flags(folder, flags):
    options = shlex.split(f"-std=c99 -pedantic {STRICT_C} {flags} -lm")
    run("cc", EXAMPLES / "c/decode.c", "-o", folder / "decode", *options)
    return folder / "decode"


def test_find_package(prefix, tmp_path):
    build_c_examples(tmp_path, prefix)
    assert run(tmp_path / "decode").stdout == RIGHT


@needs("pkg-config")
def test_pkg_config(environment, tmp_path):
    flags = run("pkg-config", "--cflags", "--libs", "fatattn >= 0.1", **environment).stdout
    assert run(build_with_flags(tmp_path, flags), **environment).stdout == RIGHT


def test_the_config_command(tmp_path):
    assert run(build_with_flags(tmp_path, config("--cflags", "--libs"))).stdout == RIGHT
    paths = json.loads(config("--json"))
    assert config("--cmake-prefix") == paths["cmake_prefix"] == str(PACKAGE)
    for name, inner in [("include_dir", "fatattn/fatattn.h"), ("pkgconfig_dir", "fatattn.pc")]:
        assert (PACKAGE / paths[name] / inner).is_file()
    assert (PACKAGE / paths["library"]).is_file() and paths["library"] in config()


@pytest.mark.parametrize(
    "language",
    [
        pytest.param("rust", marks=needs("pkg-config", "bindgen", "rustc")),
        pytest.param("csharp", marks=needs("pkg-config", "mcs", "mono")),
    ],
)
def test_other_languages(environment, language):
    assert run(EXAMPLES / language / "run", **environment).stdout == RIGHT


@pytest.mark.gpu
def test_the_c_example_replays_a_graph(tmp_path):
    build_c_examples(tmp_path, PACKAGE)
    if not (tmp_path / "decode_gpu").exists():
        pytest.skip("needs a CUDA toolkit")
    kernel, verdict = run(tmp_path / "decode_gpu").stdout.split()
    assert kernel.startswith("decode_") and verdict == "right"


def build_custom_kernel(folder, archs):
    """Gives its wheel, which is also unpacked in `folder`."""
    if not find_spec("scikit_build_core"):
        pytest.skip("needs scikit-build-core")
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
    run(*pip, "--wheel-dir", folder, EXAMPLES / "custom_kernel", CUDA_ARCHS=archs)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return wheel


def test_the_custom_kernel_gets_a_fat_wheel(info, tmp_path):
    if not info["cuda_runtime"]:
        pytest.skip("needs nvcc")
    wheel = build_custom_kernel(tmp_path, "75,8.6")
    report = json.loads(run(sys.executable, "-m", "fatattn", "inspect", "--json", wheel).stdout)
    modules = {row["arch"]: row["modules"] for row in report["archs"]}
    assert modules == {"sm_75": 1, "sm_86": 2, "compute_86": 2}
    script = "import gram, numpy; gram.gram(numpy.ones((16, 16)))"
    result = python(script, check=False, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    assert "RuntimeError: CUDA failed" in result.stderr


def test_the_custom_kernel_is_under_150_lines():
    files = (EXAMPLES / "custom_kernel").rglob("*.*")
    assert 0 < sum(file.read_bytes().count(b"\n") for file in files if file.suffix != ".pyc") < 150


@pytest.mark.gpu
@pytest.mark.parametrize("archs", ["native", "75-virtual"])
def test_the_custom_kernel_selects_at_run_time(info, tmp_path, archs):
    build_custom_kernel(tmp_path, archs)
    script = """
        import gram, numpy
        x = numpy.random.default_rng(0).standard_normal((48, 80)).astype("f2").astype("f8")
        out, variant = gram.gram(x)
        assert abs(out - x @ x.T).max() < 1e-3
        print(variant)
    """
    has_tensor_cores = archs == "native" and info["devices"][0]["sm"] >= 80
    variant = python(script, PYTHONPATH=str(tmp_path)).stdout.strip()
    assert variant == ("tensor_cores" if has_tensor_cores else "simt")
