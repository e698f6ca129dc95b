"""GPU memory, streams and graphs for the command line, straight from the driver.

It lets `fatattn check` and `fatattn bench` run without PyTorch or CuPy. It is not public.
"""

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ._frameworks import Array, Description, Framework, numpy_code, numpy_dtype

_NON_BLOCKING = 1
_OUT_OF_MEMORY = 2


class OutOfMemoryError(RuntimeError):
    """The GPU has too little free memory."""


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def driver(function: str, *args: Any) -> None:
    if status := getattr(_library(), function)(*args):
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        kind = OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{function} failed: {(text.value or b'unknown error').decode()}")


def _created(function: str, *args: Any) -> c_void_p:
    handle = c_void_p()
    driver(function, byref(handle), *args)
    return handle


def use_device(ordinal: int) -> None:
    """Makes a GPU current on this thread; new arrays go there."""
    driver("cuInit", 0)
    driver("cuCtxSetCurrent", _created("cuDevicePrimaryCtxRetain", ordinal))


def current_device() -> int:
    ordinal = c_int()
    driver("cuCtxGetDevice", byref(ordinal))
    return ordinal.value


def synchronize() -> None:
    driver("cuCtxSynchronize")


# Freeing synchronises, so it waits for the next allocation: the collector may run during a capture.
_unused_addresses: list[int] = []


class _Memory:
    def __init__(self, size: int) -> None:
        with suppress(IndexError):
            while True:
                address = _unused_addresses.pop()
                synchronize()  # queued work may still use it
                driver("cuMemFree_v2", c_uint64(address))
        self.address: int = _created("cuMemAlloc_v2", c_size_t(max(size, 1))).value or 0
        weakref.finalize(self, _unused_addresses.append, self.address)


class _DeviceFramework(Framework):
    def describe(self, name: str, array: Array) -> Description:
        code = numpy_code(array.dtype)
        return array.address, code, array.shape, array.strides, array.device, True

    def empty(self, like: Array, shape: Sequence[int], code: int) -> Array:
        return DeviceArray.empty(shape, numpy_dtype(code))


@dataclass(frozen=True)
class DeviceArray:
    """A strided view of GPU memory. With no memory it is only a shape, which `explain` takes."""

    _fatattn_framework: ClassVar[Framework] = _DeviceFramework()

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...]
    device: int = 0
    memory: _Memory | None = None
    offset: int = 0

    @classmethod
    def placeholder(cls, shape: Sequence[int], dtype: Any, device: int = 0) -> "DeviceArray":
        dtype = np.dtype(dtype)
        strides = (math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        return cls(tuple(shape), dtype, tuple(strides), device)

    @classmethod
    def empty(cls, shape: Sequence[int], dtype: Any) -> "DeviceArray":
        array = cls.placeholder(shape, dtype, current_device())
        return replace(array, memory=_Memory(array.nbytes))

    @classmethod
    def from_numpy(cls, source: NDArray[Any]) -> "DeviceArray":
        array = cls.empty(source.shape, source.dtype)
        array.write(source)
        return array

    @property
    def address(self) -> int:
        return (self.memory.address if self.memory else 0) + self.offset

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def write(self, source: NDArray[Any]) -> None:
        """Fills a contiguous array, repeating `source` if it is smaller."""
        source = np.ascontiguousarray(source)
        done = min(source.nbytes, self.nbytes)
        driver(
            "cuMemcpyHtoD_v2", c_uint64(self.address), c_void_p(source.ctypes.data), c_size_t(done)
        )
        while 0 < done < self.nbytes:
            more = c_size_t(min(done, self.nbytes - done))
            driver("cuMemcpyDtoD_v2", c_uint64(self.address + done), c_uint64(self.address), more)
            done += more.value
        synchronize()

    def poison(self) -> None:
        """Fills a contiguous array with bytes that are NaN in every float type."""
        driver("cuMemsetD8_v2", c_uint64(self.address), 0xFF, c_size_t(self.nbytes))
        synchronize()

    def to_numpy(self) -> NDArray[Any]:
        """Reads a contiguous array, after all queued work."""
        synchronize()
        result = np.empty(self.shape, self.dtype)
        host = c_void_p(result.ctypes.data)
        driver("cuMemcpyDtoH_v2", host, c_uint64(self.address), c_size_t(self.nbytes))
        return result


class Stream:
    def __init__(self) -> None:
        self.handle = _created("cuStreamCreate", _NON_BLOCKING)
        self.ptr = self.handle.value
        weakref.finalize(self, _library().cuStreamDestroy_v2, self.handle).atexit = False

    def milliseconds(self, work: Callable[[], object]) -> float:
        """The GPU time of what `work` queues on this stream."""
        return self.laps([work])[0]

    def laps(self, works: Sequence[Callable[[], object]]) -> list[float]:
        """The same for each of `works`, which are queued with no wait between them."""
        events = [_created("cuEventCreate", 0) for _ in range(len(works) + 1)]
        driver("cuEventRecord", events[0], self.handle)
        for work, event in zip(works, events[1:], strict=True):
            work()
            driver("cuEventRecord", event, self.handle)
        driver("cuEventSynchronize", events[-1])
        laps = [c_float() for _ in works]
        for lap, pair in zip(laps, itertools.pairwise(events), strict=True):
            driver("cuEventElapsedTime", byref(lap), *pair)
        for event in events:
            driver("cuEventDestroy_v2", event)
        return [lap.value for lap in laps]


class Graph:
    """What `work` queues on the stream, captured for replay."""

    def __init__(self, stream: Stream, work: Callable[[], object]) -> None:
        self._stream = stream
        graph = c_void_p()
        driver("cuStreamBeginCapture_v2", stream.handle, 0)
        try:
            work()
        finally:
            driver("cuStreamEndCapture", stream.handle, byref(graph))
        self._handle = _created("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        driver("cuGraphDestroy", graph)
        weakref.finalize(self, _library().cuGraphExecDestroy, self._handle).atexit = False

    def replay(self) -> None:
        driver("cuGraphLaunch", self._handle, self._stream.handle)


class Kernels:
    """PTX, as the driver compiles it. The kernels' parameters are all addresses."""

    def __init__(self, ptx: str) -> None:
        self._module = _created("cuModuleLoadData", ptx.encode())
        weakref.finalize(self, _library().cuModuleUnload, self._module).atexit = False

    def launch(
        self, name: str, blocks: int, threads: int, stream: int, *arrays: DeviceArray
    ) -> None:
        function = _created("cuModuleGetFunction", self._module, name.encode())
        addresses = [c_uint64(array.address) for array in arrays]
        parameters = (c_void_p * len(arrays))(*map(ctypes.addressof, addresses))
        shape = blocks, 1, 1, threads, 1, 1
        driver("cuLaunchKernel", function, *shape, 0, c_void_p(stream), parameters, None)
