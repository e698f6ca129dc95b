"""FlashKDA's interface."""

from torch import Tensor

from fatattn.torch import kda


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    out: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float,
    initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> None:
    """Writes `out` and `final_state`. q and k are normalised, and g and beta are raw."""
    kda(
        q, k, v, g, beta, scale=scale, a_log=A_log, dt_bias=dt_bias.reshape(g.shape[2:]),
        lower_bound=lower_bound, beta_logits=True, normalize_qk=True, initial_state=initial_state,
        final_state=final_state, cu_seqlens=cu_seqlens, out=out,
    )  # fmt: skip
