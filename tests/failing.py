"""Makes a driver's calls fail."""

import importlib

import pytest

import gpusample as gs
from gpusample.backends.vulkan.binding import vk


class Fault:
    """Makes the vendor's calls fail: after `countdown` more of them, until it is set to None."""

    def __init__(self, patch, error, owner, *names):
        self.error, self.countdown = error, None
        for name in names:
            patch(owner, name, self.wrap(getattr(owner, name)))

    def fail(self):
        raise self.error()

    def wrap(self, function):
        def faulty(*arguments, **options):
            if self.countdown == 0:
                return self.fail()
            if self.countdown:
                self.countdown -= 1
            return function(*arguments, **options)

        return faulty


def failing_calls(patch, result, *names):
    """A `Fault` of the direct runtime's driver, whose functions of these names then return `result`."""
    fault, find = Fault(patch, None, None), vk.function
    fault.fail = lambda: result
    patch(vk, "function", lambda name: fault.wrap(find(name)) if name in names else find(name))
    return fault


@pytest.fixture
def allocations(gpu_backend, monkeypatch):
    if gpu_backend == "vulkan":
        manager = gs.get_device("vulkan")._manager
        monkeypatch.setattr(manager.spares, "take", lambda kind, words: None)
        if manager.runtime == "direct":
            return failing_calls(monkeypatch.setattr, vk.ERROR_OUT_OF_DEVICE_MEMORY, "AllocateMemory")
        kp = importlib.import_module("kp")
        message = "allocateMemory failed: ErrorOutOfDeviceMemory"
        fault = Fault(monkeypatch.setattr, lambda: RuntimeError(message), kp.Manager, "tensor", "tensor_t")
        monkeypatch.setattr(kp, "mapped_device_tensor", fault.wrap(kp.mapped_device_tensor))
        return fault
    cuda = importlib.import_module("cupy").cuda
    out_of_memory = 2
    fault = Fault(monkeypatch.setattr, lambda: cuda.runtime.CUDARuntimeError(out_of_memory), cuda, "Memory")
    for name in ("malloc", "hostAlloc"):
        monkeypatch.setattr(cuda.runtime, name, fault.wrap(getattr(cuda.runtime, name)))
    return fault
