from ctypes import CDLL, byref, c_char_p
from pathlib import Path
from typing import Any

import numpy as np

_library = CDLL(str(Path(__file__).with_name("libgram.so")))


def gram(x: Any) -> tuple[Any, str]:
    """x @ x.T in fp16 with fp32 sums, and the name of the variant that ran."""
    x = np.ascontiguousarray(x, np.float16)
    if x.ndim != 2 or not x.size or x.shape[0] % 16 or x.shape[1] % 16:
        raise ValueError(f"x has shape {x.shape}; it needs two axes, both multiples of 16")
    out, text = np.empty((len(x), len(x)), np.float32), c_char_p()
    if _library.gram(x.ctypes, out.ctypes, *x.shape, byref(text)):
        raise RuntimeError(f"CUDA failed: {(text.value or b'').decode()}")
    return out, (text.value or b"").decode()
