"""What differs between array libraries. None is imported until one of its arrays arrives."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from ._errors import UnsupportedError
from ._types import DTYPE_CODES, DTYPE_NAMES

Array = Any
ON_CPU = -1
_DLPACK_GPUS = 2, 13  # CUDA and managed memory

# Address, type code (0 if unknown), shape, byte strides, GPU ordinal or ON_CPU, and writability.
Description = tuple[int, int, tuple[int, ...], tuple[int, ...], int, bool]

_stream: ContextVar[int] = ContextVar("stream", default=0)


@cache
def numpy_dtype(code: int) -> Any:
    import ml_dtypes
    import numpy

    return numpy.dtype(getattr(ml_dtypes, DTYPE_NAMES[code], DTYPE_NAMES[code]))


@cache
def numpy_code(dtype: Any) -> int:
    return DTYPE_CODES.get(dtype.name, 0) if dtype.isnative else 0


class Shortcuts(NamedTuple):
    """Quicker ways to get memory on the framework's current GPU, for the native module to call."""

    current_device: Callable[[], int]
    empty_strided: Callable[[tuple[int, ...], tuple[int, ...], Any], Array]
    dtypes: dict[int, Any]
    allocate: Callable[[int, int], int]  # bytes and a stream, to an address
    release: Callable[[int], None]


class Framework:
    """Any DLPack producer. It has no allocator, so results on the CPU are NumPy arrays."""

    shortcuts: Shortcuts | None = None
    uses_exchange_api = False

    def describe(self, name: str, array: Array) -> Description | None:
        """None for an array that must be exported."""
        return None

    def empty(self, like: Array, shape: Sequence[int], code: int) -> Array:
        import numpy

        if like.__dlpack_device__()[0] in _DLPACK_GPUS:
            raise TypeError(
                f"fatattn cannot allocate GPU memory for {type(like).__name__} arrays; "
                "pass out= and workspace=, or use PyTorch or CuPy"
            )
        return numpy.empty(shape, numpy_dtype(code))

    def stack(self, arrays: Sequence[Array]) -> Array:
        return arrays[0].__array_namespace__().stack(arrays)

    def current_stream(self, device: int) -> int:
        return _stream.get()

    @contextmanager
    def using_stream(self, like: Array, stream: int) -> Iterator[None]:
        """Makes the stream current, so that the allocator also knows where memory is used."""
        token = _stream.set(stream)
        try:
            yield
        finally:
            _stream.reset(token)


class _NumPy(Framework):
    def __init__(self) -> None:
        self._numpy = sys.modules["numpy"]

    def describe(self, name: str, array: Array) -> Description:
        code = numpy_code(array.dtype)
        return array.ctypes.data, code, array.shape, array.strides, ON_CPU, array.flags.writeable

    def empty(self, like: Array, shape: Sequence[int], code: int) -> Array:
        return self._numpy.empty(shape, numpy_dtype(code))

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self._numpy.stack(arrays)


class _Torch(Framework):
    uses_exchange_api = True

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        self._dtypes = {code: getattr(torch, name, None) for code, name in DTYPE_NAMES.items()}
        self._codes = {dtype: code for code, dtype in self._dtypes.items()}
        # What compiled PyTorch code uses. They are private, so their absence only costs time.
        with suppress(AttributeError):
            self.shortcuts = Shortcuts(
                torch._C._cuda_getDevice,
                torch._C._dynamo.guards._empty_strided_cuda,
                self._dtypes,
                torch._C._cuda_cudaCachingAllocator_raw_alloc,
                torch._C._cuda_cudaCachingAllocator_raw_delete,
            )

    def describe(self, name: str, array: Array) -> Description:
        if array.device.type not in ("cpu", "cuda") or array.layout != self._torch.strided:
            raise ValueError(
                f"{name} is a {array.layout} tensor on {array.device}; "
                "it must be a dense one on the CPU or a CUDA GPU"
            )
        if self._torch.func.debug_unwrap(array) is not array:
            raise UnsupportedError(f"{name} is inside a torch.func transform, which fatattn lacks")
        strides = tuple(stride * array.element_size() for stride in array.stride())
        code = self._codes.get(array.dtype, 0)
        return array.data_ptr(), code, tuple(array.shape), strides, array.get_device(), True

    def empty(self, like: Array, shape: Sequence[int], code: int) -> Array:
        return like.new_empty(shape, dtype=self._dtypes[code])

    def stack(self, arrays: Sequence[Array]) -> Array:
        return self._torch.stack(arrays)

    def current_stream(self, device: int) -> int:
        return int(self._torch.cuda.current_stream(device).cuda_stream)

    @contextmanager
    def using_stream(self, like: Array, stream: int) -> Iterator[None]:
        if not like.is_cuda:
            yield
            return
        cuda = self._torch.cuda
        wrapped = (
            cuda.ExternalStream(stream, like.device) if stream else cuda.default_stream(like.device)
        )
        with cuda.stream(wrapped):
            yield


class _StreamHandle:
    def __init__(self, handle: int) -> None:
        self._handle = handle

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle


class _CuPy(Framework):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def describe(self, name: str, array: Array) -> Description:
        code = numpy_code(array.dtype)
        return array.data.ptr, code, array.shape, array.strides, array.device.id, True

    def empty(self, like: Array, shape: Sequence[int], code: int) -> Array:
        # CuPy has no fp8 types; their bytes are what attention takes with a format named.
        dtype = "uint8" if DTYPE_NAMES[code].startswith("float8") else numpy_dtype(code)
        with like.device:
            return self._cupy.empty(shape, dtype)

    def stack(self, arrays: Sequence[Array]) -> Array:
        with arrays[0].device:
            return self._cupy.stack(arrays)

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    @contextmanager
    def using_stream(self, like: Array, stream: int) -> Iterator[None]:
        cuda = self._cupy.cuda
        with like.device:
            if hasattr(cuda.Stream, "from_external"):
                wrapped = cuda.Stream.from_external(_StreamHandle(stream))
            else:
                wrapped = cuda.ExternalStream(stream)
            with wrapped:
                yield


@cache
def _framework_of_type(kind: type) -> Framework | None:
    if isinstance(own := getattr(kind, "_fatattn_framework", None), Framework):
        return own
    for module, base, framework in (
        ("torch", "Tensor", _Torch),
        ("numpy", "ndarray", _NumPy),
        ("cupy", "ndarray", _CuPy),
    ):
        if issubclass(kind, getattr(sys.modules.get(module), base, ())):
            return framework()
    return Framework() if hasattr(kind, "__dlpack__") else None


def framework_of(array: Array) -> Framework | None:
    kind: type = type(array)
    return _framework_of_type(kind)


def _stream_handle(stream: Any) -> int:
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    for attribute in ("cuda_stream", "ptr"):
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream must be a PyTorch or CuPy stream, or a CUDA handle, not {stream!r}")


def on_stream(stream: Any, like: Array, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run with the stream current in the framework of `like`."""
    handle = _stream_handle(stream)

    def call(*args: Any) -> Any:
        with (framework_of(like) or Framework()).using_stream(like, handle):
            return function(*args)

    return call
