"""Buffers, and the memory for each kind."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..binding import vk
from .objects import LogicalDevice, Owner

LOCAL, VISIBLE, COHERENT, CACHED = 1, 2, 4, 8  # VkMemoryPropertyFlagBits; the others need features
# Best first. Every device has coherent memory, so nothing is ever flushed. The host reads results, and
# uncached reads are many times slower.
_WISHES = {
    "storage": [LOCAL],
    "host": [VISIBLE | COHERENT | CACHED, VISIBLE | COHERENT],
    "mapped": [LOCAL | VISIBLE | COHERENT],
}


def memory_type(memory: Any, needs: Any, kind: str) -> int:
    """Drivers list a type ahead of those with more properties, so the first that fits wastes none."""
    usable = {
        index: each.propertyFlags
        for index, each in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        if needs.memoryTypeBits >> index & 1
        and each.propertyFlags <= LOCAL | VISIBLE | COHERENT | CACHED
        and needs.size <= memory.memoryHeaps[each.heapIndex].size
    }
    for wish in _WISHES[kind]:
        for index, flags in usable.items():
            if flags & wish == wish:
                return index
    raise MemoryError(f"no heap of {kind} memory holds {needs.size} bytes")


class Tensor(Owner):
    def __init__(self, device: LogicalDevice, words: int, kind: str) -> None:
        super().__init__(device)
        if len(device.allocations) >= device.max_allocations:  # often 4,096, and a driver need not check
            vk.check(vk.ERROR_TOO_MANY_OBJECTS, "vkAllocateMemory")
        self.bytes = 4 * words
        self.buffer = self.create("Buffer", size=self.bytes, usage=vk.BUFFER_USAGE_STORAGE_BUFFER_BIT)
        needs = vk.get("GetBufferMemoryRequirements", "VkMemoryRequirements", device.handle, self.buffer)
        index = memory_type(device.memory, needs, kind)
        request = vk.struct("MemoryAllocateInfo", allocationSize=needs.size, memoryTypeIndex=index)
        memory = self.make("DeviceMemory", "AllocateMemory", "FreeMemory", request)
        device.allocations.add(self)
        vk.call("BindBufferMemory", device.handle, self.buffer, memory, 0)
        if kind != "storage":
            address = vk.address(vk.get("MapMemory", "void *", device.handle, memory, 0, needs.size, 0))
            self.__array_interface__ = {
                "version": 3,
                "shape": (words,),
                "typestr": "=u4",
                "data": (address, False),
            }

    def data(self) -> Any:
        """The array keeps this tensor, and so its memory."""
        return np.asarray(self)
