"""The lifetimes of Vulkan's objects, and the device that they belong to."""

from __future__ import annotations

import os
import weakref
from typing import Any

from ..binding import vk
from ..probe import PhysicalDevice, device_handles, instance_info
from ..promises import Promises

_PORTABILITY_SUBSET = "VK_KHR_portability_subset"  # a device that has it must be told so
_Made = list[tuple[Any, tuple[Any, ...], Any]]  # a destroying function, its first arguments, and a slot


def _drop(made: _Made, process: int, parent: object) -> None:
    """Holding `parent` puts its end after this one, even in a cycle. A forked child destroys nothing."""
    if os.getpid() == process:
        for destroy, first, slot in reversed(made):
            destroy(*first, slot[0], vk.ffi.NULL)


class Owner:
    """What it makes is destroyed when its last reference goes; but not at exit, where a thread may use it."""

    def __init__(self, parent: LogicalDevice | None) -> None:
        self._made: _Made = []
        self._first = () if parent is None else (parent.handle,)
        weakref.finalize(self, _drop, self._made, os.getpid(), parent).atexit = False

    def create(self, kind: str, /, **fields: Any) -> Any:
        """For the objects whose functions and structure are named after them."""
        info = vk.struct(f"{kind}CreateInfo", **fields)
        return self.make(kind, f"Create{kind}", f"Destroy{kind}", info)

    def make(self, kind: str, maker: str, destroyer: str, *arguments: Any) -> Any:
        slot = vk.ffi.new(f"Vk{kind} *")
        self._made.append((vk.function(destroyer), self._first, slot))  # ahead, in case of Ctrl-C
        try:
            vk.call(maker, *self._first, *arguments, vk.ffi.NULL, slot)
        except RuntimeError:
            self._made.pop()
            raise
        return slot[0]


class LogicalDevice(Owner):
    def __init__(self, physical: PhysicalDevice, promises: Promises) -> None:
        super().__init__(None)
        self.family, self.max_allocations = physical.queue_family, physical.max_allocations
        self.allocations: weakref.WeakSet[Owner] = weakref.WeakSet()
        instance = self.make("Instance", "CreateInstance", "DestroyInstance", instance_info())
        card = device_handles(instance)[physical.index]
        self.memory = vk.get("GetPhysicalDeviceMemoryProperties", "VkPhysicalDeviceMemoryProperties", card)
        # The validation layer accepts only a queue family that this very instance has listed.
        vk.get_all("GetPhysicalDeviceQueueFamilyProperties", "VkQueueFamilyProperties", card)
        extensions = [*promises.extensions(), *physical.extensions & {_PORTABILITY_SUBSET}]
        queue = vk.struct(
            "DeviceQueueCreateInfo",
            queueFamilyIndex=self.family,
            queueCount=1,
            pQueuePriorities=vk.array("float", [1]),
        )
        info = vk.struct(
            "DeviceCreateInfo",
            pNext=promises.device_chain(),
            queueCreateInfoCount=1,
            pQueueCreateInfos=queue,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=vk.strings(extensions),
        )
        self.handle = self.make("Device", "CreateDevice", "DestroyDevice", card, info)
        self.queue = vk.get("GetDeviceQueue", "VkQueue", self.handle, self.family, 0)
