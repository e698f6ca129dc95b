"""The indexer, on every tier."""

import numpy as np
import pytest

import fatattn
from fatattn._accuracy import selection_excess
from fatattn._cuda import Graph, Stream
from harness import ints, offsets, poison, same_bits
from latent_problems import E4M3, check_selection, index_pool, indexer_problem
from test_large import sparse_array


def with_scores(scores, queries=1):
    """A request whose keys have exactly these scores."""
    pages = -(-len(scores) // 64)
    keys, q = np.zeros((pages, 64, 128), E4M3), np.zeros((1, queries, 1, 128), E4M3)
    keys[..., 0] = q[..., 0] = 1
    return {
        "q": q,
        "weights": np.ones((1, queries, 1), np.float32),
        "pool": index_pool(keys, np.resize(scores, (pages, 64))),
        "page_table": ints([np.arange(pages)]),
        "kv_lens": ints([len(scores)]),
    }


def test_a_case_worked_by_hand(backend):
    arguments = with_scores([1, np.nan, -0.0, 5, 0.0, -np.inf, 1], queries=2)
    for top, expected in [
        (2, [[0, 3], [0, 3]]),
        (4, [[0, 2, 3, 4], [0, 2, 3, 6]]),
        (6, [[0, 1, 2, 3, 4, 5], [0, 2, 3, 4, 5, 6]]),
        (7, [[0, 1, 2, 3, 4, 5, -1], [0, 1, 2, 3, 4, 5, 6]]),
    ]:
        assert check_selection(backend, arguments, top, is_exact=True).tolist() == [expected]


def test_the_check_finds_a_wrong_choice(rng):
    arguments = indexer_problem(rng, [500])
    slots = fatattn.reference.select_keys(**arguments, top=50)
    assert selection_excess(slots, 50, **arguments) == 0
    assert selection_excess(slots[..., ::-1], 50, **arguments) == np.inf
    arguments["weights"][..., 0] += 1
    assert selection_excess(slots, 50, **arguments) > 1


@pytest.mark.parametrize("is_exact", [False, True])
@pytest.mark.parametrize(
    ("heads", "queries", "page_size"),
    [(64, 1, 64), (32, 2, 64), (1, 19, 1), (40, 9, 24), (128, 5, 256)],
)
def test_any_head_count_and_page_size(backend, rng, heads, queries, page_size, is_exact):
    arguments = indexer_problem(rng, [2500, 0, 200, 207, 777], queries, heads, page_size, is_exact)
    check_selection(backend, arguments, 200, is_exact)


SCORES = {
    "equal": lambda rng, n: np.full(n, 3.0),
    "two values": lambda rng, n: 1.0 + (rng.random(n) < 1000 / n),
    "nearly equal": lambda rng, n: 1 + rng.integers(0, 40, n) * 2.0**-23,
    "crowded": lambda rng, n: 1 + rng.random(n) / 1000,
    "rising": lambda rng, n: np.arange(n) - n / 2,
    "falling": lambda rng, n: -np.arange(n),
    "hugely negative": lambda rng, n: -1e38 * (1 + rng.random(n)),
    "mostly -inf": lambda rng, n: np.where(rng.random(n) < 100 / n, 1, -np.inf),
    "mostly NaN": lambda rng, n: np.where(rng.random(n) < 100 / n, -np.inf, np.nan),
    "zeros of both signs": lambda rng, n: np.copysign(0, rng.standard_normal(n)),
}


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(
    ("keys", "queries", "top"), [(2049, 1, 2048), (40_001, 1, 2048), (150_003, 2, 30_000)]
)
def test_hard_scores(backend, rng, kind, keys, queries, top):
    arguments = with_scores(SCORES[kind](rng, keys).astype(np.float32), queries)
    check_selection(backend, arguments, top, is_exact=True)


@pytest.mark.parametrize("kind", ["equal", "nearly equal", "rising"])
def test_hard_scores_in_many_rows(gpu_backend, rng, kind):
    arguments = with_scores(SCORES[kind](rng, 17_000).astype(np.float32), queries=140)
    check_selection(gpu_backend, arguments, 512, is_exact=True)


@pytest.mark.parametrize("shape", [(3, 4), (12,), (12, 1)], ids=str)
def test_one_length_for_each_query(backend, rng, shape):
    arguments = indexer_problem(rng, [900] * 3, 4 if shape == (3, 4) else [5, 0, 7], is_exact=True)
    lengths = ints([900, 0, 64, 65, 300, 1, 899, 899, 70, 500, 2, 100], np.int64)
    slots = check_selection(backend, arguments | {"kv_lens": lengths.reshape(shape)}, 64, True)
    assert (slots.reshape(12, 64) >= 0).sum(-1).tolist() == lengths.clip(0, 64).tolist()


def test_a_mixed_batch_with_rows_of_no_sequence(backend, rng):
    counts = [1, 150, 0, 3, *[1] * 50]
    arguments = indexer_problem(
        rng, [3000, 400, 9, 2, *rng.integers(0, 700, 50)], [*counts[:-1], 4], heads=32
    )
    slots = check_selection(backend, arguments | {"cu_seqlens_q": offsets(counts) + 1}, 300)
    assert (slots[[0, -2, -1]] == -1).all()


def test_more_units_than_a_block_lists_at_once(gpu_backend, rng):
    arguments = indexer_problem(
        rng, rng.integers(0, 12, 9000).tolist(), heads=2, page_size=4, is_exact=True
    )
    check_selection(gpu_backend, arguments, 3, is_exact=True)


def test_scratch_is_bounded(gpu_backend, rng):
    arguments = indexer_problem(rng, [700, 900, 650], [20, 1, 30], heads=8, is_exact=True)
    arguments["page_table"] = np.pad(arguments["page_table"], [(0, 0), (0, 60_000)])
    decision = fatattn.explain("select_keys", **arguments, top=99, arch="sm_90")
    assert decision.workspace_bytes == 128 << 20 and "in 7 slab(s)" in str(decision)
    check_selection(gpu_backend, arguments, 99, is_exact=True)


def test_unused_slots_may_hold_nan(backend, rng):
    arguments = indexer_problem(rng, [650, 70])
    clean = check_selection(backend, arguments, 64)
    pool, table = arguments["pool"], arguments["page_table"]
    poison(pool[np.setdiff1d(np.arange(len(pool)), table)[0]])
    for page, used in (table[0, 10], 10), (table[1, 1], 6):
        poison(pool[page].reshape(-1)[128 * used : 128 * 64])
        poison(pool[page].reshape(-1)[128 * 64 + 4 * used :])
    assert same_bits(backend.call(fatattn.select_keys, **arguments, top=64), clean)


def test_a_key_with_nan_ranks_last(backend, rng):
    arguments = indexer_problem(rng, [64], is_exact=True)
    page = arguments["page_table"][0, 0]
    arguments["pool"][page].reshape(-1)[128 * 5 + 77] = 0x7F
    assert 64 * page + 5 not in check_selection(backend, arguments, 63, is_exact=True)


def test_a_query_gets_the_same_keys_in_any_batch(backend, rng):
    arguments = indexer_problem(rng, [5000] * 6, 3)
    whole = backend.call(fatattn.select_keys, **arguments, top=1000)
    alone = {name: x if name == "pool" else x[4:5] for name, x in arguments.items()}
    assert same_bits(check_selection(backend, alone, 1000), whole[4:5])


def test_strided_arrays_and_many_heads(general_backend, rng):
    arguments = indexer_problem(rng, [300, 100], 2, heads=130, page_size=1, is_exact=True)
    arguments |= {"pool": arguments["pool"].copy(), "q": arguments["q"].view(np.uint8)[..., ::-1]}
    out = np.full((2, 2, 100), 7, np.int32)
    general_backend.call(fatattn.select_keys, **arguments, top=50, out=out[..., ::2])
    np.testing.assert_array_equal(out[..., ::2], fatattn.reference.select_keys(**arguments, top=50))
    assert (out[..., 1::2] == 7).all()


def test_a_pool_past_4_gib(backend, rng):
    arguments, pages = indexer_problem(rng, [500]), 520_000
    data = arguments["pool"].copy()
    first = pages - len(data)
    expected = check_selection(backend, arguments, 100)
    arguments["pool"] = sparse_array(backend, (pages, 64, 132), {first * data[0].nbytes: data})
    arguments["page_table"] += first
    assert same_bits(backend.call(fatattn.select_keys, **arguments, top=100), expected + 64 * first)


def test_a_graph_is_replayed_with_other_lengths(gpu_backend, rng):
    arguments = indexer_problem(rng, [20_000] * 3, 2, heads=4, is_exact=True)
    placed = {name: gpu_backend.place(x) for name, x in arguments.items()}
    placed |= {
        "out": gpu_backend.poisoned((3, 2, 512), np.int32),
        "top": 512,
        "options": gpu_backend.options(),
    }
    size = fatattn.explain("select_keys", **placed).workspace_bytes
    placed["workspace"] = gpu_backend.poisoned([size], np.uint8)
    stream = Stream()
    graph = Graph(stream, lambda: fatattn.select_keys(**placed, stream=stream))
    for lengths in [20_000, 3, 513], [0, 0, 0], [700, 19_999, 9000]:
        placed["kv_lens"].set(lengths)
        graph.replay()
        np.testing.assert_array_equal(
            placed["out"].get(), fatattn.reference.select_keys(**arguments, top=512)
        )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.zeros((1, 1, 2, 128), np.float16)}, TypeError, "q is fp16; it must be fp8_e4m3"),
        ({"q": np.zeros((1, 1, 2, 64), E4M3)}, ValueError, "q has 64 channels"),
        ({"weights": np.zeros((1, 1, 3), np.float32)}, ValueError, "weights has shape"),
        ({"pool": np.zeros((3, 64, 128), np.uint8)}, ValueError, r"must be \[3, 64, 132\]"),
        ({"top": 0}, ValueError, "top is 0"),
        ({"kv_lens": ints([999])}, ValueError, "kv_lens holds 999 for request 0"),
        ({"page_table": ints([[0, 3]])}, ValueError, r"page_table\[0, 1\] is 3"),
        ({"page_table": np.zeros((1, 2**18 + 1), np.int32)}, ValueError, r"limit is 2\^24"),
    ],
)
def test_errors_name_their_cause(rng, changes, error, message):
    with pytest.raises(error, match=message):
        fatattn.select_keys(**indexer_problem(rng, [100], heads=2) | {"top": 9} | changes)
