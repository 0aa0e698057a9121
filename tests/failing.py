"""Makes a driver's calls fail."""

import importlib

import pytest

import gpusample as gs


class Fault:
    """Makes the vendor's calls fail: after `countdown` more of them, until it is set to None."""

    def __init__(self, patch, error, owner, *names):
        self.error, self.countdown = error, None
        for name in names:
            patch(owner, name, self.wrap(getattr(owner, name)))

    def wrap(self, function):
        def faulty(*arguments, **options):
            if self.countdown == 0:
                raise self.error()
            if self.countdown:
                self.countdown -= 1
            return function(*arguments, **options)

        return faulty


@pytest.fixture
def allocations(gpu_backend, monkeypatch):
    if gpu_backend == "vulkan":
        spares = gs.get_device("vulkan")._manager.spares
        monkeypatch.setattr(spares, "take", lambda kind, words: None)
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
