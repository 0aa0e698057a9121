"""The direct Vulkan runtime. With GPUSAMPLE_VULKAN=direct, all the other tests run on it too."""

import dataclasses
import gc
import sys
import threading
import weakref

import numpy as np
import pytest
import test_faults
from failing import failing_calls
from support import CHAT, REMEMBERING, Twins, open_vulkan, random_logits, run_isolated
from test_portability import (
    PLANS,
    RACE_BEGINS,
    assert_only_the_race_is_reported,
    keep_every_barrier,
    visit_every_kernel,
)

import gpusample as gs
from gpusample.backends.vulkan.binding import vk
from gpusample.backends.vulkan.direct import submission
from gpusample.backends.vulkan.direct.memory import CACHED, COHERENT, LOCAL, VISIBLE, memory_type
from gpusample.backends.vulkan.direct.objects import LogicalDevice
from gpusample.backends.vulkan.promises import Promises

pytestmark = pytest.mark.vulkan
DIRECT = {"GPUSAMPLE_VULKAN": "direct"}
ROWS = random_logits(0, 2, 40)
HOST, MIB = VISIBLE | COHERENT, 1 << 20
# Heaps in MiB, and each type's flags and heap.
CARDS = {
    "small BAR": ([8192, 16384, 256], [(0, 1), (LOCAL, 0), (HOST, 1), (HOST | CACHED, 1), (LOCAL | HOST, 2)]),
    "no BAR": ([4096, 8192], [(LOCAL | 0x40, 0), (LOCAL, 0), (VISIBLE | CACHED, 1), (HOST, 1)]),
    "unified": ([8192], [(LOCAL, 0), (LOCAL | VISIBLE | CACHED, 0), (LOCAL | HOST | CACHED, 0)]),
}


@pytest.fixture(scope="module")
def device():
    return open_vulkan("direct")


@pytest.mark.parametrize(
    ("card", "mib", "allowed", "expected"),
    [
        ("small BAR", 1, 0b11111, (1, 3, 4)),
        ("small BAR", 300, 0b11111, (1, 3, None)),
        ("small BAR", 1, 0b10101, (4, 2, 4)),
        ("no BAR", 1, 0b1111, (1, 3, None)),
        ("no BAR", 5000, 0b1111, (None, 3, None)),
        ("unified", 1, 0b111, (0, 2, 2)),
    ],
)
def test_memory_is_coherent_needs_no_feature_and_fits_its_heap(card, mib, allowed, expected):
    heaps, types = CARDS[card]
    memory = vk.struct(
        "PhysicalDeviceMemoryProperties",
        memoryTypeCount=len(types),
        memoryTypes=types,
        memoryHeaps=[(size * MIB, 0) for size in heaps],
    )
    needs = vk.struct("MemoryRequirements", size=mib * MIB, memoryTypeBits=allowed)
    for kind, index in zip(("storage", "host", "mapped"), expected, strict=True):
        if index is None:
            with pytest.raises(MemoryError, match=kind):
                memory_type(memory, needs, kind)
        else:
            assert memory_type(memory, needs, kind) == index


def test_a_portability_subset_is_enabled_where_it_is_offered(device):
    """This device does not offer it, so the loader tells that it was asked for."""
    physical, subset = device._manager._physical, {"VK_KHR_portability_subset"}
    if subset <= physical.extensions:
        pytest.skip("opening the device has shown it")
    with pytest.raises(RuntimeError, match="EXTENSION_NOT_PRESENT"):
        LogicalDevice(dataclasses.replace(physical, extensions=subset), Promises())


def test_mapped_memory_lasts_as_long_as_its_array(device):
    tensor = device._manager._allocate(4, "host")
    words, alive = tensor.data()[1:], weakref.ref(tensor)
    del tensor
    assert alive()
    del words
    assert not alive()


def test_the_limit_on_allocations_is_kept_and_named(device, monkeypatch):
    logical = device._manager._logical
    with Twins({"backend": device}, 40, [CHAT]) as twins:
        twins.step()
        gc.collect()
        device._manager.spares.clear()
        with monkeypatch.context() as patch:
            patch.setattr(logical, "max_allocations", len(logical.allocations))
            with pytest.raises(gs.DeviceError, match=r"TOO_MANY_OBJECTS.*close some samplers"):
                twins.sampler.accept(twins.sequences, np.ones((1, 1 << 17), np.int32))
        twins.check()


def test_no_python_runs_between_a_steps_submissions(device, monkeypatch):
    """So Ctrl-C cannot part them. Equal logits leave the row to the second submission."""
    events, find = [], vk.function

    def noted(name):
        return lambda *arguments: events.append(name) or find(name)(*arguments)

    def trace(frame, *_):
        frame.f_trace_opcodes = True
        if frame.f_code.co_filename != __file__ and frame.f_code.co_name != "function":
            events.append("Python")
            return trace
        return None

    watched = ("QueueSubmit", "WaitForFences")
    monkeypatch.setattr(vk, "function", lambda name: noted(name) if name in watched else find(name))
    ties = np.zeros((1, 5003), np.float32)
    with Twins({"backend": device, "plan": "select"}, ties.size, [CHAT]) as twins:
        twins.step(ties)
        events.clear()
        gc.disable()
        sys.settrace(trace)
        try:
            twins.sampler.step(ties, twins.sequences)
        finally:
            sys.settrace(None)
            gc.enable()
    first = events.index("QueueSubmit")
    assert events[first - 1 : first + 5] == ["Python", *watched, *watched, "Python"]


@pytest.mark.parametrize("call", ["ResetFences", "QueueSubmit", "GetFenceStatus", "WaitForFences"])
def test_a_lost_device_is_named_whichever_call_sees_it(call, monkeypatch):
    device = open_vulkan("direct")
    fault = failing_calls(monkeypatch.setattr, vk.ERROR_DEVICE_LOST, call)
    queue = device.queue()
    buffer = queue.allocate(4)
    queue.read(buffer, 0, 4)
    fault.countdown = 0
    with pytest.raises(gs.DeviceError, match=r"DEVICE_LOST.*restart the process"):
        queue.read(buffer, 0, 4)
    vk.call("DeviceWaitIdle", device._manager._logical.handle)  # unlike a lost one, it is still at work


@pytest.mark.long
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and interval timers")
@pytest.mark.parametrize("scenario", ["use_after_fork", "interrupt_repeatedly", "lose_the_device"])
def test_a_fork_ctrl_c_and_a_lost_device_do_as_on_kompute(scenario):
    run_isolated(getattr(test_faults, scenario), "vulkan", env=DIRECT)


def exit_while_a_thread_samples():
    sampler, stepped = gs.Sampler(40, backend="vulkan"), threading.Event()
    sequences = [sampler.add(CHAT) for _ in ROWS]

    def sample():
        while sampler.step(ROWS, sequences):
            stepped.set()

    threading.Thread(target=sample, daemon=True).start()
    assert stepped.wait(200)


@pytest.mark.long
def test_the_process_exits_cleanly_while_a_thread_samples():
    assert run_isolated(exit_while_a_thread_samples, env=DIRECT) == ""


def fail_each_call():
    """Each time on a new device, whose end has the layer report what was leaked."""
    makers = [
        *(
            "CreateInstance",
            "CreateDevice",
            "CreateBuffer",
            "AllocateMemory",
            "BindBufferMemory",
            "MapMemory",
        ),
        *("CreatePipelineCache", "CreateDescriptorSetLayout", "CreatePipelineLayout", "CreateShaderModule"),
        *("CreateComputePipelines", "GetPipelineCacheData", "CreateCommandPool", "AllocateCommandBuffers"),
        *("CreateDescriptorPool", "AllocateDescriptorSets", "BeginCommandBuffer", "EndCommandBuffer"),
        *("CreateFence", "QueueSubmit"),
    ]
    for name in makers:
        with pytest.MonkeyPatch.context() as patch:
            failing_calls(patch.setattr, vk.ERROR_OUT_OF_DEVICE_MEMORY, name).countdown = 0
            with pytest.raises((gs.DeviceError, gs.BackendUnavailableError), match="OUT_OF_DEVICE_MEMORY"):
                (queue := open_vulkan("direct").queue()).read(queue.allocate(4), 0, 4)
        queue = None
    ended = []
    find, vk.function = vk.function, lambda name: noting(name) if name == "DestroyDevice" else find(name)

    def noting(name):
        return lambda *arguments: ended.append(find(name)(*arguments))

    with Twins({"backend": open_vulkan("direct")}, 40, [CHAT]) as twins:
        twins.step()
    del twins, vk.function
    while gc.collect():
        pass
    assert ended, "the device was never destroyed"


def sample_without_mapped_device_memory(device):
    """As a discrete card must, that has none left: all goes through copies."""
    manager, allocate = device._manager, device._manager._allocate
    manager.spares.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(manager, "shares_memory", False)
        patch.setattr(manager, "_allocate", lambda *given: None if "mapped" in given else allocate(*given))
        with Twins({"backend": device}, 5003, [REMEMBERING, CHAT]) as twins:
            twins.step()
            twins.check()


def visit_then_race():
    keep_every_barrier()
    device = gs.get_device("vulkan")
    assert device.info.runtime == "direct"
    for plan in PLANS:
        visit_every_kernel("vulkan", plan)
    sample_without_mapped_device_memory(device)
    fail_each_call()
    print(RACE_BEGINS, flush=True)
    submission.Submission._barrier = lambda *_: None
    queue = device.queue()
    there, back = queue.allocate(4), queue.allocate(4)
    device.replayer(lambda: (queue.copy(there, 0, back, 0, 4), queue.copy(back, 0, there, 0, 4)))


@pytest.mark.long
def test_the_validation_layer_sees_a_deliberate_race_and_nothing_else():
    assert_only_the_race_is_reported(visit_then_race, env=DIRECT)
