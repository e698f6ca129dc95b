"""PyTorch tensors, checked against the float64 reference."""

import ml_dtypes
import numpy as np
import pytest

from fatattn import reference
from fatattn._accuracy import KDA_BOUND, promise, rms_error

torch = pytest.importorskip("torch")


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def ints(device, values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(device, lengths):
    return ints(device, np.cumsum([0, *lengths]))


def to_numpy(value):
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu()
    if value.dtype == torch.bfloat16:
        return value.float().numpy().astype(ml_dtypes.bfloat16)
    return value.numpy()


def all_to_numpy(arguments):
    return {name: to_numpy(value) for name, value in arguments.items()}


def assert_attention(out, q, k, v, **arguments):
    assert out.dtype == q.dtype and out.shape == (*q.shape[:-1], v.shape[-1])
    promised = promise(*map(to_numpy, (q, k, v)), **all_to_numpy(arguments))
    assert promised.out_excess(to_numpy(out)) <= 1


def assert_lse(lse, blind, q, k, v, **arguments):
    """`lse` has its heads before its tokens."""
    promised = promise(*map(to_numpy, (q, k, v)), **all_to_numpy(arguments))
    assert lse.dtype == torch.float32 and lse.is_contiguous()
    lse, is_blind = to_numpy(lse.mT), promised.lse == -np.inf
    assert (lse[is_blind] == blind).all()
    assert promised.lse_excess(np.where(is_blind, -np.inf, lse)) <= 1


def assert_kda(out, state, *inputs, **arguments):
    exact = reference.kda(*map(to_numpy, inputs), **all_to_numpy(arguments))
    for result, expected in zip((out, state), exact, strict=True):
        assert result.shape == expected.shape
        assert rms_error(to_numpy(result), expected) < KDA_BOUND


def assert_tuned(kernels, device):
    assert kernels and all(("_cpu" if device == "cpu" else "mma") in name for name in kernels)
