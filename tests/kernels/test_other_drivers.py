"""The shaders on drivers that no tested GPU has: AMD's compiler, Metal, and a current lavapipe."""

import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import run_isolated
from test_codegen import needed, variants

import gpusample as gs
from gpusample.backends.base import SMALLEST_LIMITS
from gpusample.backends.kernels import in_uniform_flow, spirv
from gpusample.backends.vulkan import device as vulkan
from gpusample.backends.vulkan.constants import frozen
from gpusample.backends.vulkan.spirv import FLOAT_CONTROLS, with_mode
from gpusample.cli import main
from gpusample.engine import selftest

APPLE = SMALLEST_LIMITS._replace(workgroup=1024, shared_bytes=32 << 10)
FOR_METAL = list(dict.fromkeys([*variants(APPLE), *map(in_uniform_flow, variants(APPLE))]))
BYTES = {"uint": 4, "float": 4, "uint2": 8, "uint4": 16}
AMD_FAMILIES = {32: "navi21", 64: "vega10"}


def only_driver(folder, name, what):
    """An environment with no other driver, and no cache of what an earlier run compiled."""
    manifest = str(needed(next(Path(folder, "share/vulkan/icd.d").glob(f"{name}_icd*.json"), None), what))
    return {
        "VK_ICD_FILENAMES": manifest,
        "VK_DRIVER_FILES": manifest,
        "MESA_SHADER_CACHE_DISABLE": "true",
        "XDG_CACHE_HOME": os.devnull,
    }


def as_metal(module):
    translator = needed(shutil.which("spirv-cross"), "spirv-cross")
    command = [translator, "--msl", "--msl-version", "20100", "-"]
    return subprocess.run(command, input=module, capture_output=True, check=True).stdout.decode()


def as_loaded(kernel):
    return with_mode(frozen(spirv(kernel), (kernel.workgroup_size, kernel.capacity, 0)), FLOAT_CONTROLS)


def value_in(metal, expression):
    """Of a sum or product of the source's constants."""
    expression = re.sub(
        r"_\d+",
        lambda name: str(value_in(metal, re.search(rf"uint {name[0]} = (.*);", metal)[1])),
        expression,
    )
    return eval(expression.replace("u", "").replace("/", "//"))


def left_to_the_driver(metal):
    return re.findall(r"#define (SPIRV_CROSS_CONSTANT_ID_\d)|\[\[(function_constant\(\d\))", metal)


@pytest.mark.parametrize("kernel", FOR_METAL, ids=str)
def test_every_shader_translates_to_metal_with_its_sizes_settled(kernel):
    metal = as_metal(as_loaded(kernel))
    assert left_to_the_driver(metal) == []
    assert re.search(rf"gl_WorkGroupSize .*= uint3\({kernel.workgroup_size}u, 1u, 1u\)", metal)
    arrays = re.findall(r"^    threadgroup (\w+) \w+(?:\[(\w+)\])?;", metal, re.MULTILINE)
    assert sum(BYTES[kind] * value_in(metal, size or "1") for kind, size in arrays) <= APPLE.shared_bytes


def test_metal_takes_an_arrays_size_from_a_macro_unless_it_is_frozen():
    """MoltenVK before 1.3 never defines the macro."""
    kernel = next(each for each in FOR_METAL if each.name == "bounded")
    stored, loaded = as_metal(spirv(kernel)), as_metal(as_loaded(kernel))
    assert ("SPIRV_CROSS_CONSTANT_ID_1", "") in left_to_the_driver(stored)
    sizes = re.findall(r"^    threadgroup \w+ \w+\[(\w+)\];", loaded, re.MULTILINE)
    assert kernel.capacity != 1024
    assert {kernel.capacity, 2 * kernel.workgroup_size} <= {value_in(loaded, size) for size in sizes}


def test_metal_keeps_exact_operations_from_the_optimiser():
    metal = as_metal(as_loaded(selftest.KERNEL))
    assert set(re.findall(r"optnone\]\] T spvF(\w+)", metal)) == {"Add", "Sub", "Mul"}


def open_null_device():
    """It has no memory, so nothing can run on it."""
    vulkan.DirectManager._allocate = lambda *_: SimpleNamespace(data=lambda: bytearray(16))
    (info,) = vulkan.list_devices()
    assert "Null hardware" in info.name
    return vulkan.open_device(info)


def compile_one_for_amd():
    device = open_null_device()
    device.compile([kernel for kernel in variants(device.limits) if kernel.name == "lengths"])


def compile_all_for_amd():
    device, seconds = open_null_device(), {}
    for kernel in variants(device.limits):
        started = time.process_time()
        device.compile([kernel])
        seconds[kernel] = time.process_time() - started
    print(f"{device.name} compiled {len(seconds)} kernels in {sum(seconds.values()):.0f} CPU seconds")
    for kernel in sorted(seconds, key=seconds.get)[:-6:-1]:
        print(f"{seconds[kernel]:7.1f} s  {kernel}")


@pytest.mark.long
@pytest.mark.parametrize("wave", AMD_FAMILIES)
def test_every_shader_compiles_for_amd(wave, capfd):
    env = only_driver("/usr", "radeon", "mesa-vulkan-drivers")
    env |= {"RADV_FORCE_FAMILY": AMD_FAMILIES[wave], "GPUSAMPLE_VULKAN": "direct"}
    assembly = run_isolated(compile_one_for_amd, env=env | {"RADV_DEBUG": "shaders"})
    assert set(re.findall(r"saveexec_b(\d+)", assembly)) == {str(wave)}
    report = run_isolated(compile_all_for_amd, env=env, timeout=1800)
    assert "ACO ERROR" not in report
    with capfd.disabled():  # stderr, which pytest-xdist passes on
        print(f"\nAt wave {wave}, {report}", file=sys.stderr)


def check_on_current_lavapipe(plan):
    driver = gs.get_device("vulkan").info.driver
    assert int(re.search(r"Mesa (\d+)", driver)[1]) >= 26, driver
    assert main(["check", "--backend", "vulkan", "--plan", plan]) == 0


@pytest.mark.parametrize(
    "plan", [pytest.param("select", marks=pytest.mark.long), pytest.param("sort", marks=pytest.mark.slow)]
)
def test_every_parity_case_passes_on_a_current_lavapipe(plan):
    """On the direct runtime, since the other tests take the cases through Kompute."""
    env = only_driver(
        Path(sys.prefix, "lavapipe"), "lvp", "conda-forge's mesa-lavapipe, as .ci/run installs it"
    )
    run_isolated(check_on_current_lavapipe, plan, env=env | {"GPUSAMPLE_VULKAN": "direct"}, timeout=1800)
