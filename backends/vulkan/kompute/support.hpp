// What the edited lines of Kompute call.
#pragma once

#include <Python.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <exception>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include <vulkan/vulkan.hpp>

namespace gpusample {

class DispatchOn;

inline void require(bool condition, const char* problem) {
    if (!condition) throw std::runtime_error(problem);
}

inline void check(vk::Result result, const char* call) {
    if (result != vk::Result::eSuccess)
        throw std::runtime_error(std::string(call) + " failed: " + vk::to_string(result));
}

// Runs `undo` if the scope ends in an exception: a constructor that throws gets no destructor.
template <typename Undo>
class OnFailure {
  public:
    explicit OnFailure(Undo undo) : undo_(undo) {}
    ~OnFailure() {
        if (std::uncaught_exceptions() > exceptions_) undo_();
    }

  private:
    Undo undo_;
    int exceptions_ = std::uncaught_exceptions();
};

// Waking from a driver's sleep takes as long as a whole sampling step, so poll first.
inline vk::Result waitForFence(vk::Device device, vk::Fence fence, uint64_t timeoutNs) {
    using Clock = std::chrono::steady_clock;
    constexpr uint64_t pollNs = 1'000'000;

    const VkDevice rawDevice = static_cast<VkDevice>(device);
    const VkFence rawFence = static_cast<VkFence>(fence);
    VkResult result = vkGetFenceStatus(rawDevice, rawFence);
    if (result != VK_NOT_READY) return vk::Result(result);

    // Not a scope guard: at interpreter exit, taking the GIL back unwinds a daemon thread, which a
    // destructor would turn into an abort.
    PyThreadState* thread = PyEval_SaveThread();
    const auto deadline = Clock::now() + std::chrono::nanoseconds(std::min(pollNs, timeoutNs));
    while (result == VK_NOT_READY && Clock::now() < deadline) result = vkGetFenceStatus(rawDevice, rawFence);
    if (result == VK_NOT_READY) result = vkWaitForFences(rawDevice, 1, &rawFence, VK_TRUE, timeoutNs);
    PyEval_RestoreThread(thread);
    return vk::Result(result);
}

// Set while `chained_manager` makes its device.
inline thread_local const void* deviceChain = nullptr;

// Set while `chained_algorithm` makes its pipeline.
struct PipelineRequest {
    uint32_t stageFlags;
    const void* stageChain;
    std::string cacheData;  // what was kept, and afterwards what to keep
};
inline thread_local PipelineRequest* pipelineRequest = nullptr;

// A driver takes seconds over a large kernel, so other threads run meanwhile.
inline vk::Pipeline compileWithoutGil(vk::Device device, vk::PipelineCache cache,
                                      const vk::ComputePipelineCreateInfo& info) {
    vk::Pipeline pipeline;
    PyThreadState* thread = PyEval_SaveThread();
    const vk::Result result = device.createComputePipelines(cache, 1, &info, nullptr, &pipeline);
    PyEval_RestoreThread(thread);
    check(result, "createComputePipelines");
    return pipeline;
}

inline vk::Pipeline compile(vk::Device device, vk::PipelineCache empty, vk::ComputePipelineCreateInfo info) {
    if (!pipelineRequest) return compileWithoutGil(device, empty, info);
    info.stage.flags = vk::PipelineShaderStageCreateFlags(pipelineRequest->stageFlags);
    info.stage.pNext = pipelineRequest->stageChain;
    std::string& data = pipelineRequest->cacheData;
    const vk::UniquePipelineCache cache = device.createPipelineCacheUnique(
        vk::PipelineCacheCreateInfo({}, data.size(), data.empty() ? nullptr : data.data()));
    const vk::Pipeline pipeline = compileWithoutGil(device, *cache, info);
    OnFailure undo([&] { device.destroyPipeline(pipeline); });
    const std::vector<uint8_t> compiled = device.getPipelineCacheData(*cache);
    data.assign(compiled.begin(), compiled.end());
    return pipeline;
}

// Set while `mapped_device_tensor` makes its tensor.
inline thread_local bool mappingDeviceMemory = false;

// The memory of a host tensor. The host reads results from these, and uncached reads are many times slower.
inline vk::MemoryPropertyFlags hostTensorMemory(const vk::PhysicalDeviceMemoryProperties& memory,
                                                uint32_t allowedTypes, vk::MemoryPropertyFlags needed) {
    if (mappingDeviceMemory) return needed | vk::MemoryPropertyFlagBits::eDeviceLocal;
    const vk::MemoryPropertyFlags cached = needed | vk::MemoryPropertyFlagBits::eHostCached;
    for (uint32_t type = 0; type < memory.memoryTypeCount; type++)
        if ((allowedTypes >> type & 1) && (memory.memoryTypes[type].propertyFlags & cached) == cached)
            return cached;
    return needed;
}

// Appends the extension to `enabled` if it is on offer, and says whether it was.
inline bool enableIfOffered(const char* name, const std::vector<vk::ExtensionProperties>& offered,
                            std::vector<const char*>& enabled) {
    for (const vk::ExtensionProperties& extension : offered) {
        if (std::strcmp(extension.extensionName.data(), name) != 0) continue;
        enabled.push_back(name);
        return true;
    }
    return false;
}

// The loader hides MoltenVK unless asked. Spelled out, because headers before 1.3.208 lack the names.
inline vk::InstanceCreateFlags enumeratePortability(std::vector<const char*>& extensions) {
    constexpr uint32_t enumeratePortabilityBit = 1;
    const bool offered =
        enableIfOffered("VK_KHR_portability_enumeration", vk::enumerateInstanceExtensionProperties(), extensions);
    return vk::InstanceCreateFlags(offered ? enumeratePortabilityBit : 0);
}

}  // namespace gpusample
