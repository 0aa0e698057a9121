"""A CUDA device. CuPy's RawModule compiles the kernels; the driver launches them."""

from __future__ import annotations

from typing import Any

from ...errors import BackendUnavailableError, DeviceError
from ..base import DeviceInfo, Gpu, Limits
from ..kernels import Kernel, cuda_options, cuda_source
from .context import Context
from .memory import MirrorPool
from .queue import CudaQueue

_LARGEST_BUFFER = 1 << 33  # kernels index words with 32 bits
_OLDEST_FOR_CUDA_12 = 50  # Maxwell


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


def _check_age(info: DeviceInfo, cupy: Any) -> None:
    """CUDA 13's NVRTC cannot compile for Maxwell, Pascal or Volta."""
    properties, nvrtc = cupy.cuda.runtime.getDeviceProperties(info.index), cupy.cuda.nvrtc
    card, oldest = 10 * properties["major"] + properties["minor"], min(nvrtc.getSupportedArchs())
    if card >= oldest:
        return
    remedy = "use the vulkan backend"
    if card >= _OLDEST_FOR_CUDA_12:  # even CuPy's build for CUDA 12 takes the newest NVRTC that it finds
        remedy = f"uninstall cupy-cuda13x and nvidia-cuda-nvrtc and install the cuda12 extra, or {remedy}"
    raise BackendUnavailableError(
        f"{info.label} ({info.name}) has compute capability {card / 10}, and CUDA {nvrtc.getVersion()[0]} "
        f"compiles for {oldest / 10} or newer; {remedy}"
    )


def open_device(info: DeviceInfo) -> CudaDevice:
    cupy = _cupy()
    try:
        _check_age(info, cupy)
        return CudaDevice(info, cupy)
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError(f"{info.label} ({info.name}) cannot be opened: {error}") from error


class CudaDevice(Gpu):
    limits = Limits(workgroup=1024, shared_bytes=48 << 10, groups=65_535, buffer_bytes=_LARGEST_BUFFER)

    def __init__(self, info: DeviceInfo, cupy: Any) -> None:
        super().__init__(info)
        self._context = Context(self, cupy)
        properties = cupy.cuda.runtime.getDeviceProperties(info.index)
        self.overlaps_launches = properties["major"] >= 9
        self.multiprocessors = properties["multiProcessorCount"]
        self._mirrors = MirrorPool(self._context)

    def queue(self) -> CudaQueue:
        return CudaQueue(self._context, self._mirrors)

    def _build(self, kernel: Kernel) -> tuple[Any, int]:
        cupy = self._context.cupy
        with self._context.active():
            try:
                module = cupy.RawModule(code=cuda_source(kernel.name), options=cuda_options(kernel))
                function = module.get_function(f"gpusample_{kernel.name}")
            except cupy.cuda.compiler.CompileException as error:
                cause = next((line for line in str(error).splitlines() if "error" in line), error)
                raise DeviceError(
                    f"NVRTC cannot compile shaders/{kernel.name}.cu as {kernel}: {cause}"
                ) from error
            # A RawKernel finds its function through the current device, so that is looked up now.
            return function, int(function.kernel.ptr)
