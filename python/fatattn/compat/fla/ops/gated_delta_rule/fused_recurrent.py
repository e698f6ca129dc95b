from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from fatattn._operations import flag

from ..._delta_rule import delta_rule


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`gk` is a further log-decay, for each key channel."""
    if use_gate_in_kernel and g is None:
        raise ValueError("use_gate_in_kernel needs g")
    g = torch.zeros_like(v[..., 0]) if g is None else g
    if gk is not None and flag("use_gate_in_kernel", use_gate_in_kernel):
        g = -softplus(g.float() if dt_bias is None else g.float() + dt_bias.flatten())
        g, use_gate_in_kernel = g if A_log is None else g * A_log.flatten().float().exp(), False
    g = g if gk is None else g[..., None].float() + gk
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    return delta_rule(
        q, k, v, g, beta, gv=gv, scale=scale, initial_state=initial_state,
        output_final_state=output_final_state, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel, A_log=A_log, dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel, allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first, cu_seqlens=cu_seqlens,
        is_recurrent=True, **kwargs,
    )  # fmt: skip


fused_recurrent_gdn = fused_recurrent_gated_delta_rule
