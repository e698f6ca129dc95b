"""The accuracy that the operations promise, as checks of one result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from . import reference
from .reference._arrays import Floats
from .reference._latent import _index_scores

KDA_BOUND = 0.005
MULTIPLE = 4  # of what rounding explains

_FP32_STEP = 2.0**-23  # a whole step, as tensor cores truncate
_FP8_SUM_ERROR = 2.0**-14  # of the sum of its terms' sizes, on Hopper's tensor cores
_TANH_ERROR = 2.0**-11  # of the GPU's instruction


def rms_error(result: Any, exact: Any) -> float:
    """Relative to the RMS of `exact`. A result that is not finite has an infinite error."""
    error = np.linalg.norm(result.astype(np.float64) - exact) / (np.linalg.norm(exact) + 1e-300)
    return float(error if np.isfinite(error) else np.inf)


def working_type(q: Any, k: Any, v: Any) -> Any:
    if q.dtype != np.float32 or np.float32 in (k.dtype, v.dtype):
        return q.dtype
    return ml_dtypes.bfloat16 if k.dtype == ml_dtypes.bfloat16 else np.float16


class Promise(NamedTuple):
    """Attention in float64, and how far from it each row's output and LSE may be."""

    out: Floats
    lse: Floats
    out_bound: Floats
    lse_bound: Floats

    def out_excess(self, out: Any) -> float:
        """The worst row's largest error, over its bound. It is infinite if one is not finite."""
        out = _packed_like(self.out, out)
        with np.errstate(invalid="ignore"):
            errors = np.abs(out.astype(np.float64) - self.out).max(axis=-1, initial=0)
        return _worst(errors, self.out_bound)

    def lse_excess(self, lse: Any) -> float:
        lse = _packed_like(self.lse, lse)
        with np.errstate(invalid="ignore"):
            return _worst(np.where(lse == self.lse, 0, np.abs(lse - self.lse)), self.lse_bound)


def _packed_like(exact: Floats, result: Any) -> Any:
    """The reference for lists of keys packs a batch's queries."""
    is_batched = result.ndim > exact.ndim
    return result.reshape(len(exact), *result.shape[2:]) if is_batched else result


def _worst(errors: Floats, bounds: Floats) -> float:
    if not np.isfinite(errors).all():
        return float("inf")
    with np.errstate(over="ignore"):
        return float((errors / np.maximum(bounds, 1e-300)).max(initial=0))


class _Rounding:
    """To a type's count of digits. Kernels scale their inputs into its range."""

    def __init__(self, dtype: Any) -> None:
        self.unit = float(ml_dtypes.finfo(dtype).eps) / 2

    def __call__(self, x: Floats) -> Floats:
        fractions, exponents = np.frexp(x)
        return np.asarray(np.ldexp(np.round(fractions / self.unit) * self.unit, exponents))

    def noise(self, x: Floats) -> Floats:
        return np.where(self(x) == x, 0, self.unit * x)


def _explained(
    block: reference._Block, rounding: _Rounding, softcap_error: float
) -> Iterator[Floats]:
    """The output, the LSE, and the size of the error in each from independent roundings."""
    weights, lse = reference._softmax(block.logits)
    weights, sink_weight = weights[..., :-1], weights[..., -1]
    q, k, v = block.queries, block.keys.swapaxes(-1, -2), block.values
    out, size = weights @ v, np.abs(np.where(np.isfinite(lse), lse, 0))

    logits = np.where(weights > 0, np.abs(block.logits[..., :-1]), 0)
    products = abs(block.scale) * (np.abs(q) @ np.abs(k))
    noise = _FP32_STEP * (products + logits + 1) + softcap_error * np.abs(block.scores)
    shared = np.einsum("...j,...j->...", weights, noise)
    squares = noise**2
    for left, right in ((rounding.noise(q), k), (q, rounding.noise(k))):
        if left.any() and right.any():
            squares += block.scale**2 * (left**2 @ right**2)
    squares *= weights**2
    spread = np.sqrt(squares.sum(-1))
    summing = _FP32_STEP / 4 * np.sqrt(np.count_nonzero(weights, axis=-1))

    out_error = np.sqrt((squares + (rounding.unit * weights) ** 2) @ v**2)
    out_error += np.abs(out) * (rounding.unit + spread + sink_weight * shared)[..., None]
    out_error += summing[..., None] * (weights @ np.abs(v))
    yield from (out, lse, out_error.max(-1), shared + spread + summing + _FP32_STEP * size)


def selection_excess(slots: Any, top: int, max_seqlen_q: Any = None, **arguments: Any) -> float:
    """Of `select_keys`: how far a key left out outscores a chosen one, over what rounding explains.

    It is infinite unless each list is the right count of its own keys, in rising position.
    """
    worst, expected = 0.0, np.full(slots.shape, -1)
    for place, own, scores, sizes in _index_scores(**arguments):
        is_chosen = np.isin(own, slots[place])
        if is_chosen.sum() != min(top, len(own)):
            return float("inf")
        expected[place][: is_chosen.sum()] = own[is_chosen]
        if not is_chosen.all():
            low = np.flatnonzero(is_chosen)[scores[is_chosen].argmin()]
            high = np.flatnonzero(~is_chosen)[scores[~is_chosen].argmax()]
            bound = _FP8_SUM_ERROR * (sizes[low] + sizes[high])
            worst = max(worst, _worst(np.maximum(scores[high] - scores[low], 0), bound))
    return worst if np.array_equal(slots, expected) else float("inf")


def promise(q: Any, k: Any, v: Any, max_seqlen_q: Any = None, **arguments: Any) -> Promise:
    dtype = working_type(q, k, v)
    rounding = _Rounding(dtype)
    softcap_error = _TANH_ERROR if arguments.get("softcap") and dtype != np.float32 else 0
    channels = reference.dequantize(v[:0], arguments.get("v_format")).shape[-1]
    rows = q.shape[:-1]
    exact = np.zeros((*rows, channels)), np.full(rows, -np.inf)
    out_error, lse_error = np.zeros(rows), np.zeros(rows)
    is_exact = True
    for block in reference._blocks(q, k, v, **arguments):
        parts = _explained(block, rounding, softcap_error)
        for whole, part in zip((*exact, out_error, lse_error), parts, strict=True):
            whole[block.place] = block.rows(part)
        is_exact &= not any(rounding.noise(x).any() for x in (block.queries, block.keys))

    # One query's rounding moves all of its scores together, so it is worked out, not estimated.
    for block in () if is_exact else reference._blocks(q, k, v, **arguments, rounded=rounding):
        weights, lse = reference._softmax(block.logits)
        moved = block.rows(weights[..., :-1] @ block.values) - exact[0][block.place]
        out_error[block.place] += np.abs(moved).max(-1) / 2
        with np.errstate(invalid="ignore"):
            lse_error[block.place] += (
                np.nan_to_num(np.abs(block.rows(lse) - exact[1][block.place])) / 2
            )
    smallest = float(ml_dtypes.finfo(q.dtype).smallest_subnormal)
    return Promise(*exact, MULTIPLE * out_error + smallest, MULTIPLE * lse_error)
