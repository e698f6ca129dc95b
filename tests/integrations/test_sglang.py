"""Runs the checks of in_sglang/ in a process that has SGLang. No GPU is used."""

import shutil

from programs import install, run_checks

# With their own needs, these would bring a second PyTorch and CUDA.
ALONE = (
    "sglang==1.0.1 apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 triton==3.7.1 xgrammar==0.2.9"
)
# What the engine imports, beyond the other tests' packages.
NEEDS = """aiohttp blake3 einops fastapi loguru meteorjson<4 msgspec openai orjson
    partial-json-parser prometheus-client pybase64 pydantic python-multipart pyzmq requests
    setproctitle uvicorn uvloop xxhash zstandard"""


def test_the_engine_runs_on_fatattn(tmp_path):
    install(tmp_path, *NEEDS.split())
    install(tmp_path, "--no-deps", *ALONE.split())
    run_checks("tests/integrations/in_sglang", tmp_path)
    shutil.rmtree(tmp_path)  # a gigabyte
