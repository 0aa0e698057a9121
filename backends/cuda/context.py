"""A device's CUDA context, and the driver's calls and failures."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import DeviceError
from ..base import Gpu

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_OUT_OF_MEMORY = 2
_RELAXED_CAPTURE = 2
_JOINS_A_CAPTURE = 906  # of the default stream, while a stream that it would wait for is being captured


class Context:
    def __init__(self, device: Gpu, cupy: Any) -> None:
        self.device = device
        self.cupy, self.runtime, self.driver = cupy, cupy.cuda.runtime, cupy.cuda.driver
        # CuPy's own launch costs more host time, and cannot let kernels overlap.
        self.library = ctypes.CDLL(_DRIVER)
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.library.cuStreamQuery.argtypes = [pointer]
        self.library.cuStreamIsCapturing.argtypes = [pointer, pointer]
        self.library.cuEventQuery.argtypes = [pointer]
        self.library.cuEventRecord.argtypes = [pointer, pointer]
        self.library.cuMemcpyHtoDAsync_v2.argtypes = [pointer, pointer, size, pointer]
        self.library.cuMemcpyDtoHAsync_v2.argtypes = [pointer, pointer, size, pointer]
        ordinal, handle = ctypes.c_int(), ctypes.c_void_p()
        self.check(self.library.cuDeviceGet(ctypes.byref(ordinal), device.info.index))
        self.check(self.library.cuDevicePrimaryCtxRetain(ctypes.byref(handle), ordinal))
        self.handle = handle.value

    def check(self, status: int) -> None:
        if status:
            raise self.driver.CUDADriverError(status)

    def enqueue(self, function: Callable[..., int], *arguments: Any) -> None:
        """Calls the driver for work on a stream. Entering `active` would take longer than most such calls."""
        if self.driver.ctxGetCurrent() != self.handle:
            with self.active():
                self.check(function(*arguments))
        elif status := function(*arguments):
            raise self.failure(self.driver.CUDADriverError(status))

    def is_capturing(self, stream: int) -> bool:
        """Whether asking about the stream would ruin a graph's capture. Only while `active`."""
        capturing = ctypes.c_int()
        status = self.library.cuStreamIsCapturing(stream, ctypes.byref(capturing))
        return bool(capturing.value or status == _JOINS_A_CAPTURE)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this device current, allows allocation during a graph's capture, and names failures."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        try:
            self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
            self.check(self.library.cuCtxPushCurrent_v2(ctypes.c_void_p(self.handle)))
            try:
                yield
            finally:
                self.library.cuCtxPopCurrent_v2(None)
        except (RuntimeError, MemoryError) as error:
            raise self.failure(error) from error
        finally:
            self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))

    def failure(self, error: Exception) -> DeviceError:
        remedy = "if the device is lost, restart the process and restore the sequences from snapshots"
        if (
            isinstance(error, MemoryError)
            or getattr(error, "status", 0) == _OUT_OF_MEMORY
            or "of memory" in str(error)
        ):
            remedy = "it is out of memory: free some, or set memory_limit, and call again"
        return DeviceError(f"{self.device.label} ({self.device.name}) failed: {error}; {remedy}")
