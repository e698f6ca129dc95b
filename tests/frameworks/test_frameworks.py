"""NumPy, PyTorch, CuPy and plain DLPack arrays."""

import ctypes
import threading

import numpy as np
import pytest

import fatattn
from conftest import tiers
from fatattn import _frameworks
from harness import assert_matches, ints, randn, same_bits, stored_as


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def inputs(rng):
    return [
        randn(rng, 2, n, heads, 64, dtype=np.float16) for n, heads in [(2, 8), (300, 2), (300, 2)]
    ]


@pytest.fixture(params=tiers("cpu", "cuda"))
def device(request, torch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return request.param


def test_numpy_in_numpy_out(inputs):
    out, lse = fatattn.attention(*inputs, return_lse=True, k_scale=np.float32(0.5))
    assert type(out) is type(lse) is np.ndarray
    assert_matches(out, lse, *inputs, k_scale=0.5)


@pytest.mark.parametrize("uses_exchange_api", [True, False])
def test_torch_in_torch_out(torch, device, inputs, uses_exchange_api):
    framework = _frameworks.framework_of(torch.zeros(1))
    framework = type(framework)()
    if not uses_exchange_api:  # as in an older PyTorch
        framework.uses_exchange_api, framework.shortcuts = False, None
    kind = type("Tensor", (torch.Tensor,), {"_fatattn_framework": framework})
    q, k, v = (
        torch.from_numpy(x)
        .to(device)
        .transpose(1, 2)
        .contiguous()
        .transpose(1, 2)
        .as_subclass(kind)
        for x in inputs
    )
    lengths, mask = torch.tensor([300, 17], device=device), torch.rand(300, device=device) < 0.5
    for queries in (q, q.contiguous()):
        out, lse = fatattn.attention(queries, k, v, kv_lens=lengths, mask=mask, return_lse=True)
        assert out.device == lse.device == q.device and out.is_contiguous()
        assert_matches(
            out.cpu().numpy(), lse.cpu().numpy(), *inputs, kv_lens=lengths.cpu(), mask=mask.cpu()
        )


@pytest.mark.parametrize("format", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_torch_narrow_types(torch, device, format):
    x = torch.randn(1, 50, 2, 64, device=device)
    stored = fatattn.quantize(x, format)
    assert stored.dtype == getattr(torch, format)
    assert torch.equal(fatattn.dequantize(stored, format), x.to(stored.dtype).float())
    out = fatattn.attention(x[:, :1].bfloat16(), stored, stored)
    exact = fatattn.reference.attention(x[:, :1].bfloat16(), stored, stored)
    np.testing.assert_allclose(out.float().cpu(), exact, atol=0.02)


def test_the_reference_agrees_with_pytorch(torch, inputs, rng):
    mask = torch.from_numpy(rng.standard_normal((2, 8, 2, 300)))
    q, k, v = (torch.from_numpy(x).double().transpose(1, 2) for x in inputs)
    causal = torch.ones(2, 300, dtype=torch.bool).tril(298)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask.masked_fill(~causal, -torch.inf), enable_gqa=True
    )
    np.testing.assert_allclose(
        fatattn.reference.attention(*inputs, mask=mask, causal=True),
        expected.transpose(1, 2),
        atol=1e-12,
    )


def test_asking_for_a_gradient_is_an_error(torch, inputs):
    q, k, v = (torch.from_numpy(x) for x in inputs)
    sinks = torch.nn.Parameter(torch.zeros(8))
    with pytest.raises(fatattn.UnsupportedError, match="sinks requires a gradient"):
        fatattn.attention(q, k, v, sinks=sinks)
    with torch.no_grad():
        assert not fatattn.attention(q, k, v, sinks=sinks).requires_grad


def test_a_tensor_without_memory_is_refused(torch):
    x = torch.empty(1, 1, 1, 64, device="meta")
    with pytest.raises(ValueError, match=r"q is .* on meta"):
        fatattn.attention(x, x, x)


@pytest.mark.gpu
def test_arrays_on_different_devices_are_refused(torch, inputs):
    q = torch.from_numpy(inputs[0]).cuda()
    with pytest.raises(ValueError, match="k is on the CPU, but q is on GPU 0"):
        fatattn.attention(q, *inputs[1:])


@pytest.mark.gpu
def test_torch_graphs_and_memory(torch, inputs):
    q, k, v = (torch.from_numpy(x).cuda() for x in inputs)
    lengths, graph = torch.tensor([1, 1], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fatattn.attention(q, k, v, kv_lens=lengths)
    lengths.copy_(torch.tensor([300, 99]))
    graph.replay()
    assert_matches(out.cpu().numpy(), None, *inputs, kv_lens=ints([300, 99]))

    workspace = torch.empty(
        fatattn.explain("attention", q, k, v).workspace_bytes, dtype=torch.uint8, device="cuda"
    )
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    assert fatattn.attention(q, k[:, ::2], v[:, 1::2], out=out, workspace=workspace) is out
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    with pytest.raises(ValueError, match="the workspace has"):
        fatattn.attention(q, k, v, workspace=workspace[:-1])


@pytest.mark.gpu
def test_cupy_in_cupy_out(inputs):
    cupy = pytest.importorskip("cupy")
    q, k, v = (cupy.asarray(x) for x in inputs)
    cupy.cuda.Device().synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()  # work on any other stream would be missing from the graph
        blocks = fatattn.quantize(k, "q4_0")
        out = fatattn.attention(q, blocks, v, k_format="q4_0")
        graph = stream.end_capture()
        out.fill(np.nan)
        graph.launch()
    again = fatattn.attention(q, blocks, v, k_format="q4_0", stream=stream)
    stream.synchronize()
    assert isinstance(out, cupy.ndarray) and same_bits(out.get(), again.get())
    assert_matches(
        out.get(), None, inputs[0], stored_as(inputs[1], "q4_0"), inputs[2], k_format="q4_0"
    )


class OffsetProducer:
    """Exports an array through DLPack with part of its address moved into `byte_offset`."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self):
        capsule = self.array.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        fields = (ctypes.c_uint64 * 6).from_address(pointer_of(capsule, b"dltensor"))
        fields[0] -= 256
        fields[5] += 256
        return capsule


def test_any_dlpack_producer_with_a_byte_offset(inputs):
    assert same_bits(fatattn.attention(*map(OffsetProducer, inputs)), fatattn.attention(*inputs))


def test_error_messages_belong_to_their_threads(inputs):
    wrong = []

    def work(side):
        for _ in range(300):
            try:
                fatattn.attention(*inputs, kv_lens=ints([0, side]))
            except ValueError as error:
                if f"is {side};" in str(error):
                    continue
            wrong.append(side)

    threads = [threading.Thread(target=work, args=[-1 - index]) for index in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


class Producer:
    """Exports an array through DLPack 1.0, and notes how it was asked to."""

    def __init__(self, array, **forced):
        self.array, self.forced, self.requests = array, forced, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **request):
        self.requests.append(request)
        return self.array.__dlpack__(**request | self.forced)


class CopyingProducer(Producer):
    def __dlpack__(self, copy=None, **request):
        if copy is False:
            raise BufferError("only a copy can be exported")
        return super().__dlpack__(**request, copy=True)


@pytest.mark.parametrize("copying", [CopyingProducer, lambda array: Producer(array, copy=True)])
def test_a_copy_may_be_read_but_not_written(inputs, copying):
    q, k, v = inputs
    assert same_bits(fatattn.attention(q, copying(k), v), fatattn.attention(*inputs))
    with pytest.raises(ValueError, match=r"out .* in place"):
        fatattn.attention(*inputs, out=copying(np.empty_like(q)))
    with pytest.raises(ValueError, match=r"v_cache .* in place"):
        fatattn.append_kv(k[0, :1], k[0, :1], k.copy(), copying(v), ints([0]))


def test_an_export_is_written_in_place_unless_it_is_read_only(inputs):
    out = Producer(np.full_like(inputs[0], np.nan))
    fatattn.attention(*inputs, out=out)
    assert same_bits(out.array, fatattn.attention(*inputs)) and out.requests[0]["copy"] is False
    out.array.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        fatattn.attention(*inputs, out=out)


@pytest.mark.gpu
def test_a_producer_is_told_the_stream(torch, inputs):
    q, k, v = (torch.from_numpy(x).cuda() for x in inputs)
    late, side = torch.full_like(k, torch.nan), torch.cuda.Stream()
    fatattn.attention(q, keys := Producer(k), v)
    assert keys.requests[0]["stream"] == 1  # DLPack's name for the legacy default stream
    torch.cuda.synchronize()
    torch.cuda._sleep(50_000_000)
    late.copy_(k)

    class OnDefaultStream(Producer):
        def __dlpack__(self, **request):
            with torch.cuda.stream(torch.cuda.default_stream()):
                return super().__dlpack__(**request)

    out = fatattn.attention(q, keys := OnDefaultStream(late), v, stream=side)
    side.synchronize()
    assert keys.requests[0]["stream"] == side.cuda_stream
    assert_matches(out.cpu().numpy(), None, *inputs)


def test_a_negated_view_is_read_as_its_values(torch, device, inputs):
    q, k, v = (torch.from_numpy(x).to(device) for x in inputs)
    lazy = [torch._neg_view(-x) for x in (q, k, v)]
    assert torch.equal(fatattn.attention(*lazy), fatattn.attention(q, k, v))
    with pytest.raises(ValueError, match="out is a negated view"):
        fatattn.attention(q, k, v, out=lazy[0])


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_tangent_is_refused(torch, inputs, needs_gradient):
    from torch.autograd import forward_ad

    q, k, v = (torch.from_numpy(x).requires_grad_(needs_gradient) for x in inputs)
    for attention in (fatattn.attention, fatattn.torch.attention):
        with forward_ad.dual_level():
            with pytest.raises(RuntimeError, match=r"forward|has a tangent"):
                attention(q, forward_ad.make_dual(k, torch.ones_like(k)), v)
            assert attention(q.detach(), k.detach(), v.detach()).isfinite().all()
        with pytest.raises(RuntimeError, match=r"forward|transform"):
            torch.func.jvp(lambda x, attention=attention: attention(q, x, v), (k,), (k,))


def test_autograd_learns_of_every_write(torch, device, inputs):
    q, k, v = (torch.from_numpy(x).to(device) for x in inputs)
    out, state = q.clone(), torch.zeros(2, 8, 64, 64, device=device)
    weight = torch.ones(64, device=device, requires_grad=True)
    for written, write in [
        (k, lambda: fatattn.append_kv(q[0, :, :2], q[1, :, :2], k, v, torch.arange(2).to(device))),
        (
            v,
            lambda: fatattn.torch.append_kv(
                q[0, :, :2], q[1, :, :2], k, v, torch.arange(2).to(device)
            ),
        ),
        (out, lambda: fatattn.attention(q, k, v, out=out)),
        (out, lambda: fatattn.quantize(q, "fp16", out=out)),
        (state, lambda: fatattn.kda(q, q, q, -q.abs(), q[..., 0], final_state=state)),
    ]:
        loss, version = (written * weight).sum(), q._version
        write()
        assert q._version == version
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    with torch.inference_mode():
        assert fatattn.attention(q, k, v, out=q.clone()).isfinite().all()
