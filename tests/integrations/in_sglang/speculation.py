"""Stand-ins for SGLang's compiled helpers of speculative decoding, and a source of drafts."""

import cpu_engine  # noqa: F401
import numpy as np
import torch
from sglang.srt.mem_cache import allocation
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.speculative import eagle_utils, ngram_worker

# Each draft token's parent, and whether it is the token that the model will choose after that one.
TREE = [(0, False), (0, True), (1, True), (2, True)]
CHAIN = [(0, True), (1, True), (2, False), (3, True)]


def draft_with(monkeypatch, model, shape):
    class Corpus:
        def __init__(self, **_):
            pass

        def __getattr__(self, _):
            return lambda *_: None

        def batch_get(self, _, contexts, __):
            tokens, mask = [], np.eye(len(shape) + 1, dtype=bool)
            for context in contexts:
                paths = [list(context)]
                for node, (parent, is_right) in enumerate(shape, 1):
                    logits = model(torch.tensor([paths[parent]])).logits[0, -1]
                    paths.append([*paths[parent], int((logits if is_right else -logits).argmax())])
                    mask[node] |= mask[parent]
                tokens += [path[-1] for path in paths]
            return np.array(tokens), np.tile(mask.ravel(), len(contexts))

    monkeypatch.setattr(ngram_worker, "NgramCorpus", Corpus)


def link_tree(mask, lengths, positions, index, first_child, sibling, requests, size):
    trees = mask.view(requests, size, size)
    positions.copy_((lengths[:, None] + trees.sum(-1) - 1).flatten())
    index.copy_(torch.arange(requests * size).view_as(index))
    links = ngram_worker._derive_tree_links(trees.numpy(), requests, size)
    first_child[:], sibling[:] = links


def record_slots(requests, table, starts, ends, slots, _):
    shares = slots.split((ends - starts).tolist())
    for request, start, own in zip(requests, starts, shares, strict=True):
        table[request, start : start + len(own)] = own


def slots_of_drafts(req_pool_indices, req_to_token, start_offset, draft_token_num, **_):
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def accept_greedily(predicts, accept_index, accept_token_num, candidates, target_predict, **tree):
    for request, (drafts, chosen) in enumerate(zip(candidates, target_predict, strict=True)):
        path, node = [0], tree["retrieve_next_token"][request, 0]
        while node >= 0:
            is_right = drafts[node] == chosen[path[-1]]
            path += [int(node)] * bool(is_right)
            node = tree["retrieve_next_token" if is_right else "retrieve_next_sibling"][
                request, node
            ]
        rows = tree["retrieve_index"][request, path]
        accept_index[request, : len(path)], accept_token_num[request] = rows, len(path) - 1
        predicts[rows] = chosen[path].to(predicts.dtype)
    return predicts, accept_index, accept_token_num


def move_accepted(batch, accepted, _, allocator):
    """To the front of each request's draft slots."""
    slots, is_accepted = batch.out_cache_loc, accepted >= 0
    targets = slots.view(len(accepted), -1)[:, : accepted.shape[1]][is_accepted]
    pool = allocator.get_kvcache()
    for layer in range(pool.layer_num):
        for cache in pool.layer_router.read(layer).kv():
            cache[targets] = cache[slots[accepted[is_accepted].long()]]


allocation.assign_req_to_token_pool_func = record_slots
allocation.get_last_loc = allocation.get_last_loc_torch
ngram_worker.reconstruct_indices_from_tree_mask_func = link_tree
ngram_worker.assign_extend_cache_locs_func = slots_of_drafts
ngram_worker.move_accept_tokens_to_target_kvcache = move_accepted
eagle_utils.verify_tree_greedy_func = accept_greedily
MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
