"""Which backend runs, and the same answers on other subgroup widths, limits, builds and checkers."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import DATA, require
from support import (
    CHAT,
    CPU,
    MIXED,
    REMEMBERING,
    Twins,
    assert_same,
    bits_of,
    mask_words,
    on_device,
    random_logits,
    refused,
    require_hardware,
    run_isolated,
)

import gpusample as gs
from gpusample import SamplingParams
from gpusample.backends import kompute_build
from gpusample.backends.base import SMALLEST_LIMITS
from gpusample.backends.vulkan import probe as vulkan_probe
from gpusample.backends.vulkan.manager import Manager

ROWS = random_logits(0, 2, 40)
PLANS = ["select", "sort"]
EVERY_STAGE = SamplingParams(
    dynatemp_range=0.5,
    top_n_sigma=4,
    top_p=0.99,
    epsilon_cutoff=1e-5,
    eta_cutoff=1e-4,
    min_keep=3,
    allowed_token_ids=range(0, 3000, 2),
    bad_words_ids=[[0, 2], [4]],
    stop_token_ids=[6],
    min_tokens=50,
    seed=8,
)


def test_importing_and_sampling_on_the_cpu_load_no_vendor_library():
    code = (
        "import sys, gpusample; gpusample.sample([0.0, 1.0], backend='cpu');"
        "print([name for name in ('cupy', 'kp', 'torch', 'jax') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_device_has_one_handle(backend):
    device = gs.get_device(backend)
    assert device.backend == backend
    assert gs.get_device(device.label) is gs.get_device(device) is device
    assert gs.Sampler(40, backend=device).device is device
    assert gs.sample(ROWS, CHAT, backend=device).tolist() == gs.sample(ROWS, CHAT, **CPU).tolist()
    assert device.info in gs.devices()


def test_every_backend_is_listed_as_working_or_with_a_reason():
    listed = gs.devices()
    assert {info.backend for info in listed} == {"cuda", "vulkan", "cpu"}
    for info in listed:
        if info.available:
            assert gs.get_device(info.label).name == info.name
        else:
            assert info.reason
            with pytest.raises(gs.BackendUnavailableError):
                gs.get_device(info.label)


def test_a_device_that_was_asked_for_never_falls_back(backend):
    with pytest.raises(gs.BackendUnavailableError, match=f"{backend}:99"):
        gs.sample(ROWS, backend=f"{backend}:99")
    with pytest.raises(gs.BackendUnavailableError, match=f"{backend}:99"):
        gs.Sampler(40, backend=f"{backend}:99")


def test_the_default_is_the_first_real_gpu_or_else_the_cpu(monkeypatch):
    monkeypatch.delenv("GPUSAMPLE_BACKEND", raising=False)
    real = {info.backend for info in gs.devices() if info.available and info.kind != "software"}
    expected = next(name for name in ("cuda", "vulkan", "cpu") if name in real)
    assert gs.get_device().backend == gs.Sampler(40).device.backend == expected


def test_the_environment_chooses_unless_an_argument_does(backend, monkeypatch):
    monkeypatch.setenv("GPUSAMPLE_BACKEND", backend)
    assert gs.get_device() is gs.Sampler(40).device is gs.get_device(backend)
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "abacus")
    assert gs.Sampler(40, backend=backend).device.backend == backend
    with pytest.raises(gs.ParameterError, match=r"GPUSAMPLE_BACKEND.*abacus"):
        gs.sample(ROWS)


def test_sequences_follow_device_logits_whatever_the_environment_says(gpu_backend, monkeypatch):
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu")
    with Twins({}, 40) as twins:
        twins.step()
        assert twins.sampler.device.backend == "cpu"
        twins.step(place=lambda logits: on_device(gpu_backend, logits))
        assert twins.sampler.device.backend == gpu_backend
        twins.check()


def adopt_a_manager(index):
    import kp

    manager = kp.Manager(index)
    tensor = manager.tensor(ROWS.ravel())
    manager.sequence().eval(kp.OpTensorSyncDevice([tensor]))
    device = gs.get_device(manager=manager)
    assert device.manager is manager
    assert gs.get_device("vulkan") is gs.get_device("vulkan", manager=manager) is device
    with gs.Sampler(40) as sampler:
        result = sampler.step(device.view(tensor, ROWS.shape, "float32"), [sampler.add(CHAT) for _ in ROWS])
        assert result.tolist() == gs.sample(ROWS, CHAT, **CPU).tolist()
        sampler.suspend()
    with refused("manager"):
        gs.get_device(manager=kp.Manager(index))
    # The application's tensor is still its own.
    tensor.data()[:] = 0
    manager.sequence().eval(kp.OpTensorSyncLocal([tensor]))
    np.testing.assert_array_equal(tensor.data(), ROWS.ravel())


@pytest.mark.kompute
def test_an_applications_vulkan_manager_becomes_the_handle():
    run_isolated(adopt_a_manager, require("vulkan").info.index)


def test_only_a_kompute_manager_is_adopted():
    with refused("manager"):
        gs.get_device(manager=object())
    with refused("manager"):
        gs.get_device("cpu", manager=object())


def visit_every_kernel(backend, plan, vocab_size=5003):
    """A few small calls that between them take each path, checked against the CPU."""
    options, all_params = {"backend": backend, "plan": plan}, [*MIXED, EVERY_STAGE]
    lean = [CHAT, MIXED[2], MIXED[4]]
    ties = np.zeros((len(lean), vocab_size), np.float32)  # more candidates than fit
    for logits in (random_logits(0, *ties.shape), ties):
        placed = logits if gs.get_device(backend).info.runtime == "direct" else on_device(backend, logits)
        assert_same(gs.sample(placed, lean, **options), gs.sample(logits, lean, **CPU))
    np.testing.assert_array_equal(
        gs.filter_logits(logits, lean, **options), gs.filter_logits(logits, lean, **CPU)
    )
    penalised = CHAT.replace(repetition_penalty=1.2, dry_multiplier=1, logprobs=2)
    for params in (CHAT, CHAT.replace(top_k=0), penalised, penalised.replace(top_k=0)):  # each variant
        with Twins(options, vocab_size, [params]) as twins:
            twins.step()
    with Twins(options, vocab_size, all_params) as twins:
        rows = len(all_params)
        twins.step(mask=mask_words(twins.fresh_logits() > -2), return_probs=True)
        twins.accept(np.tile(np.arange(70) % 5, (rows, 1)))
        twins.rewind(range(rows))
        logits = twins.fresh_logits(2)
        logits[::2, :, 10] = 12
        q = np.full((rows, 1, vocab_size), 0.5 / vocab_size, np.float32)
        q[:, :, 10] = 0.5
        twins.verify(logits, np.full((rows, 1), 10), draft_probs=q)
        twins.sampler.suspend()
        twins.check()
    visit_speculation_and_scoring(options, vocab_size)


def visit_speculation_and_scoring(options, vocab_size):
    """All with one variant of each kernel, since each takes long to compile."""
    params = REMEMBERING.replace(top_k=20, round_bf16=True, logprobs=None)
    with Twins(options, vocab_size, [params]) as twins:
        logits, drafts = twins.fresh_logits(3), [[10, 10]]
        logits[..., 10] = 15
        assert twins.verify(logits, drafts, parents=[-1, 0], return_kept=True).counts[0] == 3
        twins.verify(logits, drafts, draft_probs=np.full((1, 2, vocab_size), 0.5, np.float32), method="block")
        assert (
            twins.sampler.draft(twins.sequences, 2).tolist() == twins.oracle.draft(twins.expected, 2).tolist()
        )
    given = logits[0], [10, 10, 3], params
    assert bits_of(gs.score(*given, **options)) == bits_of(gs.score(*given, **CPU))
    chains = [{"eta_cutoff": 1e-3}, {"typical_p": 0.6}, {"typical_p": 0.99}, {"dynatemp_range": 0.5}]
    chains.append({"top_k": 1801, "top_p": 0.9})
    wide = random_logits(0, len(chains), 20_011)
    split = [gs.SamplingParams(seed=0, **settings) for settings in chains]
    assert_same(gs.sample(wide, split, **options), gs.sample(wide, split, **CPU))


def visit_at_width(width):
    index = gs.get_device("vulkan").info.index
    assert vulkan_probe.probe()[index].subgroup_size == width
    for plan in PLANS:
        visit_every_kernel("vulkan", plan)


@pytest.mark.long
@pytest.mark.vulkan
@pytest.mark.parametrize("width", [4, 8, 16])
def test_any_subgroup_width(width):
    if not require("vulkan").name.startswith("llvmpipe"):
        pytest.skip("only lavapipe's width can be set")
    if width == 16 and "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("lavapipe crashes at 16 lanes on a processor without AVX-512")
    env = {"LP_NATIVE_VECTOR_WIDTH": str(32 * width), "MESA_SHADER_CACHE_DISABLE": "true"}
    run_isolated(visit_at_width, width, env=env, timeout=900)


@pytest.fixture
def smallest_limits(gpu_target, pretend):
    pretend(gs.get_device(gpu_target["backend"]), "limits", SMALLEST_LIMITS)
    return gpu_target


@pytest.mark.long
def test_the_smallest_limits(smallest_limits):
    visit_every_kernel(**smallest_limits, vocab_size=40_001)


@pytest.mark.slow
@pytest.mark.gpu
def test_logits_larger_than_the_smallest_buffer_limit(smallest_limits):
    rows, width = 130, 1 << 18
    assert rows * width * 4 > SMALLEST_LIMITS.buffer_bytes
    logits = np.lib.stride_tricks.sliding_window_view(random_logits(0, width + rows - 1), width)
    expected = gs.sample(logits, CHAT, **CPU)
    assert_same(gs.sample(logits, CHAT, **smallest_limits), expected)


def visit_on_vulkan(version):
    assert importlib.import_module("kp").__version__ == version
    for plan in PLANS:
        visit_every_kernel("vulkan", plan)


@pytest.fixture(scope="module")
def stock_kompute(tmp_path_factory):
    require("vulkan")
    folder = tmp_path_factory.mktemp("stock")
    kompute_build.install(stock=True, target=folder)
    return {"PYTHONPATH": str(folder)}


@pytest.mark.long
def test_a_stock_kompute_gives_the_same_answers(stock_kompute):
    run_isolated(visit_on_vulkan, kompute_build.STOCK_VERSION, env=stock_kompute, timeout=900)


RACE_BEGINS = "a deliberate race follows"


def keep_every_barrier():
    """The layer tracks whole buffers, and would report the launches that hardware runs beside each other."""
    command = Manager._command
    Manager._command = lambda self, dispatch: command(self, dispatch)._replace(waits=True)


def assert_only_the_race_is_reported(function, *arguments, env):
    layer = Path("/usr/share/vulkan/explicit_layer.d/VkLayer_khronos_validation.json")
    if not (require("vulkan").name.startswith("llvmpipe") or layer.exists()):
        pytest.skip("needs vulkan-validationlayers")
    env = env | {
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_LAYER_SETTINGS_PATH": str(DATA / "vk_layer_settings.txt"),
    }
    ours, race = run_isolated(function, *arguments, env=env, timeout=900).split(RACE_BEGINS)
    assert "SYNC-HAZARD" in race, "the validation layer is not listening"
    assert "Validation" not in ours, (set(re.findall(r"(?:VUID|SYNC)-[\w-]+", ours)), ours[:3000])
    assert "VUID" not in race, race[:3000]  # such as objects left over at exit


def visit_then_race(version):
    keep_every_barrier()
    visit_on_vulkan(version)
    print(RACE_BEGINS, flush=True)
    kp, manager = importlib.import_module("kp"), gs.get_device("vulkan").manager
    tensor = manager.tensor(np.zeros(4, np.float32))
    # Two uploads to one buffer, with no barrier between them.
    manager.sequence().record(kp.OpTensorSyncDevice([tensor])).record(kp.OpTensorSyncDevice([tensor])).eval()


@pytest.mark.long
def test_the_validation_layer_sees_a_deliberate_race_and_nothing_else():
    assert_only_the_race_is_reported(visit_then_race, kompute_build.VERSION, env={})


@pytest.mark.long
def test_a_stock_kompute_validates_too(stock_kompute):
    assert_only_the_race_is_reported(visit_then_race, kompute_build.STOCK_VERSION, env=stock_kompute)


def visit_on_cuda(plan, tool):
    cupy = importlib.import_module("cupy")
    cupy.cuda.set_allocator(None)  # a pool would hide reads past the end of an input
    visit_every_kernel("cuda", plan)
    if tool == "memcheck":
        logits = random_logits(0, 3, 1031).astype(np.float16)
        mask = logits > -1
        result = gs.sample(cupy.asarray(logits)[:, 1:], CHAT, mask=cupy.asarray(mask)[:, 1:], plan=plan)
        assert_same(result, gs.sample(logits[:, 1:], CHAT, mask=mask[:, 1:], **CPU))


def read_out_of_bounds():
    cupy = importlib.import_module("cupy")
    cupy.cuda.set_allocator(None)
    source = 'extern "C" __global__ void overrun(int *words) { words[0] = words[5]; }'
    cupy.RawKernel(source, "overrun")((1,), (1,), (cupy.zeros(4, np.int32),))
    cupy.cuda.runtime.deviceSynchronize()


def sanitizer(tool):
    require_hardware("cuda")
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the PATH")
    # Libraries probe for optional features through calls that fail, which is no fault of a kernel.
    return ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no"]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool, plan):
    report = run_isolated(visit_on_cuda, plan, tool, launcher=sanitizer(tool), timeout=90)
    print(report)
    assert "ERROR SUMMARY: 0 errors" in report or "0 hazards displayed (0 errors, 0 warnings)" in report


@pytest.mark.slow
@pytest.mark.gpu
def test_compute_sanitizer_is_listening():
    launcher = sanitizer("memcheck")
    with pytest.raises(AssertionError, match="Invalid __global__ read"):
        run_isolated(read_out_of_bounds, launcher=launcher, timeout=90)
