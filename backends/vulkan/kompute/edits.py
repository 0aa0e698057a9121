"""Our edits to Kompute 0.9.0. The source is pinned by hash, so each pattern matches exactly once."""

import re
from dataclasses import dataclass
from pathlib import Path

_ALGORITHM = "src/Algorithm.cpp"
_ALGORITHM_H = "src/include/kompute/Algorithm.hpp"
_BINDINGS = "python/src/main.cpp"
_CORE_H = "src/include/kompute/Core.hpp"
_MANAGER = "src/Manager.cpp"
_SEQUENCE = "src/Sequence.cpp"
_TENSOR = "src/Tensor.cpp"
_TENSOR_H = "src/include/kompute/Tensor.hpp"


@dataclass(frozen=True)
class _Edit:
    file: str
    pattern: str
    replacement: str


def _replace(file: str, anchor: str, code: str) -> _Edit:
    """In `anchor`, "..." stands for the shortest text that fits; in `code`, "$0" for all that matched."""
    return _Edit(file, ".*?".join(map(re.escape, anchor.split("..."))), code.replace("$0", r"\g<0>"))


def _before(file: str, anchor: str, code: str) -> _Edit:
    return _replace(file, anchor, f"{code}\n$0")


def _after(file: str, anchor: str, code: str) -> _Edit:
    return _replace(file, anchor, f"$0\n{code}")


def _checked(file: str, receiver: str, call: str) -> _Edit:
    """Raises when a call fails whose result Kompute drops."""
    return _Edit(file, rf"{re.escape(receiver + call)}\([^;]*\)(?=;)", rf'gpusample::check(\g<0>, "{call}")')


_DEVICE = "this->mDevice->"
_FREE_CONSTANTS = "free(mPushConstantsData); free(mSpecializationConstantsData);"

_ONE_FENCE = (
    _before(
        _SEQUENCE,
        "if (totalTimestamps > 0)",
        "mFence = mDevice->createFence(vk::FenceCreateInfo());",
    ),
    _replace(
        _SEQUENCE,
        "this->mFence = this->mDevice->createFence(...;",
        'gpusample::check(mDevice->resetFences(1, &mFence), "resetFences");',
    ),
    _replace(
        _SEQUENCE,
        "this->mDevice->waitForFences(...this->mIsRunning = false;",
        """gpusample::waitForFence(*mDevice, mFence, waitFor);
        mIsRunning = result == vk::Result::eTimeout;
        if (!mIsRunning) gpusample::check(result, "waitForFences");""",
    ),
    _before(
        _SEQUENCE,
        "if (this->mFreeCommandBuffer) {",
        """if (mIsRunning) (void)mDevice->waitForFences(1, &mFence, VK_TRUE, UINT64_MAX);
        mIsRunning = mRecording = false;
        mDevice->destroyFence(mFence);""",
    ),
)

_RAISE_ON_FAILURE = (
    _checked(_MANAGER, "vk::", "createInstance"),
    _checked(_MANAGER, "physicalDevice.", "createDevice"),
    _checked(_TENSOR, _DEVICE, "createBuffer"),
    _checked(_TENSOR, _DEVICE, "allocateMemory"),
    _checked(_ALGORITHM, _DEVICE, "createDescriptorPool"),
    _checked(_ALGORITHM, _DEVICE, "createDescriptorSetLayout"),
    _checked(_ALGORITHM, _DEVICE, "allocateDescriptorSets"),
    _checked(_ALGORITHM, _DEVICE, "createShaderModule"),
    _checked(_ALGORITHM, _DEVICE, "createPipelineLayout"),
    _checked(_ALGORITHM, _DEVICE, "createPipelineCache"),
    _checked(_SEQUENCE, _DEVICE, "createCommandPool"),
    _checked(_SEQUENCE, _DEVICE, "allocateCommandBuffers"),
    _checked(_SEQUENCE, _DEVICE, "getQueryPoolResults"),
    _checked(_SEQUENCE, "this->mComputeQueue->", "submit"),
    _before(
        _TENSOR,
        "this->mSize = elementTotalCount;",
        """gpusample::require(uint64_t(elementTotalCount) * elementMemorySize <= UINT32_MAX,
            "A Kompute tensor must be smaller than 4 GiB");""",
    ),
    _after(
        _SEQUENCE,
        'KP_LOG_DEBUG("Kompute sequence called BEGIN");',
        'gpusample::require(isInit(), "The sequence is destroyed");',
    ),
    _after(
        _SEQUENCE,
        'KP_LOG_DEBUG("Kompute Sequence calling clear");',
        'gpusample::require(!mIsRunning, "The sequence is still running");',
    ),
    # A cleared or destroyed sequence must not submit the commands that it held.
    _after(_SEQUENCE, "Sequence::evalAsync()\n{", "if (mOperations.empty()) begin();"),
    _replace(
        _SEQUENCE,
        "vk::CommandPoolCreateFlags()",
        "vk::CommandPoolCreateFlagBits::eResetCommandBuffer",
    ),
)

_CLEAN_UP_AFTER_FAILURE = (
    _replace(_SEQUENCE, "this->mIsRunning = true;", ""),
    _after(_SEQUENCE, '"submit");', "mIsRunning = true;"),
    _before(_SEQUENCE, "this->createCommandPool();", "gpusample::OnFailure undo([this] { destroy(); });"),
    _after(
        _MANAGER,
        "this->createInstance();",
        "gpusample::OnFailure undo([this] { mInstance->destroy(); });",
    ),
    _after(_TENSOR, "this->mTensorType = tensorType;", "gpusample::OnFailure undo([this] { destroy(); });"),
    _before(
        _TENSOR,
        "this->mDevice->bindBufferMemory(",
        "gpusample::OnFailure undo([&] { mDevice->freeMemory(*memory); });",
    ),
    # Freeing memory unmaps it, and a half-built tensor has none to unmap.
    _replace(_TENSOR, "this->unmapRawData();", ""),
    _replace(_TENSOR_H, "void* mRawData;", "void* mRawData = nullptr;"),
    _replace(_TENSOR, "this->mRawData;\n}\n\nuint32_t", "mSize;\n}\n\nuint32_t"),
    _after(
        _ALGORITHM_H,
        "this->mDevice = device;",
        f"gpusample::OnFailure undo([this] {{ destroy(); {_FREE_CONSTANTS} }});",
    ),
    _after(_ALGORITHM, "Algorithm::~Algorithm()\n{", _FREE_CONSTANTS),
)

_PORTABILITY = (
    _after(
        _MANAGER,
        "vk::InstanceCreateInfo computeInstanceCreateInfo;",
        "computeInstanceCreateInfo.flags = gpusample::enumeratePortability(applicationExtensions);",
    ),
    _before(
        _MANAGER,
        "vk::DeviceCreateInfo deviceCreateInfo(",
        'gpusample::enableIfOffered("VK_KHR_portability_subset", deviceExtensions, validExtensions);',
    ),
)

_FEATURES = (
    # The validation layer accepts only a queue family that this very instance has listed.
    _before(
        _MANAGER, "if (familyQueueIndices.empty()) {", "(void)physicalDevice.getQueueFamilyProperties();"
    ),
    _before(
        _MANAGER,
        "this->mDevice = std::make_shared<vk::Device>();",
        "deviceCreateInfo.pNext = gpusample::deviceChain;",
    ),
)

_HOST_MEMORY = (
    _before(
        _TENSOR,
        "uint32_t memoryTypeIndex = -1;",
        """if (mTensorType == TensorTypes::eHost)
            memoryPropertyFlags = gpusample::hostTensorMemory(
                memoryProperties, memoryRequirements.memoryTypeBits, memoryPropertyFlags);""",
    ),
)

_PARALLEL_COMPILES = (
    _replace(
        _ALGORITHM,
        "#ifdef KOMPUTE_CREATE_PIPELINE_RESULT_VALUE...#endif",
        """mPipeline = std::make_shared<vk::Pipeline>(
            gpusample::compile(*mDevice, *mPipelineCache, pipelineInfo));
        mFreePipeline = true;""",
    ),
)

_NEW_BINDINGS = (
    _after(_BINDINGS, '#include "utils.hpp"', '#include "operations.hpp"'),
    _before(_BINDINGS, "auto atexit =", "gpusample::bindOperations(m);"),
    _before(_BINDINGS, '.def("destroy", &kp::Manager::destroy', '.def("clear", &kp::Manager::clear)'),
    _replace(
        _BINDINGS,
        '"eval_async",\n        [](kp::Sequence& self) {...}',
        '"eval_async", [](kp::Sequence& self) { return self.evalAsync(); }',
    ),
    _after(_TENSOR_H, "  private:", "friend class gpusample::DispatchOn;"),
    _after(
        _ALGORITHM_H,
        "  private:",
        "friend class gpusample::DispatchOn; std::set<vk::DescriptorPool> mDispatchPools;",
    ),
    _before(
        _ALGORITHM,
        "if (this->mFreePipeline && this->mPipeline) {",
        """for (vk::DescriptorPool pool : mDispatchPools) mDevice->destroyDescriptorPool(pool);
        mDispatchPools.clear();""",
    ),
)

_NO_SIDE_EFFECTS = (
    _replace(_BINDINGS, 'logging.attr("basicConfig")();', ""),
    _after(_CORE_H, "#pragma once", "#define KOMPUTE_DISABLE_VK_DEBUG_LAYERS 1"),
)

_EDITS = (
    _after(_CORE_H, "#pragma once", '#include "support.hpp"'),
    *_ONE_FENCE,
    *_RAISE_ON_FAILURE,
    *_CLEAN_UP_AFTER_FAILURE,
    *_PORTABILITY,
    *_FEATURES,
    *_HOST_MEMORY,
    *_PARALLEL_COMPILES,
    *_NEW_BINDINGS,
    *_NO_SIDE_EFFECTS,
)


def apply_edits(source: Path) -> None:
    """Edits an unpacked Kompute source tree in place."""
    for edit in _EDITS:
        path = source / edit.file
        text, matches = re.subn(edit.pattern, edit.replacement, path.read_text("utf-8"), flags=re.DOTALL)
        if matches != 1:
            raise ValueError(f"{edit.pattern!r} matches {edit.file} {matches} times, not once")
        path.write_text(text, "utf-8")
