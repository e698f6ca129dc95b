"""A project from `fatattn new`: the manual's tutorial, its wheel, and its C library."""

import json
import os
import re
import sys
import textwrap
from pathlib import Path

import pytest

from programs import ROOT, run

pytestmark = [pytest.mark.toolchain, pytest.mark.xdist_group("new_project")]

PRELUDE = """
import sys, warnings, numpy, pytest, torch
sys.modules["fatattn"] = None
import gram
rng = numpy.random.default_rng(0)
def draw(*shape):
    return rng.standard_normal(shape).astype("f2")
def check(out, x):
    assert abs(numpy.array(out.tolist()) - x.astype("f8") @ x.astype("f8").T).max() < 1e-3
"""


class Workshop:
    """A folder, with a pip that installs into it and downloads nothing."""

    def __init__(self, folder, nvcc):
        self.folder = folder
        self.environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(folder / "site"),
            "CUDACXX": nvcc,
            "PIP_TARGET": str(folder / "site"),
            "PIP_NO_BUILD_ISOLATION": "false",  # so pip spells it
            **dict.fromkeys(["PIP_NO_DEPS", "PIP_NO_INDEX", "PIP_UPGRADE"], "true"),
        }

    def run(self, *command, inside="gram", **environment):
        place = self.folder / inside
        cwd = place if place.exists() else self.folder
        return run(*command, cwd=cwd, **self.environment | environment)

    def python(self, script, **environment):
        return self.run(sys.executable, "-c", PRELUDE + textwrap.dedent(script), **environment)


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory, nvcc):
    """The project as the tutorial leaves it."""
    for module in ("scikit_build_core", "nanobind", "torch"):
        pytest.importorskip(module)
    shop = Workshop(tmp_path_factory.mktemp("tutorial"), nvcc)
    steps = (ROOT / "docs/build-system.md").read_text().split("## Tutorial")[1].split("\n## ")[0]
    blocks = re.findall(r"([^\n]*)\n\n```(\w+)\n(.*?)```", steps, re.DOTALL)
    assert len(blocks) >= 6
    scratch = shop.folder / "block.txt"
    for sentence, language, text in blocks:
        scratch.write_text(text)
        if language == "sh":
            shop.run("bash", "-c", " && ".join(text.splitlines()))
        elif language == "diff":
            shop.run("git", "apply", scratch)
        elif language == "cuda":
            (shop.folder / "gram" / re.search("`(.*)`", sentence)[1]).write_text(text)
        elif ".cuda()" not in text or sys.modules["torch"].cuda.is_available():
            shop.run(sys.executable, "-m", "doctest", scratch)
    return shop


def test_the_wheel_is_fat_small_and_for_every_python(tutorial):
    (wheel,) = (tutorial.folder / "gram").glob("gram-*-cp310-abi3-*.whl")
    report = json.loads(run(sys.executable, "-m", "fatattn", "inspect", "--json", wheel).stdout)
    modules = {row["arch"]: row["modules"] for row in report["archs"]}
    assert modules == {"sm_80": 2, "sm_90": 3, "compute_90": 3}
    assert wheel.stat().st_size < 1.5e6
    (module,) = (tutorial.folder / "site").glob("_gram*.so")
    exported = run("nm", "--dynamic", "--defined-only", "--demangle", module).stdout
    assert "PyInit__gram" in exported and not re.search("fk[:_]|cuda", exported)


def test_options_and_their_variables(tutorial):
    tutorial.python(
        """
        x = torch.ones(64, 64).half()
        assert "(sm_89," in gram.explain(x) and "tier simt" in gram.explain(x)
        assert "fallback" not in gram.explain(x)
        assert "image compute_90" in gram.explain(x, tier="mma", as_arch="sm_120")
        with pytest.raises(RuntimeError, match="strict is on.*multiples of 16"):
            gram.explain(draw(64, 65), tier="auto")
        assert "fallback" in gram.explain(draw(64, 65), tier="auto", strict=False)
        """,
        GRAM_TIER=" SIMT",
        GRAM_AS_ARCH="8.9",
        GRAM_STRICT="yes",
    )


def test_bad_input_is_named(tutorial):
    tutorial.python("""
        import _gram
        x = torch.ones(64, 64).half()
        read_only = numpy.broadcast_to(numpy.float32(0), (64, 64))
        for error, words, call in [
            (TypeError, "x is bfloat16; it must be float16", lambda: gram.gram(x.bfloat16())),
            (ValueError, r"x has shape .64.; it must be .any, any.", lambda: gram.gram(x[0])),
            (ValueError, "x must be contiguous", lambda: gram.gram(x.T)),
            (ValueError, "x is on the CPU; gram needs a GPU", lambda: gram.gram(x)),
            (ValueError, "requires a gradient", lambda: gram.gram(x.clone().requires_grad_())),
            (ValueError, "negated", lambda: _gram.run(x, x.float()._neg_view())),
            (ValueError, "name the GPU", lambda: gram.explain(x)),
            (ValueError, "tier is 'fast'", lambda: gram.explain(x, tier="fast")),
            (RuntimeError, "build of gram has no code .*=75", lambda: gram.explain(x, as_arch=75)),
            (TypeError, "out must be a .* not NoneType", lambda: _gram.run(x, None)),
            (ValueError, "out has shape .4, 64.", lambda: _gram.run(x, x[:4].float())),
            (ValueError, "out is read-only", lambda: _gram.run(x, read_only)),
        ]:
            with pytest.raises(error, match=words):
                call()
    """)


@pytest.mark.gpu
def test_each_kernel_and_the_warning(tutorial):
    tutorial.python("""
        import _gram
        warnings.simplefilter("error")
        x = draw(80, 48)
        for options in ({}, {"as_arch": 80}, {"tier": "simt"}, {"as_arch": 70}):
            out = torch.full((80, 80), torch.nan, device="cuda")
            _gram.run(torch.tensor(x).cuda(), out, **options)
            check(out, x)
            assert out._version == 1
        odd = draw(33, 7)
        with pytest.warns(gram.FallbackWarning, match="multiples of 16") as caught:
            check(gram.gram(torch.tensor(odd).cuda()), odd)
        assert caught[0].filename == "<string>"
        check(gram.gram(torch.tensor(odd).cuda()), odd)
        assert gram.gram(torch.ones(0, 16).half().cuda()).shape == (0, 0)
        with pytest.raises(ValueError, match="out is on the CPU, but x is on GPU 0"):
            _gram.run(torch.tensor(x).cuda(), out.cpu())
    """)


STREAMS = {
    "torch": """
        side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        x, source = torch.zeros(64, 96).half().cuda(), torch.tensor(first).cuda()
        gram.gram(x), torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(200_000_000)
            check(gram.gram(x.copy_(source)), first)
        with torch.cuda.graph(graph):
            out = gram.gram(x)
        x.copy_(torch.tensor(second))
        graph.replay()
        check(out, second)
    """,
    "cupy": """
        import cupy
        x, source = cupy.zeros((64, 96), "f2"), cupy.asarray(first)
        gram.gram(x), cupy.copyto(x, x * 0), cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True) as side:
            nap = "__global__ void nap() { for (auto t = clock64(); clock64() < t + 2e8;); }"
            cupy.RawKernel(f'extern "C" {nap}', "nap")((1,), (1,), ())
            cupy.copyto(x, source)
            check(gram.gram(x), first)
            side.begin_capture()
            out = gram.gram(x)
            graph = side.end_capture()
            x.set(second)
            graph.launch()
            check(out, second)
    """,
    "jax": """
        import jax
        x, y = (gram.gram(jax.numpy.asarray(values) + 0) for values in (first, second))
        check(x + 0, first), check(y, second)
    """,
}


@pytest.mark.gpu
@pytest.mark.parametrize("framework", STREAMS)
def test_streams_and_graphs(tutorial, framework):
    pytest.importorskip(framework)
    script = "first, second = draw(2, 64, 96)" + textwrap.dedent(STREAMS[framework])
    tutorial.python(script, XLA_PYTHON_CLIENT_PREALLOCATE="false")


@pytest.mark.gpu
def test_two_projects_and_fatattn_share_a_process(tutorial):
    steps = (
        "fatattn new twin && cd twin && CUDA_ARCHS=75-virtual pip wheel . && pip install twin-*.whl"
    )
    tutorial.run("bash", "-c", steps, inside="")
    script = """
        import os, sys, torch
        sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
        import gram, twin, fatattn
        x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).half().cuda()
        for out in (gram.gram(x), twin.twin(x), twin.twin(x, tier="simt")):
            assert (out - x.double() @ x.double().T).abs().max() < 1e-3
        q = x.view(1, 1, 64, 64)
        assert fatattn.attention(q, q, q).equal(q)
        assert "image compute_75" in twin.explain(x) and "compute_75" not in gram.explain(x)
    """
    tutorial.run(sys.executable, "-c", textwrap.dedent(script))


@pytest.fixture(scope="module")
def c_library(tmp_path_factory, nvcc):
    """Built by the README's commands, under another name."""
    shop = Workshop(tmp_path_factory.mktemp("c_library"), nvcc)
    shop.run(sys.executable, "-m", "fatattn", "new", "outer")
    commands = (shop.folder / "outer/README.md").read_text().split("```sh\n")[-1].split("```")[0]
    commands = commands.replace("~/.local", str(shop.folder))
    shop.run("bash", "-c", " && ".join(commands.splitlines()), inside="outer")
    (library,) = shop.folder.glob("lib*/libouter.so")
    return library


def test_a_c_host_needs_only_the_header(c_library, tmp_path):
    (tmp_path / "host.c").write_text("""
        #include <outer.h>
        #include <stdio.h>
        int main(void) {
          float out;
          printf("%d ", outer_run(0, 0, 1, 1, 0, 0)), puts(outer_last_error());
          printf("%d\\n", outer_run(&out, &out, 1, 1, 0, 0));
        }
    """)
    flags = ["-std=c99", "-Werror", f"-I{c_library.parents[1]}/include", c_library]
    run(
        "cc", tmp_path / "host.c", *flags, f"-Wl,-rpath,{c_library.parent}", "-o", tmp_path / "host"
    )
    assert run(tmp_path / "host", CUDA_VISIBLE_DEVICES="").stdout == "1 x or out is null\n4\n"
    exported = run("nm", "--dynamic", "--defined-only", "--demangle", c_library).stdout
    assert not re.search("fk[:_]|cuda", exported)


@pytest.mark.gpu
def test_the_c_library_runs_and_warns(c_library, rng):
    import ctypes as c

    torch = pytest.importorskip("torch")
    library, messages = c.CDLL(c_library), []
    callback = c.CFUNCTYPE(None, c.c_char_p, c.c_void_p)(lambda text, _: messages.append(text))
    library.outer_set_log_callback(callback, None)
    library.outer_run.argtypes = [c.c_void_p] * 2 + [c.c_int64] * 2 + [c.c_int, c.c_void_p]
    for shape in [(32, 48), (33, 7), (33, 7)]:
        x = torch.tensor(rng.standard_normal(shape)).half().cuda()
        out = torch.full((len(x), len(x)), torch.nan, device="cuda")
        assert library.outer_run(x.data_ptr(), out.data_ptr(), *shape, 0, None) == 0
        assert (out - x.double() @ x.double().T).abs().max() < 1e-3
    assert len(messages) == 1 and b"outer falls back" in messages[0]
