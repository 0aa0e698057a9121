"""The committed shaders match the templates, and every CUDA variant compiles."""

import ctypes
import re
import shutil
import subprocess
from functools import cache
from importlib import metadata
from types import SimpleNamespace

import pytest
from conftest import REQUIRED

import gpusample as gs
from gpusample.backends import kernels
from gpusample.backends.base import SMALLEST_LIMITS
from gpusample.backends.cuda.device import CudaDevice
from gpusample.backends.kernels import SHADERS, Kernel, in_uniform_flow, module_name, signature
from gpusample.backends.vulkan.device import MOST_BINDINGS
from gpusample.backends.vulkan.spirv import FLOAT_CONTROLS, UNIFORM_CONTROL_FLOW, with_mode
from gpusample.codegen import files
from gpusample.codegen.pruning import reachable
from gpusample.codegen.rendering import KERNELS
from gpusample.engine import selftest
from gpusample.engine.variants import Variants
from gpusample.layout import records, steps
from gpusample.layout.scratch import PREPARE_WORKGROUP
from gpusample.params import SamplingParams
from gpusample.rules.recipe import recipe_of

MODULES = [module_name(name, variant) for name in KERNELS for variant in files.spirv_variants(name)]
STALE = "shaders/ is stale: run `python -m gpusample.codegen`"

OLDEST_CARDS = {"cuda12": 50, "cuda13": 75}  # Maxwell and Turing


def needed(found, what):
    if not found:
        (pytest.fail if "portability" in REQUIRED else pytest.skip)(f"needs {what}")
    return found


def disassembled(module):
    return subprocess.run(["spirv-dis", "-"], input=module, capture_output=True, check=True).stdout.decode()


def variants(limits):
    device = SimpleNamespace(limits=limits, multiprocessors=64, info=SimpleNamespace(kind="discrete"))
    return sorted({*Variants(device, 1000).every_kernel("auto"), Kernel("copy", 256), selftest.KERNEL})


@cache
def nvrtc_of(extra):
    package = {"cuda12": "nvidia-cuda-nvrtc-cu12", "cuda13": "nvidia-cuda-nvrtc"}[extra]
    files = needed(next(metadata.distributions(name=package), None), package).files
    for part in ("libnvrtc-builtins.so", "libnvrtc.so"):
        library = ctypes.CDLL(str(next(file for file in files if file.name.startswith(part)).locate()))
    return library


def compile_cuda(extra, kernel, architecture):
    """ptxas' report on the kernel."""
    nvrtc, program, size = nvrtc_of(extra), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), kernels.cuda_source(kernel.name).encode(), None, 0, None, None
    )
    options = [
        *kernels.cuda_options(kernel),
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


def test_generated_files_are_fresh():
    for path, text in files.sources().items():
        assert path.read_text() == text, STALE
    assert kernels.MANIFEST.read_text() == files.manifest(), STALE


def test_no_shader_is_left_over_and_every_one_is_used():
    assert {path.name for path in SHADERS.glob("*.spv")} == set(MODULES)
    used = [*variants(CudaDevice.limits), *map(in_uniform_flow, variants(CudaDevice.limits))]
    assert {module_name(kernel.name, kernel.variant) for kernel in used} == set(MODULES)


def test_a_kernel_keeps_only_what_it_reaches():
    text = "#define A 1u\n#define B 2u\nDEVICE uint f() {\n  return A;  // not g\n}\n"
    text += "DEVICE uint g() { return B; }\n"
    assert [each.name for each in reachable(text + "DEVICE void run() { x.g = f(); }")] == ["A", "f", "run"]


@pytest.mark.skipif(not shutil.which("spirv-val"), reason="needs spirv-tools")
@pytest.mark.parametrize("name", MODULES)
def test_modules_with_execution_modes_are_valid(name):
    module = with_mode(with_mode((SHADERS / name).read_bytes(), FLOAT_CONTROLS), UNIFORM_CONTROL_FLOW)
    subprocess.run(["spirv-val", "--target-env", "vulkan1.1", "-"], input=module, check=True)
    text = disassembled(module)
    assert "SubgroupUniformControlFlowKHR" in text
    assert "RoundingModeRTE 32" in text
    assert "SignedZeroInfNanPreserve 32" in text


WITHOUT_COLLECTIVES = {"copy", "expand", "prepare", "sort_tiles", "lengths", "recount", "rewind"}
WITHOUT_COLLECTIVES |= {"branch", "commit", "impose", "kept"}


@pytest.mark.skipif(not shutil.which("spirv-dis"), reason="needs spirv-tools")
@pytest.mark.parametrize("name", MODULES)
def test_subgroups_only_shuffle(name):
    """NVIDIA's driver miscompiles subgroup arithmetic, which lavapipe cannot show."""
    operations = set(re.findall(r"OpGroupNonUniform(\w+)", disassembled((SHADERS / name).read_bytes())))
    assert operations <= {"Shuffle", "ShuffleXor"}
    assert bool(operations) != (name.partition(".")[0] in WITHOUT_COLLECTIVES)


@pytest.mark.parametrize("name", KERNELS)
def test_threads_that_share_a_buffer_have_it_coherent(name):
    """Otherwise a Vulkan driver may keep stale words across the barrier, which lavapipe never does."""
    source = (SHADERS / f"{name}.comp").read_text()
    assert ("buffer_barrier();" in source) == ("coherent buffer" in source)


@pytest.mark.long
@pytest.mark.parametrize("kernel", variants(CudaDevice.limits), ids=str)
def test_every_variant_compiles_for_hopper(kernel):
    assert f"'gpusample_{kernel.name}' for 'sm_90'" in compile_cuda("cuda13", kernel, "sm_90")


@pytest.mark.parametrize("extra", OLDEST_CARDS)
def test_each_extra_compiles_for_no_older_card(extra):
    architectures = (ctypes.c_int * 64)()
    assert nvrtc_of(extra).nvrtcGetSupportedArchs(architectures) == 0
    assert architectures[0] == OLDEST_CARDS[extra]


def on_the_oldest_cards():
    """CI takes each kernel's largest variant for Maxwell, as the test below does for Turing."""
    for extra in OLDEST_CARDS:
        for kernel in variants(CudaDevice.limits):
            in_ci = extra == "cuda12" and kernel.variant == signature(kernel.name).variants[-1]
            yield pytest.param(extra, kernel, marks=pytest.mark.long if in_ci else pytest.mark.slow)


@pytest.mark.parametrize(("extra", "kernel"), list(on_the_oldest_cards()), ids=str)
def test_variants_compile_for_the_oldest_card_of_each_extra(extra, kernel):
    architecture = f"sm_{OLDEST_CARDS[extra]}"
    assert f"'gpusample_{kernel.name}' for '{architecture}'" in compile_cuda(extra, kernel, architecture)


@pytest.mark.parametrize("name", KERNELS)
def test_every_kernel_compiles_for_turing_within_the_least_shared_memory(name):
    largest = name, signature(name).variants[-1]
    (kernel,) = (kernel for kernel in variants(SMALLEST_LIMITS) if (kernel.name, kernel.variant) == largest)
    shared = re.search(r"(\d+) bytes smem", compile_cuda("cuda13", kernel, "sm_75"))
    # GLSL makes room for subgroups of 4, not 32.
    assert (int(shared[1]) if shared else 0) + 21 * kernel.workgroup_size // 4 <= SMALLEST_LIMITS.shared_bytes


def test_the_longest_chain_and_the_arguments_fit():
    everything = SamplingParams(
        dynatemp_range=1, top_n_sigma=1, top_k=9, top_p=0.5, min_p=0.1, typical_p=0.5, epsilon_cutoff=0.1,
        eta_cutoff=0.1, top_h=0.5, xtc_probability=1, min_keep=2, xtc_protected_ids=[1], mirostat_tau=5,
        stages=[gs.stage(lambda s: s.first(s.std_score), name=name)() for name in "abcd"],
    )  # fmt: skip
    assert len(steps.step_words(recipe_of(everything))) <= records.RECORD_WORDS - records.STEPS_AT
    assert len(records.FIELDS) <= records.SHARED_WORDS <= PREPARE_WORKGROUP  # a thread copies one word
    assert len(steps.FUNCTIONS) <= steps.FUNCTION_BITS
    for takes in map(signature, KERNELS):
        assert 4 * len(takes.scalars) <= 128
        assert len(takes.buffers) - len(takes.optional) + 1 <= MOST_BINDINGS
