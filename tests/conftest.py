import shutil
import sys
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import fatattn
from fatattn import _cuda, _errors, _native
from fatattn._info import library_info
from fatattn.cli import main

pytest.register_assert_rewrite("harness")

from harness import IS_TURING, Backend  # noqa: E402
from programs import ROOT, cmake_script, run  # noqa: E402


@cache
def why_no_gpu():
    info = library_info()
    problem = info["problem"] or info["devices"][0]["problem"]
    if not problem:
        _cuda.use_device(0)
    return problem


def pytest_addoption(parser):
    parser.addoption("--model", help="for test_generation.py: a model's name or folder")
    parser.addoption("--model-dtype", help="its type, such as bfloat16")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(f"needs a GPU: {why_no_gpu()}")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Turing's tensor cores take fewer calls than later ones."""
    try:
        return (yield)
    except (fatattn.UnsupportedError, fatattn.FallbackWarning) as error:
        causes = (
            "lack bf16",
            "does not fit this GPU's shared memory",
            "_mma: this GPU lacks its instructions",
            "no code for it on this GPU",
        )
        if IS_TURING and (cause := next((text for text in causes if text in str(error)), None)):
            pytest.skip(f"beyond Turing's tensor cores: {cause}")
        raise


def pytest_collection_modifyitems(items):
    """A fallback fails a test, unless the build was made without tensor-core kernels."""
    if not library_info()["groups"]["decode_mma"]["images"]:
        for item in items:
            item.add_marker(pytest.mark.filterwarnings("ignore::fatattn.FallbackWarning"))


def backend_of(tier):
    if tier.endswith("mma") and not any(
        name.endswith(f"_{tier}") for name in library_info()["devices"][0]["images"]
    ):
        pytest.skip(f"this build has no {tier} kernels for this GPU")
    return Backend(tier)


def kda_backend_of(tier):
    if tier.endswith("mma") and f"kda_{tier}" not in library_info()["devices"][0]["images"]:
        pytest.skip(f"this build has no kda_{tier} for this GPU")
    return Backend(tier)


def tiers(*names):
    return [pytest.param(name, marks=[] if name == "cpu" else pytest.mark.gpu) for name in names]


@pytest.fixture(params=tiers("cpu", "simt", "mma", "wgmma"))
def backend(request):
    return backend_of(request.param)


@pytest.fixture(params=tiers("cpu", "simt"))
def general_backend(request):
    """The tiers that take every problem."""
    return backend_of(request.param)


@pytest.fixture(params=tiers("simt", "mma", "wgmma"))
def gpu_backend(request):
    return backend_of(request.param)


@pytest.fixture(params=tiers("mma", "wgmma"))
def tensor_backend(request):
    return backend_of(request.param)


@pytest.fixture(params=tiers("cpu", "simt", "mma"))
def kda_backend(request):
    return kda_backend_of(request.param)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """For PyTorch, whose generator is seeded too."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of PyTorch")
    torch.manual_seed(20261225)
    return request.param


@pytest.fixture
def kernels(monkeypatch):
    """The kernel that dispatch gives each later call of attention, mla or kda."""
    names = []

    def watching(operation):
        def call(*arguments):
            request = (arguments[-1] or fatattn.Options())._request._replace(explains=True)
            names.append(operation(*arguments[:-1], SimpleNamespace(_request=request))[0])
            return operation(*arguments)

        return call

    for name in ("attention", "mla", "kda"):
        monkeypatch.setattr(_native, name, watching(getattr(_native, name)))
    return names


@pytest.fixture
def command(capsys):
    def status_and_text(*words):
        status = main([str(word) for word in words])
        captured = capsys.readouterr()
        return (
            status,
            captured.out if status == 0 or "--json" in words else captured.out + captured.err,
        )

    return status_and_text


@pytest.fixture
def rng():
    return np.random.default_rng(20261225)


@pytest.fixture
def info():
    return library_info()


@pytest.fixture(autouse=True)
def forget_warnings():
    _errors._warned.clear()


@pytest.fixture(scope="session")
def nvcc(tmp_path_factory):
    if not shutil.which("cmake"):
        pytest.skip("needs CMake")
    folders = ";".join(sys.path)  # for NVIDIA's compiler wheels
    body = "fat_find_nvcc(result supported 12.5)"
    found, _ = cmake_script(tmp_path_factory.mktemp("nvcc"), body, CMAKE_PREFIX_PATH=folders)
    return found or pytest.skip("needs nvcc")


@pytest.fixture(scope="session")
def native_build(tmp_path_factory):
    """Plain CMake's build of the CPU library and the native test programs, with no Python."""
    folder = tmp_path_factory.mktemp("native")
    flags = ["-DCUDA_ARCHS=none", "-DFATATTN_BUILD_TESTS=ON", "-DFATATTN_WERROR=ON"]
    run("cmake", "-S", ROOT, "-B", folder, *flags, "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")
    run("cmake", "--build", folder, "--parallel", "2")
    return folder
