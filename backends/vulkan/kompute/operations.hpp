// The operations that gpusample adds to Kompute, and their Python bindings.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <kompute/Kompute.hpp>

namespace gpusample {

// Runs an algorithm's pipeline on other tensors, with another grid and other push constants, so that one
// compiled pipeline serves every call. Records no barrier.
class DispatchOn : public kp::OpBase {
  public:
    using Tensors = std::vector<std::shared_ptr<kp::Tensor>>;

    DispatchOn(std::shared_ptr<kp::Algorithm> algorithm, Tensors tensors, kp::Workgroup grid,
               std::vector<uint32_t> pushConstants)
        : algorithm_(std::move(algorithm)),
          tensors_(std::move(tensors)),
          grid_(grid),
          pushConstants_(std::move(pushConstants)) {
        requireUsable();
        require(tensors_.size() == algorithm_->mTensors.size(),
                "OpDispatchOn needs as many tensors as its algorithm has");
        require(pushBytes() == algorithm_->mPushConstantsSize * algorithm_->mPushConstantsDataTypeMemorySize,
                "OpDispatchOn needs as many push constants as its algorithm has");
        OnFailure undo([this] { releasePool(); });
        describeTensors();
    }

    ~DispatchOn() override { releasePool(); }

    void record(const vk::CommandBuffer& commands) override {
        requireUsable();
        const vk::PipelineLayout layout = *algorithm_->mPipelineLayout;
        commands.bindPipeline(vk::PipelineBindPoint::eCompute, *algorithm_->mPipeline);
        commands.bindDescriptorSets(vk::PipelineBindPoint::eCompute, layout, 0, set_, nullptr);
        if (!pushConstants_.empty())
            commands.pushConstants(layout, vk::ShaderStageFlagBits::eCompute, 0, pushBytes(),
                                   pushConstants_.data());
        commands.dispatch(grid_[0], grid_[1], grid_[2]);
    }

    void preEval(const vk::CommandBuffer&) override { requireUsable(); }
    void postEval(const vk::CommandBuffer&) override {}

  private:
    uint32_t pushBytes() const { return uint32_t(pushConstants_.size() * sizeof(uint32_t)); }

    // The driver would crash on any of these.
    void requireUsable() const {
        require(algorithm_ && algorithm_->isInit(), "OpDispatchOn: the algorithm is empty or destroyed");
        for (const auto& tensor : tensors_)
            require(tensor && tensor->mDevice == algorithm_->mDevice,
                    "OpDispatchOn: a tensor is destroyed, or belongs to another manager");
    }

    void describeTensors() {
        const vk::Device device = *algorithm_->mDevice;
        const uint32_t count = uint32_t(tensors_.size());
        const vk::DescriptorPoolSize size(vk::DescriptorType::eStorageBuffer, count);
        pool_ = device.createDescriptorPool(vk::DescriptorPoolCreateInfo({}, 1, 1, &size));
        // The algorithm holds the pool, so that Manager.destroy frees it before the device.
        algorithm_->mDispatchPools.insert(pool_);
        const vk::DescriptorSetAllocateInfo request(pool_, 1, algorithm_->mDescriptorSetLayout.get());
        check(device.allocateDescriptorSets(&request, &set_), "allocateDescriptorSets");

        for (uint32_t binding = 0; binding < count; binding++) {
            const vk::DescriptorBufferInfo buffer = tensors_[binding]->constructDescriptorBufferInfo();
            const vk::WriteDescriptorSet write(set_, binding, 0, 1, size.type, nullptr, &buffer);
            device.updateDescriptorSets(write, nullptr);
        }
    }

    void releasePool() {
        if (algorithm_->mDispatchPools.erase(pool_)) algorithm_->mDevice->destroyDescriptorPool(pool_);
    }

    std::shared_ptr<kp::Algorithm> algorithm_;
    Tensors tensors_;
    kp::Workgroup grid_;
    std::vector<uint32_t> pushConstants_;
    vk::DescriptorPool pool_;
    vk::DescriptorSet set_;
};

// One barrier over all buffers: from shaders and copies to shaders, or from shaders to the host.
class GlobalBarrier : public kp::OpBase {
  public:
    explicit GlobalBarrier(bool toHost) : toHost_(toHost) {}

    void record(const vk::CommandBuffer& commands) override {
        using Access = vk::AccessFlagBits;
        using Stage = vk::PipelineStageFlagBits;
        if (toHost_) {
            const vk::MemoryBarrier barrier(Access::eShaderWrite, Access::eHostRead);
            commands.pipelineBarrier(Stage::eComputeShader, Stage::eHost, {}, barrier, nullptr, nullptr);
        } else {
            const vk::MemoryBarrier barrier(Access::eShaderWrite | Access::eTransferWrite,
                                            Access::eShaderRead | Access::eShaderWrite);
            commands.pipelineBarrier(Stage::eComputeShader | Stage::eTransfer, Stage::eComputeShader, {}, barrier,
                                     nullptr, nullptr);
        }
    }

    void preEval(const vk::CommandBuffer&) override {}
    void postEval(const vk::CommandBuffer&) override {}

  private:
    bool toHost_;
};

// A host tensor in the device's own memory, which the host writes across the bus. Throws if there is none.
inline std::shared_ptr<kp::Tensor> mappedDeviceTensor(kp::Manager& manager, uint32_t words) {
    std::vector<uint32_t> zeros(words);
    mappingDeviceMemory = true;
    OnFailure undo([] { mappingDeviceMemory = false; });
    auto tensor = manager.tensor(zeros.data(), words, sizeof(uint32_t), kp::Tensor::TensorDataTypes::eUnsignedInt,
                                 kp::Tensor::TensorTypes::eHost);
    mappingDeviceMemory = false;
    return tensor;
}

// A chain is the address of Vulkan structures for a `pNext`, or 0. The caller keeps them until this returns.
inline std::shared_ptr<kp::Manager> chainedManager(uint32_t device, const std::vector<uint32_t>& families,
                                                   const std::vector<std::string>& extensions, uintptr_t chain) {
    deviceChain = reinterpret_cast<const void*>(chain);
    OnFailure undo([] { deviceChain = nullptr; });
    auto manager = std::make_shared<kp::Manager>(device, families, extensions);
    deviceChain = nullptr;
    return manager;
}

// Returns the algorithm, and the data of a pipeline cache that holds it.
inline pybind11::tuple chainedAlgorithm(kp::Manager& manager, const DispatchOn::Tensors& tensors,
                                        const std::string& spirv, const std::vector<uint32_t>& constants,
                                        const std::vector<uint32_t>& pushConstants, uint32_t stageFlags,
                                        uintptr_t stageChain, const std::string& cacheData) {
    std::vector<uint32_t> words(spirv.size() / sizeof(uint32_t));
    std::memcpy(words.data(), spirv.data(), words.size() * sizeof(uint32_t));
    PipelineRequest request{stageFlags, reinterpret_cast<const void*>(stageChain), cacheData};
    pipelineRequest = &request;
    OnFailure undo([] { pipelineRequest = nullptr; });
    auto algorithm = manager.algorithm<uint32_t, uint32_t>(tensors, words, {1, 1, 1}, constants, pushConstants);
    pipelineRequest = nullptr;
    return pybind11::make_tuple(algorithm, pybind11::bytes(request.cacheData));
}

inline void bindOperations(pybind11::module_& module) {
    using pybind11::arg;
    module.def("mapped_device_tensor", &mappedDeviceTensor, arg("manager"), arg("words"));
    module.def("chained_manager", &chainedManager, arg("device"), arg("family_queue_indices"), arg("extensions"),
               arg("chain"));
    module.def("chained_algorithm", &chainedAlgorithm, arg("manager"), arg("tensors"), arg("spirv"),
               arg("spec_consts"), arg("push_consts"), arg("stage_flags"), arg("stage_chain"), arg("cache_data"));
    pybind11::class_<DispatchOn, kp::OpBase, std::shared_ptr<DispatchOn>>(module, "OpDispatchOn")
        .def(pybind11::init<std::shared_ptr<kp::Algorithm>, DispatchOn::Tensors, kp::Workgroup,
                            std::vector<uint32_t>>(),
             arg("algorithm"), arg("tensors"), arg("grid"), arg("push_consts"));
    pybind11::class_<GlobalBarrier, kp::OpBase, std::shared_ptr<GlobalBarrier>>(module, "OpMemoryBarrier")
        .def(pybind11::init<bool>(), arg("to_host"));
}

}  // namespace gpusample
