"""Seeded random calls of sparse and fp8 mla, and of the operations that feed it."""

import numpy as np

import fatattn
from fatattn.reference._latent import _packed
from harness import BF16, ints, offsets, randn, same_bits
from latent_problems import (
    CACHES,
    check_mla,
    check_selection,
    indexer_problem,
    random_cache,
    random_lists,
)
from random_problems import FLOATS, requests


def packing_of(dice, queries):
    """The leading axes of q, and the arguments that go with them."""
    if not dice.one_in(3):
        return (len(queries), queries[0]), {}
    hint = dice.pick(None, max(queries), max(queries) // 3)
    return (sum(queries),), {"cu_seqlens_q": offsets(queries), "max_seqlen_q": hint}


def list_of(dice, cache, outer, batch, top):
    """Its entries, some of them outside the cache, and perhaps its lengths."""
    slots = cache.shape[0] * cache.shape[1]
    entries = random_lists(dice.rng, slots, *outer, top)
    entries[dice.rng.random(entries.shape) < dice.pick(0, 0.1, 0.95)] = dice.pick(-1, slots)
    shape = dice.pick(None, (batch,), outer if len(outer) == 2 else (*outer, 1))
    return dice.strided(entries), shape and dice.rng.integers(-1, top + 9, shape)


def gathered_mla(dice, backend):
    rng, (format, dim), dtype = dice.rng, dice.pick(*CACHES), dice.pick(BF16, BF16, *FLOATS)
    heads = dice.pick(8, 16, 64, 128, dice.up_to(130))
    has_lists = format == "16-bit" or not dice.one_in(3)
    queries, keys = requests(dice, heads, dim)
    outer, arguments = packing_of(dice, queries)

    def cache():
        page_size = dice.pick(1, 2, 16, 64, dice.up_to(100))
        return random_cache(rng, format, dim, dice.up_to(400 // page_size), page_size, dtype)

    arguments |= cache() | {"q": dice.strided(randn(rng, *outer, heads, dim, dtype=dtype))}
    if has_lists:
        top = min(keys[0], 30_000 // np.prod(outer)) + 1
        arguments["indices"], arguments["index_lens"] = list_of(
            dice, arguments["cache"], outer, len(keys), top
        )
        if dice.one_in(3):
            arguments["extra_cache"] = cache()["cache"]
            arguments["extra_indices"], arguments["extra_index_lens"] = list_of(
                dice, arguments["extra_cache"], outer, len(keys), dice.up_to(top)
            )
    else:
        pages, page_size = arguments["cache"].shape[:2]
        arguments["page_table"] = random_lists(rng, pages, len(keys), keys[0] // page_size + 1)
        arguments |= {"kv_lens": ints(keys), "causal": not dice.one_in(4)}
    if dice.one_in(3):
        arguments["sinks"] = randn(rng, heads, dtype=dice.pick(*FLOATS))
    return lambda options: check_mla(backend, **arguments, options=options)


def select_keys(dice, backend):
    heads, is_exact = dice.pick(32, 64, dice.up_to(130)), dice.one_in(2)
    queries, keys = requests(dice, heads, 32)
    arguments = indexer_problem(
        dice.rng,
        keys,
        dice.pick(queries, queries[0]),
        heads,
        dice.pick(64, 64, 16, dice.up_to(100)),
        is_exact,
    )
    if "cu_seqlens_q" not in arguments and dice.one_in(3):
        arguments["kv_lens"] = dice.rng.integers(
            0, ints(keys)[:, None] + 1, (len(keys), queries[0])
        )
    arguments |= {name: dice.strided(arguments[name]) for name in ("q", "weights")}
    top = dice.pick(dice.up_to(keys[0]), dice.up_to(2100))
    return lambda options: check_selection(backend, arguments, top, is_exact, **options)


def append_latent(dice, backend):
    format, dim = dice.pick(("fp8_ds_mla", 576), ("fp8_ds_v4", 512), ("fp8_ds_index", 128))
    pool = dice.up_to(9), dice.up_to(70)
    slots = dice.rng.permutation(np.arange(-3, pool[0] * pool[1]))[: dice.up_to(50)]
    values = randn(dice.rng, *pool, dim, dtype=np.float32)
    before = _packed(values, format)
    x = randn(dice.rng, len(slots), dim, dtype=np.float32) * dice.pick(1e-5, 1, 300)
    x = x.astype(dice.pick(*FLOATS))
    values.reshape(-1, dim)[slots[slots >= 0]] = x[slots >= 0]

    def check(options):
        cache = backend.place(before.copy())
        backend.call(fatattn.append_latent, x, cache, slots, cache_format=format, options=options)
        assert same_bits(cache.get(), _packed(values, format))

    return check


LATENT_OPERATIONS = [gathered_mla] * 4 + [select_keys, select_keys, append_latent]
