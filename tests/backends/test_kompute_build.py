"""Our build of Kompute: the added operations, its behaviour under driver faults, and the device probe."""

import gc
import importlib.util
import os
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest

from gpusample.backends import kompute_build
from gpusample.backends.vulkan import probe as vulkan_probe
from gpusample.errors import BackendUnavailableError

SHADER = """
#version 450
layout(local_size_x = 1) in;
layout(constant_id = 0) const uint FACTOR = 1u;
layout(binding = 0) buffer Source { uint source[]; };
layout(binding = 1) buffer Target { uint target[]; };
layout(push_constant) uniform Push { uint addend; uint rounds; };
void main() {
    uint value = source[gl_WorkGroupID.x];
    for (uint i = 0u; i < rounds; i++) value = value * FACTOR + addend;
    target[gl_WorkGroupID.x] = value;
}
"""

# Loaded ahead of the Vulkan loader: the call named in FAIL returns the result in RESULT.
FAULTY_DRIVER = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#define FAULTY(name)                                                          \\
    int name(void *a, void *b, void *c, void *d) {                            \\
        const char *fail = getenv("FAIL");                                    \\
        if (fail && !strcmp(fail, #name)) return atoi(getenv("RESULT"));      \\
        int (*real)(void *, void *, void *, void *) =                         \\
            dlsym(dlopen("libvulkan.so.1", RTLD_NOW), #name);                 \\
        return real(a, b, c, d);                                              \\
    }
FAULTY(vkCreateDevice) FAULTY(vkCreateBuffer) FAULTY(vkAllocateMemory) FAULTY(vkBindBufferMemory)
FAULTY(vkCreateShaderModule) FAULTY(vkCreateDescriptorPool) FAULTY(vkAllocateDescriptorSets)
FAULTY(vkCreateCommandPool) FAULTY(vkAllocateCommandBuffers) FAULTY(vkCreateFence) FAULTY(vkQueueSubmit)
FAULTY(vkGetFenceStatus)
"""

# The start of each script that runs in a process of its own.
PRELUDE = """
import os, sys, kp, numpy as np

def build(manager):
    tensor = manager.tensor_t(np.arange(4, dtype=np.uint32), kp.TensorTypes.host)
    spirv = open(sys.argv[1], "rb").read()
    algorithm = manager.algorithm([tensor, tensor], spirv, (1, 1, 1), np.uint32([2]), np.uint32([0, 0]))
    step = kp.OpDispatchOn(algorithm, [tensor, tensor], (4, 1, 1), [1, 1])
    return tensor, step, manager.sequence().record(step).record(kp.OpMemoryBarrier(True))
"""

NO_DRIVER = {"VK_ICD_FILENAMES": os.devnull, "VK_DRIVER_FILES": os.devnull}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD")


@pytest.fixture(scope="module")
def kp():
    if importlib.util.find_spec("kp") is None and "vulkan" not in os.environ.get("GPUSAMPLE_REQUIRE", ""):
        pytest.skip("run `gpusample setup vulkan`")
    import kp

    if "+gpusample" not in kp.__version__:
        pytest.skip("a stock Kompute is installed")
    return kp


@pytest.fixture(scope="module")
def spirv(kp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shader")
    (folder / "step.comp").write_text(SHADER)
    subprocess.run(["glslangValidator", "-V", "step.comp", "-o", "step.spv"], cwd=folder, check=True)
    return folder / "step.spv"


@pytest.fixture(scope="module")
def manager(kp):
    return kp.Manager()


@pytest.fixture(scope="module")
def tensor(kp, manager):
    return lambda values, kind=kp.TensorTypes.host: manager.tensor_t(np.array(values, np.uint32), kind)


@pytest.fixture(scope="module")
def algorithm(manager, tensor, spirv):
    """Repeats `value = 2 * value + addend`; its push constants are the addend and the rounds."""
    placeholders = [tensor([0]), tensor([0])]
    return manager.algorithm(placeholders, spirv.read_bytes(), (1, 1, 1), np.uint32([2]), np.uint32([0, 0]))


@pytest.fixture(scope="module")
def validation(tmp_path_factory):
    """The environment in which the validation layer prints errors, races and leaks."""
    settings = tmp_path_factory.mktemp("layer") / "vk_layer_settings.txt"
    settings.write_text(
        "khronos_validation.debug_action = VK_DBG_LAYER_ACTION_LOG_MSG\n"
        "khronos_validation.log_filename = stdout\n"
        "khronos_validation.report_flags = error\n"
        "khronos_validation.enables = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT\n"
    )
    return {"VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation", "VK_LAYER_SETTINGS_PATH": str(settings)}


@pytest.fixture(scope="module")
def faulty_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    (folder / "faults.c").write_text(FAULTY_DRIVER)
    subprocess.run(["cc", "-shared", "-fPIC", "faults.c", "-o", "faults.so", "-ldl"], cwd=folder, check=True)
    return {"LD_PRELOAD": str(folder / "faults.so")}


def run_script(spirv, script, environment):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), spirv]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_one_pipeline_serves_other_tensors_grids_and_constants(kp, manager, tensor, algorithm):
    source, middle = tensor([1, 2, 3, 4]), tensor([0] * 4, kp.TensorTypes.storage)
    target = tensor([0] * 4)
    sequence = manager.sequence()
    sequence.record(kp.OpDispatchOn(algorithm, [source, middle], (4, 1, 1), [10, 1]))
    sequence.record(kp.OpMemoryBarrier(to_host=False))
    sequence.record(kp.OpDispatchOn(algorithm, [middle, target], (3, 1, 1), [2**32 - 1, 1]))
    sequence.record(kp.OpMemoryBarrier(to_host=True))
    del middle
    gc.collect()
    manager.clear()

    sequence.eval()
    assert target.data().tolist() == [23, 27, 31, 0]
    source.data()[:] = 0
    sequence.eval()
    assert target.data().tolist() == [19, 19, 19, 0]


def test_a_tensor_may_appear_twice_and_a_sequence_may_replay(kp, manager, tensor, algorithm):
    value = tensor([0])
    sequence = manager.sequence().record(kp.OpMemoryBarrier(False))
    sequence.record(kp.OpDispatchOn(algorithm, [value, value], (1, 1, 1), [1, 1]))
    sequence.record(kp.OpMemoryBarrier(True))
    for _ in range(20):
        assert sequence.eval_async().is_running()
        assert not sequence.eval_await().is_running()
    assert value.data().tolist() == [2**20 - 1]


def test_a_dispatch_that_does_not_fit_its_algorithm_is_refused(kp, tensor, algorithm):
    value = tensor([0])
    with pytest.raises(RuntimeError, match="as many tensors"):
        kp.OpDispatchOn(algorithm, [value], (1, 1, 1), [0, 0])
    with pytest.raises(RuntimeError, match="as many push constants"):
        kp.OpDispatchOn(algorithm, [value, value], (1, 1, 1), [0])
    other_manager = kp.Manager()
    with pytest.raises(RuntimeError, match="another manager"):
        kp.OpDispatchOn(algorithm, [value, other_manager.tensor([0.0])], (1, 1, 1), [0, 0])


def test_a_sequence_over_a_destroyed_tensor_raises(kp, manager, tensor, algorithm):
    value = tensor([0])
    sequence = manager.sequence().record(kp.OpDispatchOn(algorithm, [value, value], (1, 1, 1), [0, 0]))
    value.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        sequence.eval()
    assert not sequence.is_running()


def test_other_threads_run_during_a_wait(kp, manager, tensor, algorithm):
    values = tensor([0] * 4096)
    sequence = manager.sequence()
    sequence.record(kp.OpDispatchOn(algorithm, [values, values], (4096, 1, 1), [1, 60_000]))
    waiting = threading.Event()
    seen_running = []

    def watch():
        waiting.wait()
        seen_running.append(sequence.is_running())

    watcher = threading.Thread(target=watch)
    watcher.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # The watcher gets the GIL only if the wait gives it up.
    try:
        waiting.set()
        deadline = time.monotonic() + 10
        while not seen_running and time.monotonic() < deadline:
            sequence.eval()
    finally:
        sys.setswitchinterval(interval)
    watcher.join()
    assert seen_running == [True]


def test_the_barrier_removes_a_race_that_the_validation_layer_sees(spirv, validation):
    script = """
        manager = kp.Manager()
        _, step, _ = build(manager)
        sequence = manager.sequence().record(step)
        if {barrier}:
            sequence.record(kp.OpMemoryBarrier(False))
        sequence.record(step).eval_async()
        manager.destroy()
    """
    assert "SYNC-HAZARD" in run_script(spirv, script.format(barrier=False), validation)
    assert run_script(spirv, script.format(barrier=True), validation) == ""


@linux_only
@pytest.mark.parametrize(
    "call",
    [
        "vkCreateDevice",
        "vkCreateBuffer",
        "vkAllocateMemory",
        "vkBindBufferMemory",
        "vkCreateDescriptorPool",
        "vkAllocateDescriptorSets",
        "vkCreateShaderModule",
        "vkCreateCommandPool",
        "vkAllocateCommandBuffers",
        "vkCreateFence",
    ],
)
def test_a_failed_allocation_raises_and_leaks_nothing(spirv, validation, faulty_driver, call):
    script = f"""
        manager = kp.Manager()
        os.environ.update(FAIL="{call}", RESULT="-2")
        try:
            build(manager)
            kp.Manager()
        except RuntimeError as error:
            assert "ErrorOutOfDeviceMemory" in str(error), error
            print("raised")
        del os.environ["FAIL"]
        tensor, _, sequence = build(manager)
        sequence.eval()
        print(tensor.data().tolist())
        manager.destroy()
    """
    assert run_script(spirv, script, validation | faulty_driver) == "raised\n[1, 3, 5, 7]\n"


@linux_only
@pytest.mark.parametrize("call", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_a_lost_device_raises_and_leaves_the_sequence_idle(spirv, faulty_driver, call):
    script = f"""
        import time
        manager = kp.Manager()
        _, _, sequence = build(manager)
        os.environ.update(FAIL="{call}", RESULT="-4")
        try:
            sequence.eval()
        except RuntimeError as error:
            print(error, sequence.is_running())
        time.sleep(1)  # Unlike a lost device, this one is still at work.
    """
    assert run_script(spirv, script, faulty_driver).endswith("ErrorDeviceLost False\n")


def test_no_driver_raises_in_kompute_and_in_the_probe(spirv):
    script = """
        from gpusample.backends.vulkan.probe import probe
        for attempt in (kp.Manager, probe):
            try:
                attempt()
            except Exception as error:
                print(type(error).__name__, error)
    """
    from_kompute, from_probe = run_script(spirv, script, NO_DRIVER).splitlines()
    assert from_kompute == "RuntimeError createInstance failed: ErrorIncompatibleDriver"
    assert from_probe.startswith("BackendUnavailableError")
    assert "mesa-vulkan-drivers" in from_probe


def test_importing_kompute_leaves_logging_alone(spirv):
    assert run_script(spirv, "import logging; print(logging.root.handlers)", {}) == "[]\n"


def test_the_probe_agrees_with_kompute(manager):
    devices = vulkan_probe.probe()
    for device, listed in zip(devices, manager.list_devices(), strict=True):
        assert device.name == listed["device_name"]
        assert device.max_groups == min(listed["max_work_group_count"][:2])
        assert device.max_workgroup == min(
            listed["max_work_group_invocations"], listed["max_work_group_size"][0]
        )
        # The least that Vulkan allows.
        assert device.shared_bytes >= 2**14
        assert device.max_buffer_bytes >= 2**27
        assert device.max_storage_buffers >= 4
        assert device.subgroup_size.bit_count() == 1
        assert (device.kind == "software") == device.name.startswith(("llvmpipe", "SwiftShader"))


@pytest.mark.parametrize(
    ("queue_flags", "family"), [([0xF], 0), ([0xF, 0xC, 0xE, 0xE], 2), ([0x5, 0x4, 0x7], 2), ([0x6, 0x7], 0)]
)
def test_the_queue_computes_and_if_possible_has_no_graphics(queue_flags, family):
    assert vulkan_probe.quickest_family(queue_flags) == family


def test_a_cached_wheel_is_not_built_again(kp):
    wheel = kompute_build.build_wheel()
    steps = []
    assert kompute_build.build_wheel(progress=steps.append) == wheel
    assert steps == []
    assert kp.__version__ in wheel.name


@pytest.mark.long
def test_a_missing_compiler_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(BackendUnavailableError, match=r"C\+\+ compiler is missing"):
        kompute_build.build_wheel()
    assert not list(tmp_path.rglob("*.whl"))


@pytest.mark.long
def test_the_stock_build_has_none_of_our_edits(spirv, tmp_path):
    kompute_build.install(stock=True, target=tmp_path)
    script = "print(kp.__version__, hasattr(kp, 'OpDispatchOn'))"
    assert run_script(spirv, script, {"PYTHONPATH": str(tmp_path)}) == "0.9.0 False\n"
