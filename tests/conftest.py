"""Fixtures that run a test on every backend and plan.

A backend that is missing is skipped, unless GPUSAMPLE_REQUIRE (a comma-separated list) names it.
"""

import os
from pathlib import Path

import numpy as np
import pytest

import gpusample as gs
from gpusample import stateless

DATA = Path(__file__).parent / "data"
GPU_TARGETS = [(backend, plan) for backend in ("vulkan", "cuda") for plan in ("select", "sort")]


def require(backend):
    """The backend's device. Skips the test, or fails it, if there is none."""
    try:
        return gs.get_device(backend)
    except gs.BackendUnavailableError as error:
        if backend in os.environ.get("GPUSAMPLE_REQUIRE", "").split(","):
            pytest.fail(f"{backend} is required: {error}")
        pytest.skip(str(error))


def _options(request):
    backend, plan = request.param
    require(backend)
    return {"backend": backend, "plan": plan}


@pytest.fixture(scope="session", params=["cpu", "vulkan", "cuda"])
def backend(request):
    require(request.param)
    return request.param


@pytest.fixture(scope="session", params=["vulkan", "cuda"])
def gpu_backend(request):
    require(request.param)
    return request.param


@pytest.fixture(scope="session", params=[("cpu", "auto"), *GPU_TARGETS], ids="-".join)
def target(request):
    """Keyword arguments for `Sampler` and `sample`: each backend, under each plan."""
    return _options(request)


@pytest.fixture(scope="session", params=GPU_TARGETS, ids="-".join)
def gpu_target(request):
    return _options(request)


@pytest.fixture
def pretend(monkeypatch):
    """Sets a property of a device. Stateless calls keep planners, which must see it come and go."""
    stateless._runtime.cache_clear()
    yield monkeypatch.setattr
    stateless._runtime.cache_clear()


@pytest.fixture(scope="session")
def real_rows():
    """64 rows of SmolLM2-135M-Instruct's logits, float16, 49,152 wide."""
    return np.load(DATA / "smollm2_logits.npy")
