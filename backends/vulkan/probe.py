"""Lists the Vulkan devices and their limits through ctypes.

Kompute reports few limits, and a stock build crashes where there is no driver, so this runs first.
"""

import ctypes
import sys
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_char,
    c_char_p,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ...errors import BackendUnavailableError

Kind = Literal["discrete", "integrated", "virtual", "software", "other"]


@dataclass(frozen=True)
class PhysicalDevice:
    """One Vulkan device. `index` is the one that `kp.Manager` takes."""

    index: int
    name: str
    kind: Kind
    vendor_id: int
    driver: str
    api_version: tuple[int, int, int]
    max_workgroup: int
    shared_bytes: int
    max_groups: int
    max_buffer_bytes: int
    max_storage_buffers: int
    subgroup_size: int
    subgroup_shuffles: bool
    float_controls: bool
    queue_family: int
    extensions: frozenset[str]


_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_GET_A_DRIVER = (
    "Install your GPU's Vulkan driver (on Debian or Ubuntu, `apt install mesa-vulkan-drivers` covers AMD, "
    "Intel and software; on macOS, MoltenVK)."
)

_KINDS: dict[int, Kind] = {1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_ERRORS = {
    -1: "VK_ERROR_OUT_OF_HOST_MEMORY",
    -2: "VK_ERROR_OUT_OF_DEVICE_MEMORY",
    -3: "VK_ERROR_INITIALIZATION_FAILED",
    -6: "VK_ERROR_LAYER_NOT_PRESENT",
    -7: "VK_ERROR_EXTENSION_NOT_PRESENT",
    -9: "VK_ERROR_INCOMPATIBLE_DRIVER",
}
_API_1_1 = 1 << 22 | 1 << 12  # What Kompute asks for.
_PORTABILITY = "VK_KHR_portability_enumeration"
_ENUMERATE_PORTABILITY = 0x1
_COMPUTE_STAGE = 0x20
_GRAPHICS_QUEUE, _COMPUTE_QUEUE = 0x1, 0x2
_BASIC_AND_SHUFFLE = 0x1 | 0x10


class _Chained(Structure):
    """The head of every extensible structure. `TYPE` is its VkStructureType."""

    TYPE: int
    _fields_: ClassVar[tuple[Any, ...]] = (("sType", c_uint32), ("pNext", c_void_p))

    def __init__(self, **fields: Any) -> None:
        super().__init__(sType=self.TYPE, **fields)


class _ApplicationInfo(_Chained):
    TYPE = 0
    _fields_ = (
        ("pApplicationName", c_char_p),
        ("applicationVersion", c_uint32),
        ("pEngineName", c_char_p),
        ("engineVersion", c_uint32),
        ("apiVersion", c_uint32),
    )


class _InstanceCreateInfo(_Chained):
    TYPE = 1
    _fields_ = (
        ("flags", c_uint32),
        ("pApplicationInfo", POINTER(_ApplicationInfo)),
        ("enabledLayerCount", c_uint32),
        ("ppEnabledLayerNames", POINTER(c_char_p)),
        ("enabledExtensionCount", c_uint32),
        ("ppEnabledExtensionNames", POINTER(c_char_p)),
    )


class _Extension(Structure):
    _fields_ = (("extensionName", c_char * 256), ("specVersion", c_uint32))


class _QueueFamily(Structure):
    _fields_ = (("queueFlags", c_uint32), ("_rest", c_uint32 * 5))


class _Limits(Structure):
    _fields_ = (
        ("_images_and_uniforms", c_uint32 * 7),
        ("maxStorageBufferRange", c_uint32),
        ("_allocations", c_uint32 * 3),
        ("_address_space", c_uint64 * 2),
        ("_sets_samplers_uniforms", c_uint32 * 3),
        ("maxPerStageDescriptorStorageBuffers", c_uint32),
        ("_descriptors_and_graphics", c_uint32 * 34),
        ("maxComputeSharedMemorySize", c_uint32),
        ("maxComputeWorkGroupCount", c_uint32 * 3),
        ("maxComputeWorkGroupInvocations", c_uint32),
        ("maxComputeWorkGroupSize", c_uint32 * 3),
        ("_rest", c_size_t * 128),  # More than the driver writes, up to the end of the properties.
    )


class _Properties(Structure):
    _fields_ = (
        ("apiVersion", c_uint32),
        ("driverVersion", c_uint32),
        ("vendorID", c_uint32),
        ("deviceID", c_uint32),
        ("deviceType", c_uint32),
        ("deviceName", c_char * 256),
        ("pipelineCacheUUID", c_uint8 * 16),
        ("limits", _Limits),
    )


class _Properties2(_Chained):
    TYPE = 1000059001
    _fields_ = (("properties", _Properties),)


class _Subgroup(_Chained):
    TYPE = 1000094000
    _fields_ = (
        ("subgroupSize", c_uint32),
        ("supportedStages", c_uint32),
        ("supportedOperations", c_uint32),
        ("quadOperationsInAllStages", c_uint32),
    )


class _Driver(_Chained):
    TYPE = 1000196000
    _fields_ = (
        ("driverID", c_uint32),
        ("driverName", c_char * 256),
        ("driverInfo", c_char * 256),
        ("conformanceVersion", c_uint8 * 4),
    )


class _FloatControls(_Chained):
    """Each array is for float16, float32 and float64."""

    TYPE = 1000197000
    _fields_ = (
        ("_independence", c_uint32 * 2),
        ("signedZeroInfNanPreserve", c_uint32 * 3),
        ("_denormals", c_uint32 * 6),
        ("roundingModeRTE", c_uint32 * 3),
        ("roundingModeRTZ", c_uint32 * 3),
    )


def probe() -> list[PhysicalDevice]:
    """Returns every Vulkan device, in Kompute's order. Raises `BackendUnavailableError` if there is none."""
    try:
        loader = ctypes.CDLL(_LOADER)
    except OSError as error:
        raise BackendUnavailableError(
            f"The Vulkan loader is missing ({error}). On Debian or Ubuntu, `apt install libvulkan1`; "
            "on Windows it comes with the GPU's driver, and on macOS with the Vulkan SDK."
        ) from error
    instance = _create_instance(loader)
    try:
        handles = _enumerate(loader.vkEnumeratePhysicalDevices, c_void_p, instance)
        if not handles:
            raise BackendUnavailableError(f"No Vulkan driver found a device. {_GET_A_DRIVER}")
        return [_describe(loader, index, c_void_p(handle)) for index, handle in enumerate(handles)]
    finally:
        loader.vkDestroyInstance(instance, None)


def _call(function: Any, *arguments: Any) -> None:
    result = function(*arguments)
    if result and result < 0:
        error = _ERRORS.get(result, f"VkResult {result}")
        raise BackendUnavailableError(
            f"No Vulkan driver works here: {function.__name__} gave {error}. {_GET_A_DRIVER}"
        )


def _enumerate(function: Any, element: Any, *arguments: Any) -> list[Any]:
    """Vulkan's two calls: one for the count, one for the elements."""
    count = c_uint32()
    _call(function, *arguments, byref(count), None)
    elements = (element * count.value)()
    _call(function, *arguments, byref(count), elements)
    return list(elements[: count.value])


def _text(raw: bytes) -> str:
    return raw.decode(errors="replace")


def _extensions(function: Any, *arguments: Any) -> frozenset[str]:
    return frozenset(_text(each.extensionName) for each in _enumerate(function, _Extension, *arguments, None))


def _create_instance(loader: ctypes.CDLL) -> c_void_p:
    info = _InstanceCreateInfo(pApplicationInfo=ctypes.pointer(_ApplicationInfo(apiVersion=_API_1_1)))
    if _PORTABILITY in _extensions(loader.vkEnumerateInstanceExtensionProperties):
        info.flags = _ENUMERATE_PORTABILITY
        info.enabledExtensionCount = 1
        info.ppEnabledExtensionNames = (c_char_p * 1)(_PORTABILITY.encode())
    instance = c_void_p()
    _call(loader.vkCreateInstance, byref(info), None, byref(instance))
    return instance


def quickest_family(queue_flags: list[int]) -> int:
    """A queue without graphics answers some microseconds sooner."""
    computing = [index for index, flags in enumerate(queue_flags) if flags & _COMPUTE_QUEUE]
    return min(computing, key=lambda index: queue_flags[index] & _GRAPHICS_QUEUE, default=0)


def _describe(loader: ctypes.CDLL, index: int, handle: c_void_p) -> PhysicalDevice:
    properties = _Properties()
    loader.vkGetPhysicalDeviceProperties(handle, byref(properties))
    extensions = _extensions(loader.vkEnumerateDeviceExtensionProperties, handle)

    # A structure that the device does not know stays zero, which reads as "unsupported".
    subgroup, driver, floats = _Subgroup(), _Driver(), _FloatControls()
    for extra, known in (
        (subgroup, True),
        (driver, "VK_KHR_driver_properties" in extensions),
        (floats, "VK_KHR_shader_float_controls" in extensions),
    ):
        if known and properties.apiVersion >= _API_1_1:
            loader.vkGetPhysicalDeviceProperties2(handle, byref(_Properties2(pNext=ctypes.addressof(extra))))

    list_families = loader.vkGetPhysicalDeviceQueueFamilyProperties
    list_families.restype = None
    families = _enumerate(list_families, _QueueFamily, handle)

    limits, api = properties.limits, properties.apiVersion
    driver_name = f"{_text(driver.driverName)} {_text(driver.driverInfo)}".strip()
    return PhysicalDevice(
        index=index,
        name=_text(properties.deviceName),
        kind=_KINDS.get(properties.deviceType, "other"),
        vendor_id=properties.vendorID,
        driver=driver_name or f"version {properties.driverVersion:#x}",
        api_version=(api >> 22 & 0x7F, api >> 12 & 0x3FF, api & 0xFFF),
        max_workgroup=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        shared_bytes=limits.maxComputeSharedMemorySize,
        max_groups=min(limits.maxComputeWorkGroupCount[:2]),
        max_buffer_bytes=limits.maxStorageBufferRange,
        max_storage_buffers=limits.maxPerStageDescriptorStorageBuffers,
        subgroup_size=subgroup.subgroupSize,
        subgroup_shuffles=bool(subgroup.supportedStages & _COMPUTE_STAGE)
        and subgroup.supportedOperations & _BASIC_AND_SHUFFLE == _BASIC_AND_SHUFFLE,
        float_controls=bool(floats.roundingModeRTE[1] and floats.signedZeroInfNanPreserve[1]),
        queue_family=quickest_family([family.queueFlags for family in families]),
        extensions=extensions,
    )
