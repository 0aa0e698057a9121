"""Where a driver promises no more than Vulkan 1.1, every collective is one of the whole workgroup."""

import dataclasses
import shutil

import pytest
from conftest import require
from support import CHAT, CPU, assert_same, random_logits

import gpusample as gs
from gpusample import parity
from gpusample.backends.kernels import signature, spirv
from gpusample.backends.vulkan import manager
from gpusample.backends.vulkan.probe import SubgroupControl, probe
from gpusample.backends.vulkan.promises import Promises
from gpusample.backends.vulkan.spirv import MAXIMAL_RECONVERGENCE, UNIFORM_CONTROL_FLOW
from gpusample.codegen.files import compile_glsl
from gpusample.codegen.rendering import render

pytestmark = pytest.mark.vulkan

AMD, NVIDIA = 0x1002, 0x10DE
# A workgroup whose threads have not all made as many shuffles raises the one alarm that kernels have.
COUNTING = """
uint shuffles = 0u;
shared uint first_threads_shuffles;
#define subgroupShuffle(value, lane) (shuffles++, subgroupShuffle(value, lane))
#define subgroupShuffleXor(value, mask) (shuffles++, subgroupShuffleXor(value, mask))
#define DEVICE
"""
COMPARING = """
    run();
    if (thread_id() == 0u) first_threads_shuffles = shuffles;
    barrier();
    if (shuffles != first_threads_shuffles) loops_were_cut = 1u;
"""


@pytest.fixture
def count_shuffles(pretend, tmp_path):
    if not shutil.which("glslangValidator"):
        pytest.skip("needs glslang-tools")

    def counting(kernel):
        source, module = render(kernel.name).glsl, tmp_path / f"{kernel.name} {kernel.variant}"
        for plain, counted in (("\n#define DEVICE\n", COUNTING), ("\n    run();\n", COMPARING)):
            head, tail = source.split(plain)
            source = head + counted + tail
        compile_glsl(source, kernel.variant, module)
        return module.read_bytes()

    def start(watches, promised):
        device = require("vulkan")
        pretend(manager, "spirv", lambda kernel: (counting if watches(kernel) else spirv)(kernel))
        pretend(Promises, "lets_subgroups_branch", lambda *_: promised)
        pretend(device, "_compiled", {k: made for k, made in device._compiled.items() if not watches(k)})

    return start


def has_two_forms(kernel):
    return signature(kernel.name).has_uniform_form


@pytest.mark.long
@pytest.mark.parametrize("plan", ["select", "sort"])
def test_only_the_uniform_form_has_every_thread_in_every_collective(plan, count_shuffles):
    logits = random_logits(0, 4, 5003)
    count_shuffles(has_two_forms, promised=True)
    with pytest.raises(gs.DeviceError, match="loops"):
        gs.sample(logits, CHAT, backend="vulkan", plan=plan)
    gs.stateless._runtime.cache_clear()
    count_shuffles(has_two_forms, promised=False)
    assert_same(gs.sample(logits, CHAT, backend="vulkan", plan=plan), gs.sample(logits, CHAT, **CPU))


@pytest.mark.slow
def test_every_case_passes_with_every_thread_in_every_collective(count_shuffles):
    count_shuffles(lambda kernel: True, promised=False)
    for name, case in parity.CASES.items():
        for plan in ("select", "sort"):
            assert not parity.golden_difference(name, parity.run(case, "vulkan", plan)), (name, plan)


@pytest.mark.parametrize(
    ("vendor", "modes", "sizes", "branches"),
    [
        (NVIDIA, (), None, True),
        (AMD, (), (32, 64), False),
        (AMD, (UNIFORM_CONTROL_FLOW,), (32, 64), True),
        (AMD, (UNIFORM_CONTROL_FLOW,), None, False),  # 32 lanes are only half of its subgroup
        (AMD, (UNIFORM_CONTROL_FLOW, MAXIMAL_RECONVERGENCE), None, True),
    ],
)
def test_which_devices_let_a_subgroup_branch(vendor, modes, sizes, branches):
    control = SubgroupControl(sizes=sizes, most_in_workgroup=64)
    physical = dataclasses.replace(
        probe()[0], kind="discrete", vendor_id=vendor, modes=modes, subgroup_size=64, subgroup_control=control
    )
    assert Promises.of(physical).lets_subgroups_branch(physical, 512) is branches
    # As with a manager of the application's, which has enabled nothing.
    assert Promises.without_features(physical).lets_subgroups_branch(physical, 512) is (vendor == NVIDIA)
