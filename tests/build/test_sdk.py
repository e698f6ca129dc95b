"""The C library as other projects meet it: packages and examples."""

import json
import shlex
import shutil
import sys

import pytest

from programs import PACKAGE, ROOT, run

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
