"""The MLA decoding functions."""

from torch import Tensor

from fatattn.torch import mla

from .._conventions import Splits, split_options


def cutlass_mla_get_workspace_size(
    max_seq_len: int, num_batches: int, sm_count: int = 0, num_kv_splits: int = 1
) -> int:
    """None is needed. The size depends on the heads, so scratch comes from PyTorch's allocator."""
    return 0


def cutlass_mla_decode(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    workspace: Tensor,
    sm_scale: float,
    num_kv_splits: int = Splits.DEFAULT,
) -> Tensor:
    """q_nope is [B, H, 512], q_pe [B, H, 64] and the cache [pages, page_size, 576]."""
    latent = q_nope.shape[-1]
    return mla(
        q_nope[:, None], kv_c_and_k_pe_cache[..., :latent], scale=sm_scale, q_rope=q_pe[:, None],
        k_rope=kv_c_and_k_pe_cache[..., latent:], v_dim=latent, kv_lens=seq_lens,
        page_table=page_table, options=split_options("num_kv_splits", num_kv_splits),
    )[:, 0]  # fmt: skip
