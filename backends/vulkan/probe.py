"""Lists the Vulkan devices, their limits, and what they can promise.

Kompute reports few of these, and a stock build crashes where there is no driver, so this runs first.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ...errors import BackendUnavailableError
from .binding import vk
from .spirv import FLOAT_CONTROLS, MAXIMAL_RECONVERGENCE, UNIFORM_CONTROL_FLOW, Mode

Kind = Literal["discrete", "integrated", "virtual", "software", "other"]

SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_GET_A_DRIVER = (
    "Install your GPU's Vulkan driver (on Debian or Ubuntu, `apt install mesa-vulkan-drivers` covers AMD, "
    "Intel and software; on macOS, MoltenVK)."
)
_KINDS: dict[int, Kind] = {1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_API_1_1 = 1 << 22 | 1 << 12  # What Kompute asks for.
_PORTABILITY = "VK_KHR_portability_enumeration"
_GRAPHICS_QUEUE, _COMPUTE_QUEUE = 0x1, 0x2


class SubgroupControl(NamedTuple):
    """What a pipeline may ask of its subgroups."""

    sizes: tuple[int, int] | None = None  # the least and the most
    most_in_workgroup: int = 0  # if it asks for a size
    full: bool = False


@dataclass(frozen=True)
class PhysicalDevice:
    """One Vulkan device. `index` is its place in the loader's list, which `kp.Manager` takes too."""

    index: int
    name: str
    kind: Kind
    vendor_id: int
    driver: str
    compiler: str  # changes whenever compiled pipelines may no longer fit
    api_version: tuple[int, int, int]
    max_workgroup: int
    shared_bytes: int
    max_groups: int
    max_buffer_bytes: int
    max_storage_buffers: int
    max_allocations: int
    subgroup_size: int
    subgroup_shuffles: bool
    subgroup_control: SubgroupControl
    modes: tuple[Mode, ...]
    queue_family: int
    extensions: frozenset[str]


def probe() -> list[PhysicalDevice]:
    """Returns every Vulkan device. Raises `BackendUnavailableError` if there is none."""
    try:
        instance = vk.get("CreateInstance", "VkInstance", instance_info(), vk.ffi.NULL)
        try:
            found = [_describe(index, handle) for index, handle in enumerate(device_handles(instance))]
        finally:
            vk.call("DestroyInstance", instance, vk.ffi.NULL)
    except RuntimeError as error:
        raise BackendUnavailableError(f"No Vulkan driver works here: {error}. {_GET_A_DRIVER}") from error
    if not found:
        raise BackendUnavailableError(f"No Vulkan driver found a device. {_GET_A_DRIVER}")
    return found


def instance_info() -> Any:
    """The loader hides MoltenVK unless it is asked for portability drivers."""
    portability = _PORTABILITY in _extensions("EnumerateInstanceExtensionProperties")
    return vk.struct(
        "InstanceCreateInfo",
        flags=vk.INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portability,
        pApplicationInfo=vk.struct("ApplicationInfo", apiVersion=_API_1_1),
        enabledExtensionCount=portability,
        ppEnabledExtensionNames=vk.strings([_PORTABILITY]),
    )


def device_handles(instance: Any) -> list[Any]:
    return list(vk.get_all("EnumeratePhysicalDevices", "VkPhysicalDevice", instance))


def mode_feature(mode: Mode, **fields: Any) -> Any:
    """Such structures hold one flag. The binding predates some, so one stands for all."""
    return vk.struct(
        "PhysicalDeviceShaderSubgroupUniformControlFlowFeaturesKHR", sType=mode.feature, **fields
    )


def quickest_family(queue_flags: list[int]) -> int:
    """A queue without graphics answers some microseconds sooner."""
    computing = [index for index, flags in enumerate(queue_flags) if flags & _COMPUTE_QUEUE]
    return min(computing, key=lambda index: queue_flags[index] & _GRAPHICS_QUEUE, default=0)


def _extensions(function: str, *arguments: Any) -> frozenset[str]:
    offered = vk.get_all(function, "VkExtensionProperties", *arguments, vk.ffi.NULL)
    return frozenset(vk.text(each.extensionName) for each in offered)


class _Questions:
    """A structure that the device does not know stays zero, which reads as "unsupported"."""

    def __init__(self, handle: Any, api_version: int) -> None:
        self._handle, self._answers = handle, api_version >= _API_1_1
        self.extensions = _extensions("EnumerateDeviceExtensionProperties", handle)

    def properties(self, topic: str, extension: str | None = None) -> Any:
        return self._fill("Properties2", vk.struct(f"PhysicalDevice{topic}Properties"), extension)

    def features(self, structure: Any, extension: str) -> Any:
        return self._fill("Features2", structure, extension)

    def _fill(self, head: str, structure: Any, extension: str | None) -> Any:
        if self._answers and (extension is None or extension in self.extensions):
            chain = vk.struct(f"PhysicalDevice{head}", pNext=structure)
            vk.call(f"GetPhysicalDevice{head}", self._handle, chain)
        return structure


def _modes(ask: _Questions) -> tuple[Mode, ...]:
    floats = ask.properties("FloatControls", FLOAT_CONTROLS.extension)
    offered = {
        FLOAT_CONTROLS: floats.shaderRoundingModeRTEFloat32 & floats.shaderSignedZeroInfNanPreserveFloat32
    }
    for mode in (MAXIMAL_RECONVERGENCE, UNIFORM_CONTROL_FLOW):
        offered[mode] = ask.features(mode_feature(mode), mode.extension).shaderSubgroupUniformControlFlow
    return tuple(filter(offered.get, offered))


def _subgroup_control(ask: _Questions) -> SubgroupControl:
    can = ask.features(vk.struct("PhysicalDeviceSubgroupSizeControlFeatures"), SIZE_CONTROL)
    limits = ask.properties("SubgroupSizeControl", SIZE_CONTROL)
    sized = can.subgroupSizeControl and limits.requiredSubgroupSizeStages & vk.SHADER_STAGE_COMPUTE_BIT
    sizes = (limits.minSubgroupSize, limits.maxSubgroupSize) if sized else None
    return SubgroupControl(sizes, limits.maxComputeWorkgroupSubgroups, bool(can.computeFullSubgroups))


def _describe(index: int, handle: Any) -> PhysicalDevice:
    properties = vk.get("GetPhysicalDeviceProperties", "VkPhysicalDeviceProperties", handle)
    limits, api = properties.limits, properties.apiVersion
    ask = _Questions(handle, api)
    subgroup, driver = ask.properties("Subgroup"), ask.properties("Driver", "VK_KHR_driver_properties")
    families = vk.get_all("GetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", handle)
    driver_name = f"{vk.text(driver.driverName)} {vk.text(driver.driverInfo)}".strip()
    cache_id = bytes(properties.pipelineCacheUUID).hex()
    shuffles = vk.SUBGROUP_FEATURE_BASIC_BIT | vk.SUBGROUP_FEATURE_SHUFFLE_BIT
    return PhysicalDevice(
        index=index,
        name=vk.text(properties.deviceName),
        kind=_KINDS.get(properties.deviceType, "other"),
        vendor_id=properties.vendorID,
        driver=driver_name or f"version {properties.driverVersion:#x}",
        compiler=f"{properties.vendorID} {properties.deviceID} {properties.driverVersion} {cache_id}",
        api_version=(api >> 22 & 0x7F, api >> 12 & 0x3FF, api & 0xFFF),
        max_workgroup=min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]),
        shared_bytes=limits.maxComputeSharedMemorySize,
        max_groups=min(limits.maxComputeWorkGroupCount[0:2]),
        max_buffer_bytes=min(
            limits.maxStorageBufferRange, ask.properties("Maintenance3").maxMemoryAllocationSize
        ),
        max_storage_buffers=limits.maxPerStageDescriptorStorageBuffers,
        max_allocations=limits.maxMemoryAllocationCount,
        subgroup_size=subgroup.subgroupSize,
        subgroup_shuffles=bool(subgroup.supportedStages & vk.SHADER_STAGE_COMPUTE_BIT)
        and subgroup.supportedOperations & shuffles == shuffles,
        subgroup_control=_subgroup_control(ask),
        modes=_modes(ask),
        queue_family=quickest_family([family.queueFlags for family in families]),
        extensions=ask.extensions,
    )
