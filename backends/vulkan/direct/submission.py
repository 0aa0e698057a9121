"""A command buffer, recorded once and submitted many times."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial
from itertools import chain, islice
from operator import call
from typing import Any

from ..binding import vk
from ..manager import Command
from .objects import LogicalDevice, Owner

_POLLS = 1000  # about a millisecond. Waking from a driver's sleep takes as long as a whole step.
_FOREVER = (1 << 64) - 1


@cache
def _after_writes(access: int) -> Any:
    return vk.struct("MemoryBarrier", srcAccessMask=vk.ACCESS_SHADER_WRITE_BIT, dstAccessMask=access)


class Submission(Owner):
    """It has pools of its own, so any thread's garbage collector may destroy it without a lock."""

    def __init__(self, device: LogicalDevice, commands: list[Command]) -> None:
        super().__init__(device)
        self._device, self._commands = device.handle, commands  # they keep the tensors and pipelines
        request = vk.struct(
            "CommandBufferAllocateInfo",
            commandPool=self.create("CommandPool", queueFamilyIndex=device.family),
            commandBufferCount=1,
        )
        self._buffer = vk.get("AllocateCommandBuffers", "VkCommandBuffer", device.handle, request)
        self._record(commands)

        fence = self.create("Fence")
        fences, buffers = vk.array("VkFence", [fence]), vk.array("VkCommandBuffer", [self._buffer])
        work = vk.struct("SubmitInfo", commandBufferCount=1, pCommandBuffers=buffers)
        self._start = (
            partial(vk.function("ResetFences"), device.handle, 1, fences),
            partial(vk.function("QueueSubmit"), device.queue, 1, work, fence),
        )
        self._poll = partial(vk.function("GetFenceStatus"), device.handle, fence)
        self._wait = (partial(vk.function("WaitForFences"), device.handle, 1, fences, True, _FOREVER),)

    def results(self) -> Iterator[int]:
        """Taking these submits and waits, with no Python between the calls. Each is a VkResult."""
        return chain(map(call, self._start), islice(iter(self._poll, 0), _POLLS), map(call, self._wait))

    def _record(self, commands: list[Command]) -> None:
        buffer, compute, null = self._buffer, vk.PIPELINE_BIND_POINT_COMPUTE, vk.ffi.NULL
        read, write = vk.ACCESS_SHADER_READ_BIT, vk.ACCESS_SHADER_WRITE_BIT
        sets = self._descriptor_sets(commands)
        vk.call("BeginCommandBuffer", buffer, vk.struct("CommandBufferBeginInfo"))
        for index, (waits, pipeline, _, grid, scalars) in enumerate(commands):
            if waits:
                self._barrier(vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT, read | write)
            vk.call("CmdBindPipeline", buffer, compute, pipeline.handle)
            vk.call("CmdBindDescriptorSets", buffer, compute, pipeline.layout, 0, 1, sets + index, 0, null)
            stage, words = vk.SHADER_STAGE_COMPUTE_BIT, vk.array("uint32_t", scalars)
            vk.call("CmdPushConstants", buffer, pipeline.layout, stage, 0, 4 * len(scalars), words)
            vk.call("CmdDispatch", buffer, *grid)
        self._barrier(vk.PIPELINE_STAGE_HOST_BIT, vk.ACCESS_HOST_READ_BIT)
        vk.call("EndCommandBuffer", buffer)

    def _barrier(self, stage: int, access: int) -> None:
        """Orders what shaders have written, in any buffer, before this stage."""
        shaders, null = vk.PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.ffi.NULL
        vk.call(
            "CmdPipelineBarrier", self._buffer, shaders, stage, 0, 1, _after_writes(access), 0, null, 0, null
        )

    def _descriptor_sets(self, commands: list[Command]) -> Any:
        storage, count = vk.DESCRIPTOR_TYPE_STORAGE_BUFFER, len(commands)
        bindings = sum(len(command.tensors) for command in commands)
        size = vk.struct("DescriptorPoolSize", type=storage, descriptorCount=bindings)
        request = vk.struct(
            "DescriptorSetAllocateInfo",
            descriptorPool=self.create("DescriptorPool", maxSets=count, poolSizeCount=1, pPoolSizes=size),
            descriptorSetCount=count,
            pSetLayouts=vk.array("VkDescriptorSetLayout", [each.pipeline.set_layout for each in commands]),
        )
        sets = vk.array("VkDescriptorSet", count)
        vk.call("AllocateDescriptorSets", self._device, request, sets)
        for target, command in zip(sets[0:count], commands, strict=True):
            ranges = [(tensor.buffer, 0, tensor.bytes) for tensor in command.tensors]
            write = vk.struct(  # it runs on from each binding into the next
                "WriteDescriptorSet",
                dstSet=target,
                descriptorCount=len(ranges),
                descriptorType=storage,
                pBufferInfo=vk.array("VkDescriptorBufferInfo", ranges),
            )
            vk.call("UpdateDescriptorSets", self._device, 1, write, 0, vk.ffi.NULL)
        return sets
