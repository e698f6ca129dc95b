"""Lets vLLM's CUDA wheel run on a CPU with none of its compiled code. Import it before vLLM.

The engine, the scheduler, the cache manager and the models are vLLM's own. The stand-ins below keep
the books of greedy decoding.
"""

import os
import sys
from importlib.machinery import ModuleSpec
from unittest.mock import MagicMock, patch

import torch

os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
for name in "llguidance", "llguidance.hf", "llguidance.torch", "xgrammar":
    sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __path__=[])

import vllm.platforms  # noqa: E402
from vllm.platforms.cpu import CpuPlatform  # noqa: E402


class Platform(CpuPlatform):
    """Chooses back ends as the CUDA platform does, where CpuPlatform would ignore the choice."""

    @classmethod
    def get_attn_backend_cls(cls, selected, attn_selector_config, num_heads=None):
        backend, wanted = selected.get_class(), attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=None, **wanted):
            raise ValueError(f"{selected.name} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, config):
        scheduler, cache = config.scheduler_config, config.cache_config
        kept = scheduler.enable_chunked_prefill, cache.enable_prefix_caching
        sizes = scheduler.max_num_batched_tokens, cache.block_size
        with patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(config)
        # It changes these for its own MLA kernels.
        scheduler.enable_chunked_prefill, cache.enable_prefix_caching = kept
        scheduler.max_num_batched_tokens, cache.block_size = sizes


vllm.platforms.current_platform = Platform()


def stands_in(function):
    setattr(torch.ops._C, function.__name__, function)


def requests(states, starts):
    """Each one's row in the batch, its row in the tables of state, and its tokens."""
    bounds = starts.tolist()
    return [
        (row, state, slice(*bounds[row : row + 2])) for row, state in enumerate(states.tolist())
    ]


@stands_in
def init_cpu_memory_env(nodes):
    pass


@stands_in
def gather_block_table_cpu(table, gathered, states, *_):
    gathered[: len(states)] = table[states.long()]


@stands_in
def compute_slot_mapping_cpu(table, slots, states, starts, positions, page_size, _, padding):
    slots.fill_(padding)
    for _, state, tokens in requests(states, starts):
        page, offset = positions[tokens] // page_size, positions[tokens] % page_size
        slots[tokens] = table[state, page].long() * page_size + offset


@stands_in
def prepare_prefill_inputs_cpu(inputs, _, states, starts, all_tokens, prompt_lengths, computed):
    for _, state, tokens in requests(states, starts):
        if computed[state] < prompt_lengths[state]:
            inputs[tokens] = all_tokens[state, computed[state] :][: tokens.stop - tokens.start]


@stands_in
def prepare_pos_seq_lens_cpu(states, starts, computed, positions, lengths):
    lengths.zero_()
    for row, state, tokens in requests(states, starts):
        lengths[row] = computed[state] + tokens.stop - tokens.start
        positions[tokens] = torch.arange(computed[state], lengths[row])


@stands_in
def combine_sampled_and_draft_tokens_cpu(inputs, states, last, starts, lengths, prompt_lengths, *_):
    for row, state, tokens in requests(states, starts):
        if lengths[row] > prompt_lengths[state]:
            inputs[tokens.stop - 1] = last[state].item()
    return starts[1 : len(states) + 1].long() - 1


@stands_in
def post_update_cpu(states, computed, last, _, sampled, counts, __, starts, all_tokens, totals):
    for row, state, tokens in requests(states, starts):
        computed[state] += tokens.stop - tokens.start
        if counts[row]:
            all_tokens[state, totals[state]] = last[state] = sampled[row, 0].item()
            totals[state] += 1


@stands_in
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


from vllm.model_executor.layers import utils  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402

utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(
    layer, "cpu_linear", torch.nn.functional.linear
)
registry._run_in_subprocess = lambda function: function()  # which would lack all of this
