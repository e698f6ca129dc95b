"""Runs the checks of in_vllm/ in a process that has vLLM's Python files. No GPU is used."""

import re
import sys
import zipfile

import pytest

from programs import download, install, python, run_checks

VERSION = "0.36.0"
# What the engine imports, beyond the other tests' packages.
NEEDS = """aiohttp cachetools cbor2 cloudpickle einops fastapi loguru msgspec openai oss-harmony
    partial-json-parser prometheus-client py-cpuinfo pybase64 pydantic pyzmq requests uvloop"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="vLLM needs Python 3.11")
def test_the_engine_runs_on_fatattn(tmp_path):
    site = tmp_path / "site"
    install(site, *NEEDS.split())
    install(site, "--no-deps", "compressed-tensors==0.20.1")  # or it would bring a second PyTorch
    (wheel,) = download(tmp_path / "wheel", f"vllm=={VERSION}")
    with zipfile.ZipFile(wheel) as archive:
        wanted = re.compile(r"\.(py|json)$|\.dist-info/")
        archive.extractall(site, filter(wanted.search, archive.namelist()))
    run_checks("tests/integrations/in_vllm", site)


def test_a_vllm_that_lacks_the_interface_still_starts(tmp_path):
    (tmp_path / "vllm.py").touch()
    script = """
        from importlib.metadata import entry_points
        (plugin,) = entry_points(group="vllm.general_plugins", name="fatattn")
        print(plugin.load()())
    """
    assert python(script, PYTHONPATH=str(tmp_path)).stdout == "None\n"
