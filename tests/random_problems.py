"""Seeded random calls of every operation. Each function gives a check that takes options."""

import ml_dtypes
import numpy as np

import fatattn
from fatattn import reference
from harness import (
    BF16,
    BLOCK_FORMATS,
    NARROW_FORMATS,
    PLAIN_TYPES,
    assert_matches,
    ints,
    kda_problem,
    offsets,
    paged,
    poison,
    randn,
    same_bits,
    stored_as,
)

FLOATS = [BF16, BF16, np.float16, np.float16, np.float32]
NAMES = {dtype: name for name, dtype in PLAIN_TYPES.items()}


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def one_in(self, count):
        return self.rng.integers(count) == 0

    def up_to(self, most, least=1):
        """Small numbers are as likely as large ones, and the edges of tiles more likely."""
        number = int(np.exp(self.rng.uniform(np.log(least + 1), np.log(most + 2)))) - 1
        if self.one_in(3):
            number = 2 ** number.bit_length() + self.pick(-1, 0, 1)
        return min(max(number, least), most)

    def head_size(self, format, most):
        step = 32 if format in BLOCK_FORMATS else self.pick(1, 8, 8, 8)
        usual = self.pick(64, 128, 128, min(192, most), 256)
        return step * int(self.rng.integers(1, most // step + 1)) if self.one_in(3) else usual

    def strided(self, x):
        """The same values, perhaps in another order or amid poison."""
        if x.ndim < 3 or not x.size or not self.one_in(3):
            return x
        order = [*self.rng.permutation(x.ndim - 1), x.ndim - 1]
        margin = self.pick(0, 16, 16, 16, 2)
        wide = np.empty(
            [x.shape[axis] + 1 for axis in order[:-1]] + [x.shape[-1] + 2 * margin], x.dtype
        )
        poison(wide)
        view = wide.transpose(np.argsort(order))[
            (*map(slice, x.shape[:-1]), slice(margin, margin + x.shape[-1]))
        ]
        if self.one_in(8):
            view = np.flip(view, self.rng.integers(x.ndim - 1))
        view[...] = x
        return view


def requests(dice, heads, channels):
    """Counts of queries and of keys, small enough for the reference."""
    batch = dice.pick(1, 1, 2, 3, 5, dice.up_to(150))
    longest = dice.pick(1, 1, dice.up_to(9), dice.up_to(40), dice.up_to(400))
    longest = max(min(longest, 4000 // (batch * heads)), 1)
    most_keys = max(
        min(
            30_000_000 // (batch * heads * longest * channels), 400_000 // (batch * channels), 3000
        ),
        20,
    )
    capacity = dice.pick(most_keys, dice.up_to(most_keys), min(longest, most_keys))
    queries = [dice.pick(1, longest, dice.up_to(longest, 0)) for _ in range(batch)]
    return [longest, *queries[1:]], [capacity, *(dice.up_to(capacity, 0) for _ in queries[1:])]


def lay_out(dice, q, caches, queries, keys, may_pack_keys):
    """Dense arrays in a random layout: q, the caches, and the arguments that describe them."""
    index, arguments = dice.pick(np.int32, np.int64), {}
    if dice.one_in(3):
        q = np.concatenate([rows[:count] for rows, count in zip(q, queries, strict=True)])
        arguments["cu_seqlens_q"] = offsets(queries).astype(index)
        arguments["max_seqlen_q"] = dice.pick(None, max(queries), max(queries), max(queries) // 3)
    layout = dice.pick("dense", "lengths", "paged", "paged", "packed" if may_pack_keys else "dense")
    if layout in ("lengths", "paged"):
        arguments["kv_lens"] = ints(keys, index)
    if layout == "paged":
        size, spare = dice.pick(1, 16, 16, 64, 128, dice.up_to(300)), dice.pick(-1, 2147480000)
        table, *caches = paged(dice.rng, keys, size, *caches, spare_entry=spare)
        arguments["page_table"] = table.astype(index)
    elif layout == "packed":
        caches = [np.concatenate([x[b, :count] for b, count in enumerate(keys)]) for x in caches]
        arguments["cu_seqlens_k"] = offsets(keys).astype(index)
    elif layout == "lengths":
        for cache in caches:
            for rows, count in zip(cache, keys, strict=True):
                poison(rows[count:])
    return dice.strided(q), [dice.strided(cache) for cache in caches], arguments


def mask_of(dice, shape):
    shape = [size if axis == 3 or dice.one_in(2) else 1 for axis, size in enumerate(shape)]
    shown = dice.rng.random(shape) < dice.pick(0.1, 0.9, 1)
    shown[..., : dice.up_to(shape[3], 0)] &= dice.one_in(2)
    if dice.one_in(2):
        return shown
    return np.where(shown, dice.rng.normal(size=shape), -np.inf).astype(dice.pick(*FLOATS))


def attention(dice, backend):
    rng, dtype = dice.rng, dice.pick(*FLOATS)
    formats = [NAMES[dtype]] * 2
    if dice.one_in(2):
        formats = [dice.pick(*NARROW_FORMATS * 3, "fp32") for _ in "kv"]
    dim = dice.head_size(formats[0], dice.pick(256, 256, 576))
    value_dim = (
        dim
        if dim % 32 == 0 and not dice.one_in(4)
        else dice.head_size(formats[1], dice.pick(256, 576))
    )
    kv_heads = dice.pick(1, 1, 2, 3)
    heads = kv_heads * dice.pick(1, 2, 4, 7, 8, 16)
    queries, keys = requests(dice, heads, max(dim, value_dim))
    batch = len(keys)
    caches = [
        stored_as(randn(rng, batch, keys[0], kv_heads, size, dtype=np.float32), format)
        for size, format in zip((dim, value_dim), formats, strict=True)
    ]
    q = randn(rng, batch, queries[0], heads, dim, dtype=dtype)
    q, caches, arguments = lay_out(dice, q, caches, queries, keys, True)
    arguments |= {"k_format": formats[0], "v_format": formats[1], "causal": not dice.one_in(3)}
    extras = {
        "scale": lambda: dice.pick(0.02, 0.2, -0.1),
        "window": lambda: (
            dice.pick(None, dice.up_to(keys[0], 0)),
            dice.pick(None, dice.up_to(40, 0)),
        ),
        "softcap": lambda: dice.pick(2.0, 50.0),
        "sinks": lambda: randn(rng, heads, dtype=dice.pick(*FLOATS)),
        "alibi_slopes": lambda: rng.random(dice.pick((heads,), (batch, heads)), np.float32) / 8,
        "mask": lambda: mask_of(dice, (batch, heads, queries[0], keys[0])),
        "k_scale": lambda: dice.pick(0.5, rng.random(kv_heads, np.float32) + 0.5),
        "v_scale": lambda: dice.pick(3.0, rng.random(kv_heads, np.float32) + 0.5),
    }
    arguments |= {name: make() for name, make in extras.items() if dice.one_in(5)}
    return lambda options: backend.check(q, *caches, **arguments, options=options)


def mla(dice, backend):
    dtype, heads = dice.pick(*FLOATS), dice.pick(16, 64, 128, dice.up_to(130))
    latent, rope = dice.pick(*[(512, 64)] * 6, (dice.up_to(200), dice.up_to(40)))
    queries, keys = requests(dice, heads, (latent + rope) // 4 + 1)
    q = randn(dice.rng, len(keys), queries[0], heads, latent + rope, dtype=dtype)
    cache = randn(dice.rng, len(keys), keys[0], latent + rope, dtype=dtype)
    q, (cache,), arguments = lay_out(dice, q, [cache], queries, keys, False)
    arguments |= {
        "q": q,
        "cache": cache,
        "scale": 192**-0.5,
        "v_dim": latent,
        "causal": not dice.one_in(4),
    }
    if dice.one_in(3):
        for name, rope_name in (("q", "q_rope"), ("cache", "k_rope")):
            parts = np.split(arguments[name], [latent], -1)
            arguments[name], arguments[rope_name] = (part.copy() for part in parts)

    def check(options):
        results = backend.call(fatattn.mla, **arguments, return_lse=True, options=options)
        assert_matches(*results, **reference._mla_as_attention(**arguments))

    return check


def kda(dice, backend):
    dtype, key_heads = dice.pick(*FLOATS), dice.pick(1, 1, 2, 3)
    longest = dice.pick(1, dice.up_to(100), dice.up_to(700 // key_heads))
    lengths = [longest, *(dice.up_to(min(longest, 100), 0) for _ in range(dice.up_to(4, 0)))]
    dim = dice.pick(64, 128, dice.head_size("bf16", 256))
    arguments = kda_problem(
        dice.rng,
        dice.pick(longest, lengths),
        heads=key_heads * dice.pick(1, 2),
        dim=dim,
        gate=dice.pick("bounded", "softplus", "given"),
        shift=dice.pick(-9, -3, 0, 4),
        dtype=dtype,
        key_heads=key_heads,
        value_dim=dice.pick(dim, dim, dice.head_size("bf16", 256)),
        is_scalar=dice.one_in(3),
        gate_type=dice.pick(dtype, dtype, np.float32),
    )
    if "cu_seqlens" in arguments:
        arguments["max_seqlen"] = dice.pick(None, longest)
    for name in ("q", "k", "v", "g", "beta", "initial_state"):
        arguments[name] = dice.strided(arguments[name])
    state = arguments["initial_state"]
    if dice.one_in(4):
        arguments["initial_state"] = None
    elif dice.one_in(3):
        pool = randn(dice.rng, len(state) + 2, *state.shape[1:], dtype=np.float32)
        slots = dice.rng.permutation(np.arange(-1, len(pool)))[: len(state)]
        slots[0] = max(slots[0], min({*range(len(pool))} - {*slots}))
        arguments |= {"initial_state": pool, "final_state": pool, "state_indices": slots}
    elif longest < 12:
        pool = randn(dice.rng, len(state) * longest, *state.shape[1:], dtype=np.float32)
        arguments |= {
            "initial_state": pool,
            "final_state": pool,
            "state_indices": dice.rng.permutation(len(pool)).reshape(-1, longest),
            "accepted": dice.rng.integers(0, longest + 2, len(state)),
        }
    return lambda options: backend.check_kda(arguments, **options)


def short_conv(dice, backend):
    taps, channels = dice.pick(2, 3, 4, 4), dice.pick(dice.up_to(300), 8 * dice.up_to(80))
    longest, count = dice.pick(1, dice.up_to(8), dice.up_to(200)), dice.up_to(5)
    lengths, lists = [dice.up_to(longest, 0) for _ in range(count)], {}
    x = randn(dice.rng, count, longest, channels, dtype=dice.pick(*FLOATS))
    if dice.one_in(2):
        x, lists["cu_seqlens"] = x.reshape(1, -1, channels), offsets(lengths)
    if dice.one_in(3):
        lists["accepted"] = dice.rng.integers(0, longest + 2, count)
    columns = taps - 1 + (longest - 1) * ("accepted" in lists)
    state = randn(dice.rng, count + 1, channels, columns, dtype=dice.pick(*FLOATS))
    lists["state_indices"] = dice.rng.permutation(np.arange(-1, count + 1))[:count]
    lists["has_state"] = dice.pick(None, dice.rng.random(count) < 0.5)
    x, weight = dice.strided(x), dice.strided(randn(dice.rng, channels, taps))
    return lambda options: backend.check_conv(x, weight, state, options, **lists)


def conversion(dice, backend):
    format = dice.pick(*NARROW_FORMATS)
    shape = [dice.up_to(9) for _ in range(dice.up_to(3, 0))] + [dice.head_size(format, 576)]
    x = dice.strided(randn(dice.rng, *shape, dtype=dice.pick(*FLOATS)))
    expected = dice.strided(stored_as(np.ascontiguousarray(x), format))

    def check(options):
        assert same_bits(backend.call(fatattn.quantize, x, format, options=options), expected)
        values = backend.call(fatattn.dequantize, expected, format, options=options)
        np.testing.assert_allclose(
            values, reference.dequantize(expected, format), rtol=1e-6, atol=1e-7
        )

    return check


def append_kv(dice, backend):
    formats, pool, heads = (
        [dice.pick(*NARROW_FORMATS) for _ in "kv"],
        (dice.up_to(9), dice.up_to(40)),
        dice.up_to(4),
    )
    slots = dice.rng.permutation(np.arange(-3, pool[0] * pool[1]))[: dice.up_to(50)]
    new = [
        randn(dice.rng, len(slots), heads, dice.head_size(f, 576), dtype=dice.pick(*FLOATS))
        for f in formats
    ]

    def check(options):
        rows = [stored_as(x, format) for x, format in zip(new, formats, strict=True)]
        caches = [backend.poisoned((*pool, *x.shape[1:]), x.dtype) for x in rows]
        expected = [cache.view.copy() for cache in caches]
        named = {"k_format": formats[0], "v_format": formats[1], "options": options}
        backend.call(fatattn.append_kv, *map(dice.strided, new), *caches, slots, **named)
        for cache, wanted, stored in zip(caches, expected, rows, strict=True):
            wanted[np.divmod(slots[slots >= 0], pool[1])] = stored[slots >= 0]
            assert same_bits(cache.get(), wanted)

    return check


def merge(dice, backend):
    shape, dtype = (
        [dice.up_to(40), *(dice.up_to(5) for _ in range(dice.up_to(3, 0)))],
        dice.pick(*FLOATS),
    )
    outs = randn(dice.rng, *shape, dice.up_to(576), dtype=dtype)
    lses = randn(dice.rng, *shape, dtype=np.float32) * dice.pick(1, 30)
    is_empty = dice.rng.random(shape) < dice.pick(0, 0.5)
    lses[is_empty], outs[is_empty] = -np.inf, np.nan
    parts = [dice.strided(outs), lses]
    if dice.one_in(2) and len(outs) <= 32:  # more would be stacked by the framework
        parts = [[stack[part, ...] for part in range(len(outs))] for stack in parts]

    def check(options):
        out, lse = backend.call(fatattn.merge, *parts, options=options)
        exact, exact_lse = reference.merge(outs, lses)
        np.testing.assert_allclose(
            out.astype(float), exact, rtol=ml_dtypes.finfo(dtype).eps.astype(float), atol=1e-5
        )
        np.testing.assert_allclose(lse, exact_lse, rtol=1e-6, atol=1e-5)

    return check


OPERATIONS = [attention] * 10 + [mla] * 3 + [kda] * 4 + [short_conv, conversion, append_kv, merge]
