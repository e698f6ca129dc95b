"""Random problems for sparse and fp8 mla, and for the indexer."""

import numpy as np
from ml_dtypes import float8_e4m3fn as E4M3

import fatattn
from fatattn._accuracy import selection_excess
from fatattn.reference._latent import _mla_as_attention, _packed
from harness import BF16, assert_matches, ints, offsets, randn

SCALE = 192**-0.5
# A cache's format, and its channels.
CACHES = [
    ("16-bit", 576),
    ("16-bit", 512),
    ("fp8_e4m3", 576),
    ("fp8_e4m3", 512),
    ("fp8_ds_mla", 576),
    ("fp8_ds_v4", 512),
]


def with_page_stride(pages, multiple):
    """The same pages, further apart."""
    size = pages[0].nbytes
    buffer = np.full((len(pages), -(-size // multiple) * multiple), 0xFF, np.uint8)
    buffer[:, :size] = pages.reshape(len(pages), size)
    return buffer[:, :size].reshape(pages.shape)


def cache_of(values, format, dtype=BF16):
    """mla's arguments for a cache of `values` [pages, page_size, D]."""
    if format == "16-bit":
        return {"cache": values.astype(dtype)}
    if format == "fp8_e4m3":
        return {"cache": (values / 0.03).astype(E4M3), "cache_scale": 0.03}
    return {"cache": with_page_stride(_packed(values, format), 576), "cache_format": format}


def random_values(rng, pages, page_size, dim):
    """Their sizes differ by token and by group of channels, as their scales then do."""
    sizes = 2 ** rng.uniform(-2, 1, (pages, page_size, dim // 64)).repeat(64, -1)
    return (
        (randn(rng, pages, page_size, dim, dtype=np.float32) * sizes)
        .clip(-12, 12)
        .astype(np.float32)
    )


def random_cache(rng, format, dim, pages=12, page_size=64, dtype=BF16):
    return cache_of(random_values(rng, pages, page_size, dim), format, dtype)


def random_lists(rng, slots, *shape):
    return rng.integers(0, slots, shape, np.int32)


def run_mla(backend, q, **arguments):
    return backend.call(fatattn.mla, q, **{"scale": SCALE, **arguments}, return_lse=True)


def check_mla(backend, q, options=None, **arguments):
    out, lse = run_mla(backend, q, options=options, **arguments)
    assert_matches(out, lse, **_mla_as_attention(q, **{"scale": SCALE, **arguments}))
    return out, lse


def index_pool(keys, scales):
    """Of e4m3 keys [pages, page_size, 128] and their fp32 scales."""
    parts = [x.reshape(len(keys), -1).view(np.uint8) for x in (keys, scales.astype("<f4"))]
    return with_page_stride(np.concatenate(parts, 1).reshape(*keys.shape[:2], 132), 16)


def indexer_problem(rng, lengths, queries=1, heads=64, page_size=64, is_exact=False):
    """`queries` is a count, or a list of packed counts. With `is_exact`, no sum is rounded."""
    width = -(-max(lengths) // page_size) + 1
    counts = [-(-length // page_size) for length in lengths]
    table, pages = np.full((len(lengths), width), -1, np.int32), sum(counts) + 1
    table[np.arange(width) < np.array(counts)[:, None]] = rng.permutation(pages)[1:]
    outer = (sum(queries),) if isinstance(queries, list) else (len(lengths), queries)

    def draw(*shape):
        return (
            rng.integers(-2, 3, shape).astype(np.float32)
            if is_exact
            else randn(rng, *shape, dtype=np.float32)
        )

    scales = (
        2.0 ** rng.integers(-1, 2, (pages, page_size))
        if is_exact
        else rng.random((pages, page_size)) + 0.5
    )
    arguments = {
        "q": draw(*outer, heads, 128).astype(E4M3),
        "weights": draw(*outer, heads),
        "pool": index_pool(draw(pages, page_size, 128).astype(E4M3), scales),
        "page_table": table,
        "kv_lens": ints(lengths),
    }
    return arguments | ({"cu_seqlens_q": offsets(queries)} if isinstance(queries, list) else {})


def check_selection(backend, arguments, top, is_exact=False, **options):
    slots = backend.call(fatattn.select_keys, **arguments, top=top, options=options)
    if is_exact:
        np.testing.assert_array_equal(slots, fatattn.reference.select_keys(**arguments, top=top))
    else:
        assert selection_excess(slots, top, **arguments) <= 1
    return slots
