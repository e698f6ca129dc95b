"""Graphs, streams, threads and processes."""

import threading

import numpy as np
import pytest

import fatattn
from fatattn import _cuda
from fatattn._cuda import DeviceArray, Graph, Stream
from fatattn.reference._latent import _mla_as_attention
from harness import USUAL_TYPE, Backend, assert_matches, ints, randn, same_bits, stored_as
from programs import ROOT, python

pytestmark = pytest.mark.gpu


class Replayed:
    """A paged decode call, captured once while every length is 1."""

    def __init__(self, backend, rng, format="bf16", batch=8, operation="attention", **options):
        self.operation = operation
        if operation == "mla":
            self.arrays = [randn(rng, batch, 1, 8, 576), randn(rng, 256, 16, 576)]
            self.settings, out = {"scale": 0.07}, np.empty((batch, 1, 8, 512), USUAL_TYPE)
        else:
            self.arrays = [randn(rng, batch, 1, 8, 128)]
            self.arrays += [stored_as(randn(rng, 256, 16, 2, 128), format) for _ in "kv"]
            self.settings = {"k_format": format, "v_format": format}
            out = np.empty_like(self.arrays[0])
        self.table = rng.integers(0, 256, (batch, 131072 // 16)).astype(np.int32)
        self.lengths, self.out = backend.place([np.ones(batch, np.int32), out])
        *self.inputs, table = backend.place([*self.arrays, self.table])
        self.arguments = {
            "page_table": table,
            "kv_lens": self.lengths,
            "out": self.out,
            **self.settings,
        }
        self.arguments["options"] = backend.options(**options)
        size = fatattn.explain(operation, *self.inputs, **self.arguments).workspace_bytes
        self.workspace, self.stream = DeviceArray.empty([size], np.uint8), Stream()
        self.graph = Graph(self.stream, self.launch)

    def launch(self):
        getattr(fatattn, self.operation)(
            *self.inputs, **self.arguments, workspace=self.workspace, stream=self.stream
        )

    def check_replay(self, lengths, rng):
        self.lengths.set(lengths)
        self.out.set(np.nan)
        self.workspace.write(rng.integers(0, 256, 4099, np.uint8))
        self.graph.replay()
        arguments = {"page_table": self.table, "kv_lens": ints(lengths), **self.settings}
        if self.operation == "mla":
            assert_matches(self.out.get(), None, **_mla_as_attention(*self.arrays, **arguments))
        else:
            assert_matches(self.out.get(), None, *self.arrays, **arguments)
        return self.out.get().copy()


@pytest.mark.parametrize("format", ["bf16", "q4_0"])
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}], ids=str)
def test_a_graph_replays_with_other_lengths(gpu_backend, rng, options, format):
    call = Replayed(gpu_backend, rng, format, **options)
    long = call.check_replay([100000, 0, 5, 777, 1, 16, 4097, 33], rng)
    short = call.check_replay([3, 1, 0, 777, 9, 2, 0, 64], rng)
    assert not options or same_bits(long[3], short[3])
    call.launch()
    assert same_bits(call.out.get(), short)


def test_a_long_replay_is_as_fast_as_a_fresh_call(gpu_backend, rng):
    call = Replayed(gpu_backend, rng)
    call.lengths.set([100000, 0, 5, 777, 1, 16, 4097, 33])
    call.arguments["max_seqlen_k"] = 100000

    def best(work):
        return min(call.stream.milliseconds(lambda: [work() for _ in range(10)]) for _ in range(30))

    assert best(call.graph.replay) <= 1.2 * best(call.launch)


def test_the_first_call_of_a_process_may_be_captured():
    script = """
        import numpy as np
        from fatattn import _cuda
        from harness import Backend
        from test_streams import Replayed
        _cuda.use_device(0)
        rng = np.random.default_rng(0)
        Replayed(Backend("auto"), rng).check_replay([9000, 0, 5, 777, 1, 16, 4097, 33], rng)
    """
    python(script, PYTHONPATH=f"{ROOT / 'tests'}:{ROOT / 'tests/ops'}")


@pytest.mark.parametrize("name", ["kv_lens", "page_table"])
@pytest.mark.parametrize("lengths", [[1, 3000, 40, 9, 0, 17, 2, 900], [2000]], ids=len)
@pytest.mark.parametrize("operation", ["attention", "mla"])
def test_indices_written_by_the_kernel_just_before_are_seen(
    gpu_backend, rng, operation, name, lengths
):
    """These plan early, so they must notice lengths and pages that change while they wait."""
    call = Replayed(gpu_backend, rng, batch=len(lengths), operation=operation)
    expected = call.check_replay(lengths, rng)
    after = call.arguments[name].get()
    # A conversion from fp32 to fp32 copies bits, and writes the indices last of 16 MB.
    padding = np.zeros(1 << 22, np.int32)
    source = DeviceArray.from_numpy(np.append(padding, after).view(np.float32))
    target = DeviceArray.empty(source.shape, np.float32)
    call.arguments[name] = DeviceArray(
        after.shape, after.dtype, after.strides, 0, target.memory, padding.nbytes
    )

    def copy_then_attend():
        fatattn.quantize(source, "fp32", out=target, stream=call.stream)
        call.launch()

    graph = Graph(call.stream, copy_then_attend)
    for before in (0 * after, after[::-1] // 2, after + 7):
        target.write(np.append(padding, before))
        call.out.set(np.nan)
        graph.replay()
        assert same_bits(call.out.get(), expected)


def test_splits_finish_while_another_stream_holds_the_gpu(gpu_backend, rng):
    """Blocks that linger to help with the join must never wait for one that cannot start."""
    call = Replayed(gpu_backend, rng, batch=1)
    expected = call.check_replay([60000], rng)
    x = DeviceArray.from_numpy(randn(rng, 1, 4096, 4, 128))
    out, other = DeviceArray.empty(x.shape, x.dtype), Stream()
    options = fatattn.Options(tier="simt", splits=1)
    for _ in range(5):
        fatattn.attention(x, x, x, out=out, stream=other, options=options)
        for _ in range(100):
            call.graph.replay()
        assert same_bits(call.out.get(), expected)


def test_threads_make_their_first_calls_together(gpu_backend, rng):
    inputs = [randn(rng, 2, n, 4, 256) for n in (2, 1500, 1500)]
    start, results = threading.Barrier(8), {}

    def work(index):
        _cuda.use_device(0)
        q, k, v = (DeviceArray.from_numpy(x) for x in inputs)
        arguments = {"stream": Stream(), "options": gpu_backend.options()}
        start.wait()
        try:
            out = fatattn.attention(q, k, v, window=(-3, 0) if index == 3 else None, **arguments)
            results[index] = out.to_numpy()
        except ValueError as error:
            results[index] = str(error)

    threads = [threading.Thread(target=work, args=[index]) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    serial, _ = gpu_backend.check(*inputs)
    assert "window_left is -3" in results.pop(3)
    assert len(results) == 7 and all(same_bits(out, serial) for out in results.values())


def test_a_thread_with_no_context_is_left_with_none(rng):
    x = DeviceArray.from_numpy(randn(rng, 1, 1, 1, 64, dtype=np.float32))
    out, workspace = DeviceArray.empty(x.shape, x.dtype), DeviceArray.empty([1 << 24], np.uint8)
    errors = []

    def work():
        fatattn.attention(x, x, x, out=out, workspace=workspace)
        with pytest.raises(RuntimeError, match="context") as caught:
            _cuda.current_device()
        errors.append(caught.value)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert errors and same_bits(out.to_numpy(), x.to_numpy())


def test_a_second_gpu_while_the_first_is_current(info, rng):
    if len(info["devices"]) < 2:
        pytest.skip("needs two GPUs")
    inputs = [randn(rng, 2, n, 4, 256) for n in (2, 1500, 1500)]
    first, _ = Backend("auto").check(*inputs)
    _cuda.use_device(1)
    q, k, v, out = (DeviceArray.from_numpy(x) for x in (*inputs, inputs[0]))
    workspace = DeviceArray.empty([1 << 25], np.uint8)
    _cuda.use_device(0)
    fatattn.attention(q, k, v, out=out, workspace=workspace)
    assert _cuda.current_device() == 0
    _cuda.use_device(1)
    second = out.to_numpy()
    _cuda.use_device(0)
    assert same_bits(second, first)


def test_importing_leaves_a_forked_child_free_to_use_the_gpu():
    python("""
        import os, fatattn, fatattn.cli
        if child := os.fork():
            os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(fatattn.cli.main(["bench", "--keys", "64", "--batch", "512", "--no-peers"]))
    """)


@pytest.mark.parametrize("how", ["current", "argument"])
def test_every_kernel_goes_on_the_callers_stream(rng, how):
    torch = pytest.importorskip("torch")
    real = torch.randn(2, 2000, 4, 64, device="cuda", dtype=torch.float16)
    slots = torch.arange(2000, device="cuda")

    def everything(x, **stream):
        blocks = fatattn.quantize(x, "q8_0", **stream)
        values = fatattn.dequantize(blocks, "q8_0", torch.float16, **stream)
        fatattn.append_kv(
            values[0],
            values[1],
            blocks[1:],
            blocks[:1],
            slots,
            k_format="q8_0",
            v_format="q8_0",
            **stream,
        )
        options = fatattn.Options(tier="simt", splits=3)
        parts = [
            fatattn.attention(
                x[:, :40],
                blocks,
                values,
                k_format="q8_0",
                return_lse=True,
                options=options,
                **stream,
            ),
            fatattn.attention(x[:, :40], values, x, return_lse=True, options=options, **stream),
        ]
        merged = fatattn.merge(*zip(*parts, strict=True), **stream)[0]
        return fatattn.attention(merged[:, :2], x, x, **stream)

    expected, x, side = everything(real), torch.full_like(real, torch.nan), torch.cuda.Stream()
    with torch.cuda.stream(side):
        everything(real)  # fills the allocator's pool for this stream
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1_000_000_000)
        x.copy_(real)
        out = everything(x) if how == "current" else None
    out = everything(x, stream=side) if out is None else out
    assert not side.query(), "a call waited for the GPU"
    side.synchronize()
    assert torch.equal(out, expected)
