from typing import Any

import torch
from torch import Tensor

from fatattn._errors import refuse_argument
from fatattn._operations import flag
from fatattn.torch import gated_norm


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor:
    for name, value in {"bias": bias, "residual": residual}.items():
        if value is not None:
            refuse_argument(name, "the gated norm adds nothing")
    if flag("prenorm", prenorm):
        refuse_argument("prenorm", "the gated norm has no residual")
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    out: Tensor = gated_norm(x, g.reshape(x.shape), weight, activation=activation, eps=eps)
    return out


class FusedRMSNormGated(torch.nn.Module):  # type: ignore[misc]
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.activation, self.bias = eps, activation, None
        ones = torch.ones(hidden_size, device=device, dtype=dtype)
        self.weight = torch.nn.Parameter(ones) if elementwise_affine else None

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor:
        return rms_norm_gated(
            x, g, self.weight, None, self.activation, residual, prenorm, eps=self.eps
        )
