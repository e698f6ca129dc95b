"""The steps of "Adding a kernel" in docs/internals.md, done to a copy of the source."""

import shutil
from pathlib import Path

import pytest

from programs import ROOT, python, run

pytestmark = pytest.mark.toolchain

LIST = "kAttentionKernels[] = {\n"
LINE = "    FK_KERNEL(AttentionKernel, kToy),\n"
PROBLEM = """
    import numpy as np, fatattn
    from harness import Backend, assert_matches, ints, randn
    rng = np.random.default_rng(0)
    q, k, v = (randn(rng, 2, *sizes, 24, dtype=np.float32) for sizes in [(3, 4), (50, 2), (50, 2)])
    lengths = ints([50, 17])
"""


@pytest.fixture(scope="module")
def with_toy(tmp_path_factory):
    """Runs a script over the new library, which takes the installed one's place."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    source = tmp_path_factory.mktemp("toy")
    for name in ("CMakeLists.txt", "LICENSE", "NOTICE"):
        shutil.copy(ROOT / name, source)
    attention = shutil.copytree(ROOT / "native", source / "native") / "ops/attention"

    shutil.copytree(Path(__file__).with_name("toy"), attention / "toy")
    kernels = attention / "kernels.cpp"
    kernels.write_text(kernels.read_text().replace(LIST, LIST + LINE))

    build = source / "build"
    settings = ["-DCUDA_ARCHS=80", "-DFATATTN_KERNELS=toy", "-DCMAKE_BUILD_TYPE=None"]
    run("cmake", "-S", source, "-B", build, *settings)
    run("cmake", "--build", build, "--parallel", CCACHE_BASEDIR=str(source))
    library, tests = str(build / "native/libfatattn.so.1"), str(ROOT / "tests")
    return lambda script: python(PROBLEM + script, LD_PRELOAD=library, PYTHONPATH=tests)


def test_it_is_chosen_for_what_it_lists_and_refused_for_the_rest(with_toy):
    lines = with_toy("""
    for extra in ({}, {"kv_lens": lengths}, {"softcap": 5.0}, {"causal": True}):
        try:
            print(fatattn.explain("attention", q, k, v, **extra, arch="sm_80").kernel)
        except fatattn.UnsupportedError as error:
            print(error)
    """).stdout.splitlines()
    assert lines[:2] == ["toy_simt_plain"] * 2
    assert "toy_simt: it does not implement softcap." in lines[2]
    assert "toy_simt: it does not implement causal." in lines[3]


@pytest.mark.gpu
def test_it_runs(with_toy):
    with_toy("""
    fatattn._cuda.use_device(0)
    out = Backend("simt").call(fatattn.attention, q, k, v, kv_lens=lengths)
    assert_matches(out, None, q, k, v, kv_lens=lengths)
    """)
