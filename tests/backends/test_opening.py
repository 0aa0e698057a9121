"""A device is tested when it is opened, and one whose driver would give wrong tokens is refused."""

import dataclasses
import gc
import re
import subprocess
import weakref

import pytest
from conftest import require
from support import CHAT, CPU, random_logits, run_isolated

import gpusample as gs
from gpusample.backends import kernels
from gpusample.backends.base import DeviceInfo
from gpusample.backends.vulkan import manager
from gpusample.engine import dispatch, selftest


def piped(data, *command):
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


def with_default_array_sizes(module):
    """As MoltenVK before 1.3 reads a module: no constant on which an array's size depends can be set."""
    text = piped(module, "spirv-dis", "--raw-id", "-").decode()
    operands = dict(re.findall(r"(%\d+) = OpSpecConstantOp (.*)", text))
    sizes = re.findall(r"OpTypeArray %\d+ (%\d+)", text)
    for size in sizes:
        sizes += re.findall(r"%\d+", operands.get(size, ""))
        text = re.sub(rf"OpDecorate {size} SpecId \d+", "", text)
    return piped(text.encode(), "spirv-as", "--target-env", "vulkan1.1", "-o", "-", "-")


def draws_right():
    logits = random_logits(0, 4, 20_000)
    drawn = gs.sample(logits, CHAT, backend="vulkan").tolist(strict=False)
    return drawn == gs.sample(logits, CHAT, **CPU).tolist()


def open_with_default_array_sizes():
    """As if the driver had set the constants itself, and left out those."""
    manager.spirv = lambda kernel: with_default_array_sizes(kernels.spirv(kernel))
    prove, selftest.prove = selftest.prove, lambda device: None
    device = gs.get_device("vulkan")
    assert selftest._wrong_arithmetic(device) is None
    assert not draws_right()
    with pytest.raises(gs.BackendUnavailableError, match="known-answer test at drawing tokens"):
        prove(device)


def require_lavapipe():
    if not require("vulkan").name.startswith("llvmpipe"):
        pytest.skip("arrays are overrun, which could hang a real GPU")


@pytest.mark.long
@pytest.mark.vulkan
def test_a_driver_that_leaves_arrays_at_their_default_sizes_is_refused():
    require_lavapipe()
    run_isolated(open_with_default_array_sizes)


def draw_with_default_array_sizes():
    freeze, seen = manager.frozen, []
    manager.frozen = lambda *given: seen.append(given) or with_default_array_sizes(freeze(*given))
    assert draws_right()
    assert seen


@pytest.mark.long
@pytest.mark.vulkan
def test_such_a_driver_draws_right_with_the_constants_frozen():
    require_lavapipe()
    run_isolated(draw_with_default_array_sizes)


@pytest.mark.vulkan
def test_hardware_must_draw_with_each_kernel_that_is_compiled_for_the_test(launched, pretend):
    device = require("vulkan")
    pretend(device, "info", dataclasses.replace(device.info, kind="discrete"))
    selftest.prove(device)
    assert {kernel.name for kernel in launched} - {"copy"} == {"selftest", "prepare", "bounded", "general"}


def test_the_test_frees_its_memory_without_the_garbage_collector(gpu_backend, pretend):
    """That might run during a CUDA graph's capture."""
    device, queues = require(gpu_backend), []
    make = device.queue
    pretend(device, "queue", lambda: (queue := make(), queues.append(weakref.ref(queue)))[0])
    gc.disable()
    try:
        selftest.prove(device)
        assert [queue() for queue in queues] == [None, None]
    finally:
        gc.enable()


def test_a_gpu_that_is_passed_over_is_named_in_a_warning(monkeypatch, caplog):
    card, listing, open_cpu = (
        DeviceInfo("cuda", 0, "Card", "discrete", "1.0"),
        dispatch._listing,
        dispatch._open,
    )

    def refuse_cards(info):
        if info is card:
            raise gs.BackendUnavailableError("Card failed its known-answer test")
        return open_cpu(info)

    monkeypatch.setattr(
        dispatch, "_listing", lambda name: {"cuda": [card], "vulkan": []}.get(name, listing("cpu"))
    )
    monkeypatch.setattr(dispatch, "_open", refuse_cards)
    assert dispatch._best().backend == "cpu"
    assert caplog.messages == ["Passing over cuda: Card failed its known-answer test"]
