"""Runs NumPy problems on a tier, with every result and workspace poisoned and fenced by guards."""

import copy
import dataclasses
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

import fatattn
from fatattn._accuracy import KDA_BOUND, promise, rms_error
from fatattn._cuda import DeviceArray
from fatattn._frameworks import ON_CPU, Framework, numpy_code, numpy_dtype
from fatattn._info import library_info, runs_as_turing

BF16 = ml_dtypes.bfloat16
IS_TURING = any(map(runs_as_turing, library_info()["devices"][:1]))
USUAL_TYPE = np.float16 if IS_TURING else BF16
BLOCK_FORMATS = ["q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
NARROW_FORMATS = ["fp16", "bf16", "fp8_e4m3", "fp8_e5m2", *BLOCK_FORMATS]
PLAIN_TYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": BF16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}
GUARD_BYTES, GUARD, POISON = 256, 0xA5, 0xFF


def bf16_arch():
    """The oldest architecture whose tensor cores this build can use for bf16."""
    images = library_info()["groups"]["decode_mma"]["images"]
    archs = [arch for image in images if (arch := image.split("_")[1]) != "75"]
    return archs[0] if archs else pytest.skip("this build has no mma tier for bf16")


def randn(rng, *shape, dtype=USUAL_TYPE):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def ints(values, dtype=np.int32):
    return np.array(values, dtype)


def offsets(lengths):
    return ints([0, *np.cumsum(lengths)])


def stored_as(x, format):
    """`x` in a cache format, written by gguf or ml_dtypes and not by fatattn."""
    if format in PLAIN_TYPES:
        return x.astype(PLAIN_TYPES[format])
    import gguf

    return gguf.quantize(x.astype(np.float32), gguf.GGMLQuantizationType[format.upper()])


def poison(array):
    array.view(np.uint8)[...] = POISON


def paged(rng, lengths, page_size, *caches, spare_entry=0):
    """Scatters dense caches over shuffled, poisoned pools. Returns the table, then the pools."""
    counts = [-(-length // page_size) for length in lengths]
    order = iter(rng.permutation(sum(counts) + 1))
    table = np.full((len(lengths), max(counts) + 1), spare_entry, np.int32)
    pools = [np.empty((sum(counts) + 1, page_size, *x.shape[2:]), x.dtype) for x in caches]
    for pool in pools:
        poison(pool)
    for b, length in enumerate(lengths):
        table[b, : counts[b]] = [next(order) for _ in range(counts[b])]
        keys = np.arange(length)
        for pool, cache in zip(pools, caches, strict=True):
            pool[table[b, keys // page_size], keys % page_size] = cache[b, :length]
    return table, *pools


def same_bits(a, b):
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def assert_matches(out, lse, q, k, v, **arguments):
    promised = promise(q, k, v, **arguments)
    assert promised.out_excess(out) <= 1
    if lse is not None:
        assert promised.lse_excess(lse) <= 1


def assert_blind(out, lse):
    """Rows that see no key."""
    assert out.size and (out.astype(np.float32) == 0).all()
    assert (lse == -np.inf).all()


def assert_rounded(result, exact):
    """Rounded once to its type, after a few roundings in fp32."""
    assert result.shape == exact.shape
    step = float(ml_dtypes.finfo(result.dtype).eps)
    np.testing.assert_allclose(result.astype(float), exact, rtol=step / 2 + 4e-6, atol=4e-6)


def kda_problem(rng, tokens, heads=2, dim=128, gate="bounded", shift=0, dtype=BF16, **shape):
    """Arguments for kda. `tokens` is a count, or a list of packed lengths; `shift` moves the gates.

    `shape` may give batch, key_heads, value_dim, is_scalar and gate_type.
    """
    is_packed = isinstance(tokens, list)
    outer = (shape.get("batch", 1), sum(tokens) if is_packed else tokens)
    count, value_dim = len(tokens) if is_packed else outer[0], shape.get("value_dim", dim)
    gates = (heads,) if shape.get("is_scalar") else (heads, dim)
    g = randn(rng, *outer, *gates, dtype=np.float32) + shift
    arguments = {
        **{
            name: randn(rng, *outer, shape.get("key_heads", heads), dim, dtype=dtype)
            for name in "qk"
        },
        "v": randn(rng, *outer, heads, value_dim, dtype=dtype),
        "g": (-np.logaddexp(0, g) if gate == "given" else g).astype(shape.get("gate_type", dtype)),
        "beta": randn(rng, *outer, heads, dtype=dtype),
        "initial_state": randn(rng, count, heads, value_dim, dim, dtype=np.float32),
        "normalize_qk": True,
        "beta_logits": True,
    }
    if gate != "given":
        arguments["a_log"] = randn(rng, heads, dtype=np.float32) / 4
        arguments["dt_bias"] = randn(rng, *gates, dtype=np.float32)
    if gate == "bounded":
        arguments["lower_bound"] = -5.0
    if is_packed:
        arguments["cu_seqlens"] = offsets(tokens)
    return arguments


def alike_keys(rng, tokens, dtype, distinct, noise, rate, is_scalar=False):
    """A few keys in turn, with noise, and log-decays of about -rate."""
    arguments = kda_problem(rng, tokens, gate="given", dtype=dtype, is_scalar=is_scalar)
    keys = randn(rng, 1, distinct, 2, 128, dtype=np.float32)[:, np.arange(tokens) % distinct]
    keys += noise * randn(rng, *keys.shape, dtype=np.float32)
    gates = -rate * np.abs(randn(rng, *arguments["g"].shape, dtype=np.float32))
    return arguments | {"k": keys.astype(dtype), "g": gates.astype(dtype), "initial_state": None}


class _GuardedFramework(Framework):
    def describe(self, name, array):
        view = array.view
        offset = view.ctypes.data - array.buffer.ctypes.data
        address = array.remote.address + offset if array.remote else view.ctypes.data
        device = array.remote.device if array.remote else ON_CPU
        return address, numpy_code(view.dtype), view.shape, view.strides, device, True

    def empty(self, like, shape, code):
        return Placed.poisoned(shape, numpy_dtype(code), like.backend)


class Placed:
    """A NumPy view, strides and all, on a backend's device."""

    _fatattn_framework = _GuardedFramework()

    def __init__(self, view, backend):
        self.view, self.backend, self.dtype = view, backend, view.dtype
        base = link = view
        while (link := getattr(link, "base", None)) is not None:
            base = link if isinstance(link, np.ndarray) else base
        self.buffer = base.ravel("K").view(np.uint8)
        self.remote = DeviceArray.from_numpy(self.buffer) if backend.is_gpu else None

    @classmethod
    def poisoned(cls, shape, dtype, backend):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        buffer = np.full(size + 2 * GUARD_BYTES, GUARD, np.uint8)
        buffer[GUARD_BYTES:-GUARD_BYTES] = POISON
        placed = cls(buffer[GUARD_BYTES:-GUARD_BYTES].view(dtype).reshape(shape), backend)
        backend.guarded.append(placed)
        return placed

    def get(self):
        if self.remote:
            self.buffer[:] = self.remote.to_numpy()
        return self.view

    def viewed(self, select):
        """Another view of the same memory."""
        other = copy.copy(self)
        other.view = select(self.view)
        return other

    def set(self, values):
        self.view[...] = values
        if self.remote:
            self.remote.write(self.buffer)


@dataclass
class Backend:
    tier: str
    guarded: list = dataclasses.field(default_factory=list)

    @property
    def is_gpu(self):
        return self.tier != "cpu"

    def place(self, value):
        if isinstance(value, list):
            return [self.place(item) for item in value]
        return Placed(value, self) if isinstance(value, np.ndarray) else value

    def place_split(self, rows, first_size):
        """The two parts of each row, as views of one array on the device."""
        whole = self.place(rows)
        return whole.viewed(lambda x: x[..., :first_size]), whole.viewed(
            lambda x: x[..., first_size:]
        )

    def poisoned(self, shape, dtype):
        return Placed.poisoned(shape, dtype, self)

    def options(self, **fields):
        return fatattn.Options(**{"tier": self.tier, **fields})

    def check_guards(self):
        while self.guarded:
            placed = self.guarded.pop()
            placed.get()
            assert (placed.buffer[:GUARD_BYTES] == GUARD).all(), "wrote before an array"
            assert (placed.buffer[-GUARD_BYTES:] == GUARD).all(), "wrote past an array"

    def call(self, operation, *args, options=None, **kwargs):
        """Runs an operation on NumPy arguments, and returns NumPy results."""
        args = [self.place(value) for value in args]
        kwargs = {name: self.place(value) for name, value in kwargs.items()}
        try:
            result = operation(*args, **kwargs, options=self.options(**(options or {})))
        finally:
            self.check_guards()
        if isinstance(result, tuple):
            return tuple(item.get() for item in result)
        return result and result.get()

    def attention(self, q, k, v, **kwargs):
        return self.call(fatattn.attention, q, k, v, **kwargs, return_lse=True)

    def kernel(self, *args, options=None, **kwargs):
        """What attention would run."""
        args = [self.place(value) for value in args]
        kwargs = {name: self.place(value) for name, value in kwargs.items()}
        options = self.options(**(options or {}))
        return fatattn.explain("attention", *args, **kwargs, options=options).kernel

    def check(self, q, k, v, options=None, **arguments):
        """Runs attention, holds it to the promised accuracy, and returns `(out, lse)`."""
        out, lse = self.attention(q, k, v, options=options, **arguments)
        assert_matches(out, lse, q, k, v, **arguments)
        return out, lse

    def check_conv(self, x, weight, state, options=None, **arguments):
        """Runs short_conv, checks its result and the whole state, and returns the result."""
        exact, after = fatattn.reference.short_conv(x, weight, state, **arguments)
        placed = self.place(state if state is None else state.copy("K"))
        out = self.call(fatattn.short_conv, x, weight, placed, **arguments, options=options)
        assert_rounded(out, exact)
        if state is not None:
            np.testing.assert_array_equal(
                placed.get().astype(float), after.astype(state.dtype).astype(float)
            )
        return out

    def check_kda(self, arguments, **options):
        """Runs kda, holds it to the promised accuracy, and returns `(out, state)`."""
        exact = fatattn.reference.kda(**arguments)
        if arguments.get("final_state") is not None:  # in place, so it must stay one array
            pool = self.place(arguments["final_state"].copy())
            arguments = arguments | {"initial_state": pool, "final_state": pool}
        fp32_bound = 1e-5 + 2**-24 * arguments["q"].shape[1]  # a rounding per token
        results = self.call(fatattn.kda, **arguments, options=options)
        for result, expected in zip(results, exact, strict=True):
            assert result.shape == expected.shape
            is_fp32 = result.dtype == np.float32 and (
                self.tier in ("cpu", "simt") or arguments["q"].dtype == np.float32
            )
            assert rms_error(result, expected) < (fp32_bound if is_fp32 else KDA_BOUND)
        return results
