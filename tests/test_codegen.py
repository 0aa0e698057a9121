"""The committed shaders match the templates, and every CUDA variant compiles."""

import ctypes
import json
import re
import shutil
import subprocess
from importlib import metadata
from types import SimpleNamespace

import pytest

from gpusample import arguments, chains, codegen, records
from gpusample.backends.base import SMALLEST_LIMITS, Kernel
from gpusample.backends.cuda import CudaDevice
from gpusample.backends.spirv import with_float_controls
from gpusample.calls import Vocabulary
from gpusample.params import SamplingParams
from gpusample.planner import Planner

STALE = "shaders/ is stale: run `python -m gpusample.codegen`"


def disassembled(module):
    return subprocess.run(["spirv-dis", "-"], input=module, capture_output=True, check=True).stdout.decode()


def variants(limits):
    device = SimpleNamespace(
        limits=limits, multiprocessors=64, overlaps_launches=True, info=SimpleNamespace(kind="discrete")
    )
    planners = [Planner(device, Vocabulary(1000, 0), plan) for plan in ("select", "sort")]
    planned = {kernel for planner in planners for kernel in planner.every_kernel()}
    return sorted(planned | {Kernel("copy", 256), Kernel("selftest", 256)})


@pytest.fixture(scope="session")
def nvrtc():
    files = metadata.files("nvidia-cuda-nvrtc")
    for part in ("libnvrtc-builtins.so", "libnvrtc.so"):
        library = ctypes.CDLL(
            str(next(file for file in files if file.name.startswith(part)).locate()), ctypes.RTLD_GLOBAL
        )
    return library


def compile_cuda(nvrtc, kernel, architecture):
    """ptxas' report on the kernel."""
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), codegen.cuda_source(kernel.name).encode(), None, 0, None, None
    )
    options = [
        *codegen.cuda_options(kernel),
        "-ftz=true",
        f"-arch={architecture}",
        "--ptxas-options=-v",
        "-no-cache",
    ]
    encoded = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), encoded)
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, log.value.decode()
    return log.value.decode()


@pytest.mark.parametrize("name", codegen.KERNELS)
def test_shaders_are_fresh(name):
    assert (codegen.SHADERS / f"{name}.comp").read_text() == codegen.glsl_source(name), STALE
    assert json.loads(codegen.MANIFEST.read_text())[name] == codegen.fingerprint(name), STALE


def test_no_shader_is_left_over_and_every_kernel_is_used():
    assert {path.stem for path in codegen.SHADERS.glob("*.spv")} == set(codegen.KERNELS)
    assert {kernel.name for kernel in variants(CudaDevice.limits)} == set(codegen.KERNELS)


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-tools")
@pytest.mark.parametrize("name", codegen.KERNELS)
def test_modules_with_float_controls_are_valid(name):
    module = with_float_controls(codegen.spirv(name))
    subprocess.run(["spirv-val", "--target-env", "vulkan1.1", "-"], input=module, check=True)
    text = disassembled(module)
    assert "RoundingModeRTE 32" in text
    assert "SignedZeroInfNanPreserve 32" in text


@pytest.mark.skipif(not shutil.which("spirv-dis"), reason="needs spirv-tools")
@pytest.mark.parametrize("name", codegen.KERNELS)
def test_subgroups_only_shuffle(name):
    """NVIDIA's driver miscompiles subgroup arithmetic, which lavapipe cannot show."""
    operations = set(re.findall(r"OpGroupNonUniform(\w+)", disassembled(codegen.spirv(name))))
    assert operations <= {"Shuffle", "ShuffleXor"}
    assert operations or name in ("copy", "expand", "prepare", "sort_tiles")


@pytest.mark.parametrize("kernel", variants(CudaDevice.limits), ids=lambda kernel: "-".join(map(str, kernel)))
def test_every_variant_compiles_for_hopper(nvrtc, kernel):
    assert f"'{kernel.name}' for 'sm_90'" in compile_cuda(nvrtc, kernel, "sm_90")


@pytest.mark.parametrize("name", codegen.KERNELS)
def test_every_kernel_compiles_for_turing_within_the_least_shared_memory(nvrtc, name):
    kernel = [kernel for kernel in variants(SMALLEST_LIMITS) if kernel.name == name and not kernel.absent][-1]
    shared = re.search(r"(\d+) bytes smem", compile_cuda(nvrtc, kernel, "sm_75"))
    # GLSL makes room for subgroups of 4, not 32.
    assert (int(shared[1]) if shared else 0) + 21 * kernel.workgroup_size // 4 <= SMALLEST_LIMITS.shared_bytes


def test_the_longest_chain_and_the_arguments_fit():
    everything = SamplingParams(
        dynatemp_range=1, top_n_sigma=1, top_k=9, top_p=0.5, min_p=0.1, typical_p=0.5, epsilon_cutoff=0.1,
        eta_cutoff=0.1, xtc_probability=1, min_keep=2,
    )  # fmt: skip
    assert len(chains.chain_of(everything)) <= chains.LONGEST_CHAIN
    assert len(records.FIELDS) <= records.CHAIN_AT
    assert 4 * len(arguments.Scalars._fields) <= 128
