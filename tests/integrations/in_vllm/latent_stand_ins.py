"""Stand-ins for the kernels around the back ends for MLA, which vLLM has only for GPUs.

Its indexer rounds to fp8 and transformers' does not, so they would list different keys. Here both
list the same ones, scattered by the query's position.
"""

from unittest.mock import patch

import cpu_platform  # noqa: F401
import torch
from transformers.models.deepseek_v32 import modeling_deepseek_v32
from vllm import _custom_ops
from vllm._cpu_ops import gather_mla_context_cache_cpu
from vllm.model_executor.layers.attention import mla_attention, sparse_mla_attention
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla import index_group, indexer
from vllm.v1.attention.ops import metadata

MOST_KEYS = 512


def listed(positions, top):
    keys, queries = torch.arange(MOST_KEYS), positions[:, None]
    ranks = ((keys * 149 + queries * 31) % MOST_KEYS).masked_fill(keys > queries, MOST_KEYS)
    ranks, chosen = ranks.topk(top, largest=False)
    return chosen.masked_fill(ranks == MOST_KEYS, -1).int()


def list_in_vllm(self, hidden_states, qr, positions, rotary_emb):
    self.topk_indices_buffer[: len(positions)] = listed(positions, self.topk_tokens)


def list_in_transformers(self, hidden_states, **_):
    return listed(torch.arange(hidden_states.shape[1]), self.index_topk)[None]


def slots_of(requests, table, positions, *, BLOCK_SIZE, BLOCK_STRIDE_ROWS, **_):
    pages = table[requests.long()].gather(1, positions.clamp_min(0).long() // BLOCK_SIZE)
    slots = pages * BLOCK_STRIDE_ROWS + positions % BLOCK_SIZE
    return slots.masked_fill(positions < 0, -1), (positions >= 0).sum(1, dtype=torch.int32)


def requests_of_tokens(starts, *_):
    return torch.arange(len(starts) - 1).repeat_interleave(starts.diff())


def gather_packed(src_cache, dst, block_table, workspace_starts, batch_size, seq_starts):
    levels, scales, rope = src_cache.split([512, 16, 128], -1)
    scales = scales.view(torch.float32).repeat_interleave(128, -1)
    rows = [levels.view(torch.float8_e4m3fn).float() * scales, rope.view(torch.bfloat16).float()]
    gather_mla_context_cache_cpu(
        src_cache=torch.cat(rows, -1), dst=dst, block_table=block_table, starts=seq_starts,
        cu_seq_lens=workspace_starts,
    )  # fmt: skip


def reading_plain_fp8(compute):
    """vLLM's gather for CPUs refuses it, but is right for the scale of 1 that these models have."""

    def call(*arguments, **named):
        with patch.object(mla_attention, "is_quantized_kv_cache", lambda _: False):
            return compute(*arguments, **named)

    return call


base = mla_attention.MLACommonBaseImpl
base._compute_prefill_context = reading_plain_fp8(base._compute_prefill_context)
_custom_ops.cp_gather_and_upconvert_fp8_kv_cache = gather_packed
metadata.compute_token_to_req_indices = requests_of_tokens
deepseek_v2.Indexer.forward = list_in_vllm
modeling_deepseek_v32.DeepseekV32Indexer.forward = list_in_transformers
indexer.DeepseekV32IndexerMetadataBuilder.build = lambda *_, **__: None
index_group.SparseMLAIndexGroup.set_logical_topk_ready = lambda *_: None
sparse_mla_attention.triton_convert_req_index_to_global_index = slots_of
