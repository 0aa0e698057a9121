"""A compiled kernel."""

from __future__ import annotations

from ..binding import vk
from ..manager import Source
from .objects import LogicalDevice, Owner


class Pipeline(Owner):
    def __init__(self, device: LogicalDevice, source: Source, cache: Cache) -> None:
        super().__init__(device)
        compute, storage = vk.SHADER_STAGE_COMPUTE_BIT, vk.DESCRIPTOR_TYPE_STORAGE_BUFFER
        bindings = [(binding, storage, 1, compute) for binding in range(source.bindings)]
        self.set_layout = self.create(
            "DescriptorSetLayout",
            bindingCount=len(bindings),
            pBindings=vk.array("VkDescriptorSetLayoutBinding", bindings),
        )
        self.layout = self.create(
            "PipelineLayout",
            setLayoutCount=1,
            pSetLayouts=vk.array("VkDescriptorSetLayout", [self.set_layout]),
            pushConstantRangeCount=1,
            pPushConstantRanges=vk.struct("PushConstantRange", stageFlags=compute, size=4 * source.scalars),
        )
        code = vk.ffi.from_buffer("uint32_t[]", source.module)
        stage = vk.struct(
            "PipelineShaderStageCreateInfo",
            pNext=source.subgroups.stage_chain(),
            flags=source.subgroups.stage_flags(),
            stage=compute,
            module=self.create("ShaderModule", codeSize=len(source.module), pCode=code),
            pName=vk.array("char", b"main"),
        )
        info = vk.struct("ComputePipelineCreateInfo", stage=stage[0], layout=self.layout)
        self.handle = self.make(
            "Pipeline", "CreateComputePipelines", "DestroyPipeline", cache.handle, 1, info
        )


class Cache(Owner):
    def __init__(self, device: LogicalDevice, data: bytes) -> None:
        super().__init__(device)
        self._device = device
        initial = vk.ffi.from_buffer(data) if data else vk.ffi.NULL
        self.handle = self.create("PipelineCache", initialDataSize=len(data), pInitialData=initial)

    def data(self) -> bytes:
        size = vk.ffi.new("size_t *")
        vk.call("GetPipelineCacheData", self._device.handle, self.handle, size, vk.ffi.NULL)
        data = vk.array("char", size[0])
        vk.call("GetPipelineCacheData", self._device.handle, self.handle, size, data)
        return bytes(vk.ffi.buffer(data, size[0]))
