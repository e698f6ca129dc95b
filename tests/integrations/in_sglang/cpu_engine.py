"""Lets SGLang's CUDA wheel run on a CPU, with none of its kernels. Import it before SGLang.

The engine, the scheduler, the radix cache and the models are SGLang's own.
"""

import multiprocessing
import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock

import transformers.utils
import zmq

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
# It imports these, but greedy decoding from token IDs never calls them.
ABSENT = [
    "dill",
    "IPython",
    "jsonschema",
    "llguidance",
    "openai_harmony",
    "referencing",
    "sentencepiece",
    "sgl_kernel",
    "sglang.srt.multimodal.exact_gpu_image_preprocess",
    "torchvision",
    "vllm",
]


class StandIns:
    def find_spec(self, name, path, target=None):
        is_absent = name in ABSENT or name.partition(".")[0] in ABSENT
        return ModuleSpec(name, self, is_package=True) if is_absent else None

    def create_module(self, spec):
        return MagicMock(__spec__=spec, __path__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


transformers.utils.is_torchvision_available()  # it remembers the true answer
sys.meta_path.insert(0, StandIns())

# A spawned process would lack the stand-ins, and spend half a minute on its imports.
multiprocessing.set_start_method("fork", force=True)
multiprocessing.set_start_method = lambda *_, **__: None
# After a start that fails, it would wait for ever to deliver to the scheduler.
zmq.Context.__del__ = lambda _: None

import sglang.srt.models.registry  # noqa: E402, F401
