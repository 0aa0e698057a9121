"""A missing or failing driver, a fork and Ctrl-C give a clear exception: no crash, hang or stale token."""

import contextlib
import ctypes
import importlib
import importlib.util
import itertools
import os
import signal
import sys
import threading

import numpy as np
import pytest
from conftest import require
from failing import Fault, failing_calls
from support import (
    CHAT,
    CPU,
    MIXED,
    REMEMBERING,
    Twins,
    add_all,
    assert_same,
    histories,
    random_logits,
    run_isolated,
)

import gpusample as gs
from gpusample.backends.vulkan.binding import vk

ROWS = random_logits(0, 2, 40)
NO_DRIVER = {"VK_ICD_FILENAMES": os.devnull, "VK_DRIVER_FILES": os.devnull}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and interval timers")


def hide_the_vulkan_loader():
    load = ctypes.CDLL

    def load_others(name, *arguments, **options):
        if "vulkan" in str(name):
            raise OSError(f"{name}: cannot open shared object file: No such file or directory")
        return load(name, *arguments, **options)

    ctypes.CDLL = load_others


def run_without(backend, hidden, remedy):
    if "loader" in hidden:
        hide_the_vulkan_loader()
    sys.modules.update(dict.fromkeys(hidden))  # importing these now fails
    for call in (lambda: gs.sample(ROWS, backend=backend), lambda: gs.Sampler(40, backend=backend)):
        with pytest.raises(gs.BackendUnavailableError, match=remedy):
            call()
    listed = [info for info in gs.devices() if info.backend == backend]
    assert listed
    assert all(info.reason for info in listed)
    assert gs.get_device().backend == "cpu"
    assert_same(gs.sample(ROWS, CHAT), gs.sample(ROWS, CHAT, **CPU))


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("hidden", "env", "remedy"),
    [
        (["loader"], {}, "libvulkan1"),
        ([], NO_DRIVER, "driver"),
        (["_cffi_backend"], {}, "pip install"),
        (["kp"], {"GPUSAMPLE_VULKAN": "kompute"}, "gpusample setup vulkan"),
    ],
    ids=["no loader", "no driver", "no binding", "no Kompute, though asked for"],
)
def test_without_vulkan_the_reason_is_given_and_the_default_falls_back(hidden, env, remedy):
    require("vulkan")
    run_isolated(run_without, "vulkan", [*hidden, "cupy"], remedy, env=env)


def test_without_cupy():
    run_isolated(run_without, "cuda", ["cupy"], "cuda12|cuda13", env=NO_DRIVER)


@pytest.mark.cuda
def test_cupy_without_a_gpu():
    run_isolated(run_without, "cuda", [], "(?i)device|driver|GPU", env=NO_GPU | NO_DRIVER)


def growing_step(sampler, sequences):
    sampler.step(
        random_logits(1, len(sequences), 4001), sequences, mask=np.ones(4001, bool), return_probs=True
    )


def growing_verify(sampler, sequences):
    sampler.verify(random_logits(1, len(sequences), 4, 4001), sequences, np.ones((len(sequences), 3), int))


def growing_accept(sampler, sequences):
    sampler.accept(sequences, np.ones((len(sequences), 1 << 17), np.int32))


def step_after_suspend(sampler, sequences):
    sampler.suspend()
    growing_step(sampler, sequences)


def new_batch(sampler, sequences):
    with sampler.batch(len(sequences), like=MIXED, max_history=1 << 17) as batch:
        batch.assign(sequences)


@pytest.mark.parametrize(
    "call", [growing_step, growing_verify, growing_accept, step_after_suspend, new_batch]
)
def test_whichever_allocation_fails_every_sequence_is_intact(gpu_backend, allocations, call):
    for allowed in itertools.count():
        with Twins({"backend": gpu_backend}, 4001, [REMEMBERING.replace(dry_window=64), CHAT]) as twins:
            twins.step()
            allocations.countdown, failure = allowed, None
            try:
                call(twins.sampler, twins.sequences)
            except gs.DeviceError as error:
                failure = str(error)
            allocations.countdown = None
            if failure is None:
                call(twins.oracle, twins.expected)
            twins.check()
            twins.sampler.suspend()
            assert twins.sampler.memory().total == 0
        if failure is None:
            break
        assert "memory" in failure.lower()
    assert allowed > 0, "no allocation was seen"


def lose_the_device(backend):
    if backend == "vulkan" and gs.get_device(backend).info.runtime == "direct":
        fault = failing_calls(setattr, vk.ERROR_DEVICE_LOST, "QueueSubmit")
    elif backend == "vulkan":
        sequence_type, message = importlib.import_module("kp").Sequence, "submit failed: ErrorDeviceLost"
        fault = Fault(
            setattr, lambda: RuntimeError(message), sequence_type, "eval", "eval_async", "eval_await"
        )
    twins = Twins({"backend": backend}, 40, [CHAT] * 2)
    earlier = twins.step()
    tokens = earlier.tolist()
    if backend == "vulkan":
        fault.countdown = 0
    else:
        # What an application's embedding does with a token of -1. It ends this process's context only.
        source = 'extern "C" __global__ void check(int token) { assert(token >= 0); }'
        importlib.import_module("cupy").RawKernel(source, "check")((1,), (1,), (np.int32(-1),))
    for _ in range(2):
        with pytest.raises(gs.DeviceError):
            twins.sampler.step(ROWS, twins.sequences).tolist()
    with pytest.raises(gs.DeviceError):
        gs.sample(ROWS, CHAT, backend=backend).tolist()
    with contextlib.suppress(gs.DeviceError):
        assert earlier.tolist() == tokens
    twins.sampler.close()
    assert len(gs.sample(ROWS, CHAT, **CPU).tolist()) == 2


def test_a_lost_device_raises_and_can_still_be_closed(gpu_backend):
    run_isolated(lose_the_device, gpu_backend, timeout=120)


def use_after_fork(backend):
    device = gs.get_device(backend)
    twins = Twins({"backend": backend}, 40, [CHAT] * 2)
    twins.step()
    expected = gs.sample(ROWS, CHAT, backend=backend).tolist()
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        twins.check()
        return
    signal.alarm(60)  # a child that hangs, here or at exit, must not outlive the test
    for call in (twins.step, lambda: histories(twins.sequences), lambda: gs.sample(ROWS, backend=device)):
        with pytest.raises(gs.DeviceError, match="fork"):
            call()
    twins.sequences[0].close()
    twins.sampler.close()
    assert gs.sample(ROWS, CHAT, **CPU).tolist() == expected
    with pytest.raises(gs.BackendUnavailableError, match="spawn"):
        gs.sample(ROWS, CHAT, backend=backend)


@posix_only
def test_a_forked_child_is_refused_and_exits_and_the_parent_goes_on(gpu_backend):
    run_isolated(use_after_fork, gpu_backend)


def use_the_cpu_after_fork():
    """Another thread is inside a call at the time of the fork."""
    device, twins, inside, forked = gs.get_device("cpu"), Twins(CPU, 40), threading.Event(), threading.Event()
    twins.step()

    class Slow:
        def __array__(self, **_):
            inside.set()
            forked.wait()
            return twins.fresh_logits()

    threading.Thread(target=twins.sampler.probs, args=(Slow(), twins.sequences)).start()
    inside.wait()
    if child := os.fork():
        forked.set()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    signal.alarm(60)
    twins.check()
    assert gs.sample(ROWS, CHAT, backend=device).tolist() == gs.sample(ROWS, CHAT, **CPU).tolist()


@posix_only
def test_a_cpu_sampler_goes_on_in_a_forked_child_and_in_its_parent():
    run_isolated(use_the_cpu_after_fork)


def interrupt_repeatedly(backend):
    logits, rng = random_logits(0, 16, 2, 40), np.random.default_rng(0)
    oracle = gs.Sampler(40, **CPU)
    expected = add_all(oracle, [REMEMBERING, CHAT])
    wanted = [oracle.step(rows, expected) for rows in logits]
    sampler = gs.Sampler(40, backend=backend)
    sequences = add_all(sampler, [REMEMBERING, CHAT])

    def decode():
        for position, rows in enumerate(logits[:-1]):
            assert sampler.step(rows, sequences).tolist() == wanted[position].tolist()
            if position % 5 == 2:
                sampler.suspend()

    decode()  # compiles
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    interruptions, duration = 0, 1000
    for attempt in range(40):
        sampler.rewind(sequences, [sequence.position for sequence in sequences])
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + duration * (rng.random() if attempt else 1))
            decode()
            left, _ = signal.setitimer(signal.ITIMER_REAL, 0)
            duration = duration if attempt else duration - left
        except KeyboardInterrupt:
            interruptions += 1
        # The interrupted step happened for both rows or for neither.
        position = sequences[0].position
        assert histories(sequences) == [tokens[:position] for tokens in histories(expected)]
        assert_same(sampler.step(logits[position], sequences), wanted[position])
    assert interruptions >= 3


@posix_only
def test_ctrl_c_at_any_moment_leaves_the_sequences_whole(backend):
    run_isolated(interrupt_repeatedly, backend)


def interrupt_then_call_from_another_thread():
    sampler, rng = gs.Sampler(40, **CPU), np.random.default_rng(0)
    sequence = sampler.add(CHAT)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    for _ in range(300):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 2e-4))
            while sequence.position == 0:
                pass
    other = threading.Thread(target=sampler.memory, daemon=True)
    other.start()
    other.join(5)
    assert not other.is_alive(), "an interrupt left the sampler's lock taken"


@posix_only
def test_ctrl_c_does_not_lock_other_threads_out():
    run_isolated(interrupt_then_call_from_another_thread, timeout=60)
