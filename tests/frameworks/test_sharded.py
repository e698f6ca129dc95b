"""Attention over two gloo ranks on loopback."""

import os
from datetime import timedelta

from tensors import assert_attention, assert_lse, ints, randn, torch

KEYS = 90


def check_rank(rank, device, store):
    from fatattn.torch import sharded_attention

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank
    )
    torch.manual_seed(0)
    k, v, sinks = randn(device, 2, KEYS, 2, 64), randn(device, 2, KEYS, 2, 64), randn(device, 8)
    for queries, cut in [(1, 0), (1, KEYS), (20, 0), (20, KEYS), (1, 37), (20, 81)]:
        q, own = randn(device, 2, queries, 8, 64), slice(cut, None) if rank else slice(cut)
        for rules in ({}, {"causal": True, "sinks": sinks}, {"window": (15, 3), "softcap": 4.0}):
            out, lse = sharded_attention(q, k[:, own], v[:, own], return_lse=True, **rules)
            assert_attention(out, q, k, v, **rules)
            assert_lse(lse.mT.contiguous(), -torch.inf, q, k, v, **rules)

    # Paged, with each request cut at a place of its own. The second has nothing on rank 0.
    cuts, q = [75, 0], randn(device, 2, 20, 8, 64)
    starts, lengths = (cuts, [KEYS - cut for cut in cuts]) if rank else ([0, 0], cuts)
    table = ints(
        device, [[KEYS * i + start + j for j in range(KEYS)] for i, start in enumerate(starts)]
    )
    pools = (x.flatten(0, 1)[:, None] for x in (k, v))
    out = sharded_attention(q, *pools, page_table=table, kv_lens=ints(device, lengths), causal=True)
    assert_attention(out, q, k, v, causal=True)
    torch.distributed.destroy_process_group()


def test_two_ranks_of_which_one_may_hold_nothing(device, tmp_path):
    torch.multiprocessing.spawn(check_rank, (device, tmp_path / "store"), nprocs=2)
