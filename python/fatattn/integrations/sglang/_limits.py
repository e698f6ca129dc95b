"""What the back end cannot do, found when the engine starts."""

from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.runtime_context import get_parallel

import fatattn
from fatattn.integrations._sizes import MOST_CHANNELS

from ._drafts import drafts_trees

FP8_DTYPES = torch.float8_e4m3fn, torch.float8_e5m2
_DTYPES = torch.float16, torch.bfloat16, torch.float32, *FP8_DTYPES
_ALGORITHMS = "NONE", "EAGLE", "EAGLE3", "STANDALONE", "NGRAM"


def refusal(what: str) -> fatattn.UnsupportedError:
    return fatattn.UnsupportedError(f"the attention back end fatattn lacks {what}")


def _needs(runner: Any) -> Iterator[tuple[str, Any]]:
    """Each thing that it lacks, and whether the engine needs it."""
    parallel = get_parallel()
    yield "MLA", runner.use_mla_backend
    algorithm = runner.spec_algorithm.name
    yield f"speculation by {algorithm}", algorithm not in _ALGORITHMS
    yield (
        "draft models; give them one of SGLang's own with --speculative-draft-attention-backend",
        runner.is_draft_worker,
    )
    yield "unified memory", runner.runner_ids.is_translating
    yield "context parallelism", parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1
    yield "windows that keep the prompt", runner.prefill_aware_swa
    for layer in runner.model.modules():
        if not isinstance(layer, RadixAttention):
            continue
        yield (
            "trees of drafts under a window",
            layer.sliding_window_size >= 0 and drafts_trees(runner),
        )
        yield "cross-attention", layer.is_cross_attention
        yield "local chunks", layer.use_irope and runner.attention_chunk_size
        yield "windows that do not slide", layer.window_anchor_at_start
        yield "Grok's temperature", layer.xai_temperature_len > 0
        yield f"the position encoding {layer.pos_encoding_mode}", layer.pos_encoding_mode != "NONE"
        yield f"capping by {layer.logit_capping_method}", layer.logit_capping_method != "tanh"
        channels = max(layer.qk_head_dim, layer.v_head_dim)
        yield f"head sizes over {MOST_CHANNELS}", channels > MOST_CHANNELS
        pool = runner.token_to_kv_pool.layer_router.layer(layer.layer_id).view
        # Subclasses keep scales beside the values, or lay them out otherwise.
        yield f"caches of the class {type(pool).__name__}", type(pool) is not MHATokenToKVPool
        yield "caches with blocks of scales", pool.is_quantized_kv_cache
        yield f"caches of {pool.dtype}", pool.dtype not in _DTYPES


def check(runner: Any) -> None:
    for what, is_needed in _needs(runner):
        if is_needed:
            raise refusal(what)
