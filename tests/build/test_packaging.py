"""What the installed wheel holds, links and needs."""

import re
from importlib import metadata
from importlib.metadata import distribution
from importlib.util import find_spec

import pytest

import fatattn
from programs import LIBRARY, PACKAGE, compile_c, python, run

SYSTEM_LIBRARIES = re.compile(r"(lib(c|m|dl|rt|pthread)|ld-linux[\w-]+)\.so")


def needed(binary):
    return re.findall(r"\(NEEDED\).*\[(.*)\]", run("readelf", "-d", binary).stdout)


def test_the_wheel_serves_every_python_from_3_10():
    assert "Tag: cp310-abi3-" in distribution("fatattn").read_text("WHEEL")
    assert distribution("fatattn").version.split("+")[0] == fatattn.__version__


def test_the_library_links_only_the_c_library():
    assert "[libfatattn.so.1]" in run("readelf", "-d", LIBRARY).stdout
    assert needed(LIBRARY) and all(SYSTEM_LIBRARIES.match(name) for name in needed(LIBRARY))
    (module,) = PACKAGE.glob("_native*.so")
    assert not re.search("torch|c10|cuda|python", " ".join(needed(module)))


def test_the_binding_takes_its_strings_from_libstdcxx():
    """Its own copies of their methods would call symbols that manylinux_2_28 lacks."""
    (module,) = PACKAGE.glob("_native*.so")
    imported = run("nm", "-D", "--undefined-only", "--demangle", module).stdout
    assert "::_M_append(" in imported and "_M_replace_cold" not in imported


def test_the_library_exports_the_header_and_nothing_else():
    header = (PACKAGE / "include/fatattn/fatattn.h").read_text()
    declared = set(re.findall(r"FATATTN_API [^(#]*?(fatattn_\w+)\(", header))
    exported = run("nm", "-D", "--defined-only", "--format=just-symbols", LIBRARY).stdout.split()
    symbols = {name for name in exported if not re.fullmatch(r"FATATTN_\d+", name)}
    assert all(re.search(r"@@FATATTN_\d+$", name) for name in symbols)
    assert len(declared) > 10 and {name.split("@@")[0] for name in symbols} == declared


def test_a_c99_host_on_the_cpu(tmp_path):
    run(compile_c("tests/native/abi_checks.c", tmp_path))


@pytest.mark.gpu
def test_a_c99_host_on_a_gpu(tmp_path):
    assert "decode_" in run(compile_c("tests/native/gpu_host.c", tmp_path)).stdout


def test_importing_loads_no_framework_and_no_driver():
    python("""
        import sys, fatattn
        assert not {"numpy", "torch", "cupy"} & set(sys.modules)
        assert "libcuda.so" not in open("/proc/self/maps").read()
    """)


@pytest.mark.parametrize("modules", ["torch, fatattn", "fatattn, torch"])
def test_either_import_order(modules):
    if not find_spec("torch"):
        pytest.skip("needs PyTorch")
    python(f"""
        import {modules}
        x = torch.randn(1, 1, 2, 64, device="cuda" if torch.cuda.is_available() else "cpu")
        assert torch.allclose(fatattn.attention(x, x, x), x)
    """)


def test_running_needs_no_compiler_and_leaves_no_file(tmp_path, info):
    """PTX is left out, because the driver caches what it compiles from that."""
    script = """
        import sys
        started, events = [], ("subprocess", "os.exec", "os.system", "os.fork", "socket.connect")
        sys.addaudithook(lambda event, _: event.startswith(events) and started.append(event))
        from fatattn.cli import main
        sys.exit(main(["check"]) or bool(started))
    """
    if any("compute" in image for device in info["devices"] for image in device["images"].values()):
        pytest.skip("this GPU runs the build's PTX")
    python(script, PATH="", HOME=str(tmp_path), TMPDIR=str(tmp_path), PYTHONDONTWRITEBYTECODE="1")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.gpu
def test_the_first_call_takes_under_a_second(info):
    if "compute" in info["devices"][0]["images"]["cache_simt"]:
        pytest.skip("this GPU runs the build's PTX")
    python("""
        import time, numpy, fatattn
        from fatattn import _cuda
        _cuda.use_device(0)
        x = _cuda.DeviceArray.from_numpy(numpy.ones((1, 1, 1, 64), "f2"))
        start = time.thread_time()
        fatattn.attention(x, x, x)
        assert time.thread_time() - start < 1
    """)


@pytest.mark.gpu
@pytest.mark.timing
def test_the_first_call_takes_little_gpu_memory():
    megabytes = python("""
        import ctypes, numpy, fatattn
        from fatattn import _cuda

        def free():
            sizes = ctypes.c_size_t(), ctypes.c_size_t()
            _cuda.synchronize()
            _cuda.driver("cuMemGetInfo_v2", *map(ctypes.byref, sizes))
            return sizes[0].value

        _cuda.use_device(0)
        x = _cuda.DeviceArray.from_numpy(numpy.ones((1, 1, 1, 64), "f2"))
        before = free()
        fatattn.attention(x, x, x)
        print((before - free()) / 1e6)
    """).stdout
    print(f"the first call took {megabytes.strip()} MB")
    assert float(megabytes) < 30


@pytest.mark.gpu
def test_with_ptx_forced_a_call_runs_or_says_why_not(info):
    script = """
        import numpy, fatattn
        from fatattn import _cuda
        _cuda.use_device(0)
        x = numpy.arange(64, dtype="f4")
        assert (fatattn.quantize(_cuda.DeviceArray.from_numpy(x), "fp16").to_numpy() == x).all()
    """
    result = python(script, check=False, CUDA_FORCE_PTX_JIT="1")
    ptx = [int(name[8:]) for name in info["groups"]["cache_simt"]["images"] if "compute" in name]
    if any(sm <= info["devices"][0]["sm"] for sm in ptx):
        assert result.returncode == 0, result.stderr
    else:
        assert "with CUDA_FORCE_PTX_JIT set). It was built for" in result.stderr


def test_cutlass_brings_its_licence(info):
    licences = [file for file in metadata.files("fatattn") if file.name == "CUTLASS-LICENSE.txt"]
    assert len(licences) == bool(info["groups"]["mla_tcgen05"]["images"])
    assert all("NVIDIA" in file.read_text() for file in licences)
