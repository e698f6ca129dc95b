"""fla's settings, as one call of `kda`."""

from typing import Any

import torch
from torch import Tensor

from fatattn._errors import refuse_argument
from fatattn._operations import flag
from fatattn._options import Options
from fatattn.torch import kda

# These choose among fla's ways to the same result, or concern the backward pass.
_HINTS = {
    "chunk_indices",
    "chunk_size",
    "disable_recompute",
    "max_num_seqs",
    "safe_gate",
    "use_graph",
}
_IN_FP32 = Options(tier="simt")
_REFUSED = {
    "cp_context": "fatattn does not divide a sequence among ranks",
    "return_intermediate_states": "only the final state is formed",
    "head_first": "inputs are [B, T, H, ...]",
    "gv": "the state does not decay along its value axis",
}


def _check_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if name in _REFUSED and value is not None and value is not False:
            refuse_argument(name, _REFUSED[name])
        if name not in _REFUSED and name not in _HINTS:
            raise TypeError(f"{name} is not an argument that fatattn's fla knows")


def _gate(
    g: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, lower_bound: Any
) -> dict[str, Any]:
    return {
        "a_log": g.new_zeros(g.shape[2], dtype=torch.float32) if A_log is None else A_log.flatten(),
        "dt_bias": None if dt_bias is None else dt_bias.reshape(g.shape[2:]),
        "lower_bound": lower_bound,
    }


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    use_qk_l2norm_in_kernel: bool,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
    cu_seqlens_cpu: Tensor | None = None,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    transpose_state_layout: bool = False,
    is_recurrent: bool = False,
    inplace_final_state: bool = False,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """fla's recurrent kernels compute in fp32, and its tests hold them to that."""
    _check_others(others)
    if flag("allow_neg_eigval", allow_neg_eigval) and not use_beta_sigmoid_in_kernel:
        raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    if allow_neg_eigval:
        beta, use_beta_sigmoid_in_kernel = 2 * beta.float().sigmoid(), False
    # fla's states are [N, Hv, K, V], unless they are asked for in fatattn's order.
    is_transposed = not (
        flag("state_v_first", state_v_first)
        or flag("transpose_state_layout", transpose_state_layout)
    )
    states: dict[str, Any] = {"state_indices": ssm_state_indices, "accepted": num_accepted_tokens}
    if is_in_place := flag("inplace_final_state", inplace_final_state):
        if initial_state is None:
            raise ValueError("inplace_final_state needs initial_state")
        pool = initial_state.mT if is_transposed else initial_state
        states |= {"initial_state": pool, "final_state": pool}
    elif ssm_state_indices is not None:
        refuse_argument("ssm_state_indices", "they need inplace_final_state=True")
    elif initial_state is not None:
        start = initial_state.float() if initial_state.dtype == torch.float16 else initial_state
        states["initial_state"] = start.mT.contiguous() if is_transposed else start
    longest = None
    if cu_seqlens is not None and ssm_state_indices is not None and ssm_state_indices.ndim == 1:
        longest = 1  # as fla assumes
    if cu_seqlens is not None and cu_seqlens_cpu is not None and not torch.compiler.is_compiling():
        longest = int(cu_seqlens_cpu.diff().max())
    dtype = torch.float32 if is_recurrent and not q.dtype == k.dtype == v.dtype else v.dtype
    has_gate = flag("use_gate_in_kernel", use_gate_in_kernel)
    wants_state = flag("output_final_state", output_final_state)
    out, state = kda(
        q.to(dtype), k.to(dtype), v.to(dtype), g, beta, scale=scale, **states,
        beta_logits=use_beta_sigmoid_in_kernel, normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens, max_seqlen=longest,
        options=_IN_FP32 if is_recurrent and v.is_cuda else None,
        **(_gate(g, A_log, dt_bias, lower_bound) if has_gate else {}),
    )  # fmt: skip
    if is_in_place:
        return out.to(v.dtype), initial_state
    if not wants_state:
        return out.to(v.dtype), None
    return out.to(v.dtype), state.mT.contiguous() if is_transposed else state
