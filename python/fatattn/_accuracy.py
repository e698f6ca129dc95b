"""The accuracy that the operations promise, as checks of one result."""

from typing import Any

import ml_dtypes
import numpy as np

from . import reference

KDA_BOUND = 0.005


def rms_error(result: Any, exact: Any) -> float:
    """Relative to the RMS of `exact`. A result that is not finite has an infinite error."""
    error = np.linalg.norm(result.astype(np.float64) - exact) / (np.linalg.norm(exact) + 1e-300)
    return float(error if np.isfinite(error) else np.inf)


def working_type(q: Any, k: Any, v: Any) -> Any:
    if q.dtype != np.float32 or np.float32 in (k.dtype, v.dtype):
        return q.dtype
    return ml_dtypes.bfloat16 if k.dtype == ml_dtypes.bfloat16 else np.float16


def error_and_bound(out: Any, q: Any, k: Any, v: Any, **arguments: Any) -> tuple[float, float]:
    """The largest error of `out` against float64, and the most that it may be.

    The bound is twice the error of plain attention in the working type, plus one ulp of the
    largest output, plus 1e-5. A result that is not finite has an infinite error.
    """
    exact = reference.attention(q, k, v, **arguments)
    with np.errstate(all="ignore"):
        plain = reference.attention(q, k, v, **arguments, working_type=working_type(q, k, v))
        error = np.abs(out.astype(np.float64) - exact).max(initial=0)
    # Where plain attention itself overflows, it gives no allowance.
    plain_error = np.abs(plain - exact).max(initial=0, where=np.isfinite(plain))
    largest = np.abs(exact).max(initial=1e-30)
    ulp = 2.0 ** np.floor(np.log2(largest)) * float(ml_dtypes.finfo(q.dtype).eps)
    return float(error if np.isfinite(error) else np.inf), float(2 * plain_error + ulp + 1e-5)
