"""A CUDA device. CuPy's RawModule compiles the kernels; the driver launches them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import codegen
from ..errors import BackendUnavailableError, DeviceError
from .base import DeviceInfo, Gpu, Kernel, Limits
from .cuda_memory import MirrorPool
from .cuda_queue import CudaQueue

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_LARGEST_BUFFER = 1 << 33  # kernels index words with 32 bits
_OUT_OF_MEMORY = 2
_RELAXED_CAPTURE = 2


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        cause = str(error).strip().partition("\n")[0]
        remedy = "with an NVIDIA GPU, install gpusample's cuda12 or cuda13 extra"
        raise BackendUnavailableError(f"CuPy cannot be imported ({cause}); {remedy}") from error
    return cupy


def list_devices() -> list[DeviceInfo]:
    runtime = _cupy().cuda.runtime
    try:
        version = runtime.driverGetVersion()
        found = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    except RuntimeError as error:
        remedy = "check the NVIDIA driver with nvidia-smi; a forked child of a CUDA process has no GPU"
        raise BackendUnavailableError(f"CuPy finds no NVIDIA GPU ({error}); {remedy}") from error
    if not found:
        raise BackendUnavailableError("CuPy finds no NVIDIA GPU; check CUDA_VISIBLE_DEVICES")
    driver = f"CUDA {version // 1000}.{version % 1000 // 10}"
    return [
        DeviceInfo(
            "cuda", index, each["name"].decode(), "integrated" if each["integrated"] else "discrete", driver
        )
        for index, each in enumerate(found)
    ]


def open_device(info: DeviceInfo) -> CudaDevice:
    try:
        return CudaDevice(info, _cupy())
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError(f"{info.label} ({info.name}) cannot be opened: {error}") from error


class CudaDevice(Gpu):
    limits = Limits(workgroup=1024, shared_bytes=48 << 10, groups=65_535, buffer_bytes=_LARGEST_BUFFER)

    def __init__(self, info: DeviceInfo, cupy: Any) -> None:
        super().__init__(info)
        self.cupy, self.runtime, self.driver = cupy, cupy.cuda.runtime, cupy.cuda.driver
        # CuPy's own launch costs more host time, and cannot let kernels overlap.
        self.library = ctypes.CDLL(_DRIVER)
        self.library.cuStreamQuery.argtypes = [ctypes.c_void_p]
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        self.check(self.library.cuDeviceGet(ctypes.byref(handle), info.index))
        self.check(self.library.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
        self.context = context.value
        properties = self.runtime.getDeviceProperties(info.index)
        self.overlaps_launches = properties["major"] >= 9
        self.multiprocessors = properties["multiProcessorCount"]
        self.mirrors = MirrorPool(self)

    def queue(self) -> CudaQueue:
        return CudaQueue(self)

    def function(self, kernel: Kernel) -> int:
        return int(self._compiled[kernel][1])

    def check(self, status: int) -> None:
        if status:
            raise self.driver.CUDADriverError(status)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Makes this device current, allows allocation during a graph's capture, and names failures."""
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        try:
            self.library.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
            self.check(self.library.cuCtxPushCurrent_v2(ctypes.c_void_p(self.context)))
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
        return DeviceError(f"{self.label} ({self.name}) failed: {error}; {remedy}")

    def _build(self, kernel: Kernel) -> tuple[Any, int]:
        source = codegen.cuda_source(kernel.name)
        with self.active():
            try:
                function = self.cupy.RawModule(
                    code=source, options=codegen.cuda_options(kernel)
                ).get_function(kernel.name)
            except self.cupy.cuda.compiler.CompileException as error:
                raise DeviceError(
                    f"NVRTC cannot compile {kernel}: {error}\n{codegen.numbered(source)}"
                ) from error
            # A RawKernel finds its function through the current device, so that is looked up now.
            return function, int(function.kernel.ptr)
