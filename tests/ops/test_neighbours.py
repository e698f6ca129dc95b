"""short_conv and gated_norm, and the layer that they make with kda."""

from functools import partial

import numpy as np
import pytest

import fatattn
from fatattn import reference
from fatattn._cuda import Graph, Stream, synchronize
from harness import BF16, Backend, assert_rounded, ints, offsets, poison, randn, same_bits

FLOATS = [BF16, np.float16, np.float32]


@pytest.fixture
def backend(general_backend):
    return general_backend


def test_the_references_on_cases_worked_by_hand():
    x, weight, state = np.array([[[1.0], [2]]]), np.array([[1.0, 10, 100]]), np.array([[[3.0, 4]]])
    out, after = reference.short_conv(x, weight, state, bias=np.array([0.5]), activation=None)
    assert out.ravel().tolist() == [143.5, 214.5] and after.ravel().tolist() == [1, 2]
    wide = np.array([[[3.0, 4, 5]]])
    out, after = reference.short_conv(x, weight, wide, accepted=[2], activation=None)
    assert out.ravel().tolist() == [154, 215] and after.ravel().tolist() == [5, 1, 2]
    out = reference.gated_norm([1.0, 7], np.log([3, 1]), [2.0, 1], activation="sigmoid", eps=0)
    np.testing.assert_allclose(out, [0.3, 0.7])
    np.testing.assert_allclose(
        reference.gated_norm([2.0], np.log([3]), [1]), 0.75 * np.log(3), 1e-6
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("taps", [2, 3, 4])
@pytest.mark.parametrize(("tokens", "channels"), [(0, 8), (1, 300), (2, 7), (33, 520), (100, 130)])
def test_dense_sequences(backend, rng, tokens, channels, taps, dtype):
    backend.check_conv(
        randn(rng, 3, tokens, channels, dtype=dtype),
        randn(rng, channels, taps, dtype=np.float32 if taps == 3 else dtype),
        randn(rng, 3, channels, taps - 1, dtype=BF16 if taps == 2 else dtype),
        bias=randn(rng, channels, dtype=np.float16),
        activation=["silu", "sigmoid", None][taps - 2],
    )


@pytest.mark.parametrize("channels", [13, 64])
@pytest.mark.parametrize("cuts", [[0, 1, 1, 34, 98, 100, 200], [70, 70, 71, 73, 104, 137, 150]])
def test_packed_sequences_in_a_pool(backend, rng, cuts, channels):
    x, pool = randn(rng, 1, 200, channels), randn(rng, 9, 3, channels)
    poison(pool[4])
    x[:, : cuts[0]] = x[:, cuts[3] : cuts[4]] = np.nan
    backend.check_conv(
        x,
        randn(rng, channels, 4),
        pool.swapaxes(1, 2),
        cu_seqlens=ints(cuts, np.int64),
        state_indices=ints([8, 0, 4, -1, 2, 5]),
        has_state=np.array([True, False, False, True, True, True]),
    )


@pytest.mark.parametrize("counts", [[1] * 6, [1, 0, 3, 1, 0, 1], [0, 0, 0, 2, 0, 1]], ids=str)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_packed_step_gives_the_bits_of_a_prompt(backend, rng, dtype, counts):
    """Spare tokens make it look like one, and the usual step has a kernel of its own."""
    x, pool = randn(rng, 1, 40, 200, dtype=dtype), randn(rng, 9, 3, 200).swapaxes(1, 2)
    lists = {"cu_seqlens": offsets(counts), "state_indices": ints([8, 0, 4, -1, 2, 5], np.int64)}
    lists |= {"has_state": np.arange(6) != 2, "bias": randn(rng, 200, dtype=np.float32)}
    weight = randn(rng, 200, 4)
    step, prompt = (backend.check_conv(own, weight, pool, **lists) for own in (x[:, :6], x))
    assert same_bits(step, prompt[:, :6])


def test_no_state_and_channels_with_any_stride(backend, rng):
    x, weight = randn(rng, 2, 70, 64), randn(rng, 64, 4)
    out = backend.check_conv(x, weight, None)
    assert same_bits(backend.check_conv(np.asfortranarray(x), weight[::-1].copy()[::-1], None), out)


def test_a_nan_reaches_only_the_taps_that_exist(backend, rng):
    x = randn(rng, 1, 50, 8)
    x[0, 30] = np.nan
    out = backend.call(fatattn.short_conv, x, randn(rng, 8, 2), None)
    assert np.isnan(out[0]).any(1).nonzero()[0].tolist() == [30, 31]


def test_more_sequences_than_a_grid_has_rows(backend, rng):
    x, weight, state = randn(rng, 70_000, 1, 2), randn(rng, 2, 4), randn(rng, 70_000, 2, 3)
    sums = (np.concatenate([state, x.swapaxes(1, 2)], 2).astype(float) * weight).sum(2)
    out = backend.call(fatattn.short_conv, x, weight, state, activation=None)
    assert_rounded(out[:, 0], sums)


@pytest.mark.parametrize("taps", [2, 4])
@pytest.mark.parametrize("most", [5, 40])
def test_drafts(backend, rng, taps, most):
    counts = [most, 1, 0, 3, most, 2]
    backend.check_conv(
        randn(rng, 1, sum(counts), 24),
        randn(rng, 24, taps),
        randn(rng, 7, 24, taps + most - 2),
        cu_seqlens=offsets(counts),
        state_indices=ints([6, 1, 2, -1, 0, 3]),
        accepted=ints([2, most, 3, 1, 0, 99]),
    )


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(1,), (5, 100), (2, 3, 128), (2, 3, 5, 256), (3, 4099), (0, 8)])
@pytest.mark.parametrize("order", "CF")
def test_gated_norm(backend, rng, order, shape, dtype, activation):
    x, weight = randn(rng, *shape, dtype=dtype), randn(rng, shape[-1], dtype=np.float32)
    gate = np.asarray(randn(rng, *shape) * BF16(30), order=order)
    exact = reference.gated_norm(x, gate, weight, activation=activation, eps=0.1)
    out = backend.call(fatattn.gated_norm, x, gate, weight, activation=activation, eps=0.1)
    assert_rounded(out, exact)
    own = backend.place(x)
    backend.call(fatattn.gated_norm, own, gate, weight, activation=activation, eps=0.1, out=own)
    assert same_bits(own.get(), out)


class Layer:
    """Two requests of a served layer, with room for steps of four tokens."""

    HEADS, DIM, MOST = 2, 64, 4

    def __init__(self, rng, backend):
        self.backend, channels = backend, 3 * self.HEADS * self.DIM
        self.weights = randn(rng, channels, 4), randn(rng, self.DIM)
        self.history = backend.place(randn(rng, 2, channels, 2 + self.MOST))
        self.pool = backend.place(randn(rng, 8, self.HEADS, self.DIM, self.DIM, dtype=np.float32))
        self.slots = rng.permutation(8).reshape(2, self.MOST)

    def step(self, x, counts, accepted):
        call, lists = self.backend.call, {"cu_seqlens": offsets(counts), "accepted": ints(accepted)}
        mixed = call(fatattn.short_conv, x[None], self.weights[0], self.history, **lists)
        q, k, v = np.split(mixed.reshape(1, len(x), -1, self.DIM), 3, axis=2)
        out, _ = call(
            fatattn.kda, q, k, v, (-abs(q) / 8).astype(BF16), k[..., 0], normalize_qk=True,
            beta_logits=True, initial_state=self.pool, final_state=self.pool,
            state_indices=self.slots, **lists,
        )  # fmt: skip
        return call(fatattn.gated_norm, out, v, self.weights[1])[0]


def test_accepting_any_number_of_drafts_is_as_never_having_drafted(backend, rng):
    plain, drafting = (Layer(np.random.default_rng(1), backend) for _ in range(2))
    x = randn(rng, 2, 50, 384)
    expected = np.stack([plain.step(x[:, t], [1, 1], [1, 1]) for t in range(50)], 1)
    done, accepted, seen = np.zeros(2, int), [1, 1], set()
    while done.max() + Layer.MOST <= 50:
        counts = rng.integers(1, Layer.MOST + 1, 2)
        right = rng.integers(1, counts + 1)
        drafts = [randn(rng, count, 384) for count in counts]
        for n in range(2):
            drafts[n][: right[n]] = x[n, done[n] : done[n] + right[n]]
        outs = np.split(drafting.step(np.concatenate(drafts), counts, accepted), counts[:1])
        for n in range(2):
            assert same_bits(outs[n][: right[n]], expected[n, done[n] : done[n] + right[n]])
        done, accepted = done + right, right
        seen |= {*right}
    assert seen == {1, 2, 3, 4}


def chained_layers(rng, stream):
    """A call for each kernel of 20 layers, each of which feeds the next; and what they write."""
    place, outer = Backend("simt").place, (4, 1, 32)
    x, mixed = (place(randn(rng, 4, 1, 3 * 32 * 128)) for _ in range(2))
    weight, history = place(randn(rng, 12288, 4)), place(randn(rng, 4, 12288, 3))
    g, beta, norm = place(-abs(randn(rng, *outer, 128))), place(randn(rng, *outer)), randn(rng, 128)
    pool, out = place(randn(rng, 4, 32, 128, 128, dtype="f4")), place(randn(rng, *outer, 128))

    def third(array, index):
        return array.viewed(lambda whole: whole.reshape(4, 1, 3, 32, 128)[:, :, index])

    q, k, v = (third(mixed, index) for index in range(3))
    rule = {"normalize_qk": True, "beta_logits": True, "initial_state": pool, "final_state": pool}
    calls = [
        partial(fatattn.short_conv, x, weight, history, out=mixed, stream=stream),
        partial(fatattn.kda, q, k, v, g, beta, **rule, out=out, stream=stream),
        partial(fatattn.gated_norm, out, v, place(norm), out=third(x, 0), stream=stream),
    ]
    return 20 * calls, (x, pool)


@pytest.mark.gpu
def test_each_kernel_of_a_graph_waits_for_the_one_before():
    stream = Stream()
    calls, expected = chained_layers(np.random.default_rng(1), stream)
    for call in calls:
        call()
        synchronize()
    calls, results = chained_layers(np.random.default_rng(1), stream)
    Graph(stream, lambda: [call() for call in calls]).replay()
    synchronize()
    for result, wanted in zip(results, expected, strict=True):
        assert np.isfinite(result.get()).all() and same_bits(result.view, wanted.get())


X, WEIGHT, STATE = np.zeros((2, 3, 8), "f4"), np.zeros((8, 4), "f4"), np.zeros((2, 8, 3), "f4")
PACKED = {"x": X[:1], "cu_seqlens": ints([0, 0, 3])}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0]}, r"x has shape \[3, 8\]; it must be \[B, T, C\]"),
        ({"weight": WEIGHT.T}, r"weight has shape \[4, 8\]"),
        ({"weight": np.zeros((8, 5), "f4")}, "5 taps; it must have from 2 to 4"),
        ({"state": np.zeros((2, 8, 4), "f4")}, r"must be \[2, 8, 3\]: \[N, C, W - 1\]"),
        ({"accepted": ints([1, 1])}, r"must be \[2, 8, 5\]: \[slots, C, W \+ T - 2\]"),
        (PACKED | {"accepted": ints([1, 1])}, "sequence 1 has 3 tokens, but there is room for"),
        ({"state": None, "has_state": np.ones(2, bool)}, "has_state needs state"),
        ({"has_state": ints([1, 1])}, "has_state is int32; it must be bool"),
        ({"state_indices": ints([1, 1])}, "holds 1 twice"),
        ({"state_indices": ints([0, 2])}, r"state_indices\[1\] is 2"),
        ({"cu_seqlens": ints([0, 1, 3])}, r"with cu_seqlens it must be \[1, T, C\]"),
        ({"out": X}, "out must not share memory with x"),
        ({"activation": "relu"}, "it must be 'silu', 'sigmoid' or None"),
    ],
)
def test_the_convolution_names_what_is_wrong(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fatattn.short_conv(**{"x": X, "weight": WEIGHT, "state": STATE} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gate": X[0]}, "x's shape"),
        ({"weight": WEIGHT[0]}, r"it must be \[8\]"),
        ({"x": X[None, None]}, "up to four axes"),
        ({"x": X.astype(int)}, "x is int64"),
        ({"eps": -1}, "eps is -1; it cannot be negative"),
        ({"out": X[::-1]}, "out must not share memory with x"),
    ],
)
def test_the_norm_names_what_is_wrong(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fatattn.gated_norm(**{"x": X, "gate": X.copy(), "weight": WEIGHT[:, 0]} | changes)
