"""Any framework's arrays, as NumPy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def _array(x: Any) -> NDArray[Any]:
    if hasattr(x, "detach"):  # PyTorch, whose narrow floats NumPy cannot take
        x = x.detach().cpu()
        x = x.double() if x.is_floating_point() else x
    return np.asarray(x)


def _floats(x: Any) -> Floats:
    with np.errstate(invalid="ignore"):
        return _array(x).astype(np.float64)
