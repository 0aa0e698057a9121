"""Fixtures that run a test on every backend and plan.

Tests for what this machine lacks are deselected, unless GPUSAMPLE_REQUIRE (a comma-separated list) names it.
"""

import importlib.util
import os
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from failing import allocations  # noqa: F401

import gpusample as gs
from gpusample import stateless

DATA = Path(__file__).parent / "data"
GPU_TARGETS = [(backend, plan) for backend in ("vulkan", "cuda") for plan in ("select", "sort")]
# Sorting whole rows takes long on software Vulkan.
_TIERED = [
    pytest.param(each, marks=[pytest.mark.long] * (each == ("vulkan", "sort"))) for each in GPU_TARGETS
]
# With the test files that cannot be imported without them.
ENGINES = {"llama_cpp": ("test_llama_cpp",), "vllm": ("test_vllm.py", "test_vllm_start.py")}
REQUIRED = os.environ.get("GPUSAMPLE_REQUIRE", "").split(",")
if "vulkan" in REQUIRED and os.environ.get("GPUSAMPLE_VULKAN") != "direct":
    REQUIRED.append("kompute")


@cache
def lacking():
    """What some tests need and this machine does not have: backends, engines, Kompute, and a real gpu."""
    usable = [info for info in gs.devices() if info.available and info.backend != "cpu"]
    present = {info.backend for info in usable} | {"gpu" for info in usable if info.kind != "software"}
    present |= {info.runtime for info in usable}
    present |= set(filter(importlib.util.find_spec, ENGINES))
    return {"cuda", "vulkan", "kompute", "gpu", *ENGINES} - present - set(REQUIRED)


def needs_of(item):
    """Its markers, the backends among its parameters, and what its fixtures import."""
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    firsts = (value[0] if isinstance(value, tuple) and value else value for value in values)
    backends = {value for value in firsts if isinstance(value, str) and value in ("cuda", "vulkan")}
    library = {"llama_cpp"} if "llama" in item.fixturenames else set()
    return backends | library | {marker.name for marker in item.iter_markers()}


def pytest_ignore_collect(collection_path):
    return (
        any(collection_path.name.startswith(files) and name in lacking() for name, files in ENGINES.items())
        or None
    )


def pytest_collection_modifyitems(config, items):
    absent = {item for item in items if needs_of(item) & lacking()}
    config.hook.pytest_deselected(items=list(absent))
    items[:] = [item for item in items if item not in absent]


def pytest_terminal_summary(terminalreporter):
    if lacking():
        terminalreporter.write_line(
            f"Deselected the tests for what this machine lacks: {', '.join(sorted(lacking()))}"
        )


def require(backend):
    """The backend's device. Skips the test, or fails it, if there is none."""
    try:
        return gs.get_device(backend)
    except gs.BackendUnavailableError as error:
        if backend in REQUIRED:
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


@pytest.fixture(scope="session", params=[("cpu", "auto"), *_TIERED], ids="-".join)
def target(request):
    """Keyword arguments for `Sampler` and `sample`: each backend, under each plan."""
    return _options(request)


@pytest.fixture(scope="session", params=_TIERED, ids="-".join)
def gpu_target(request):
    return _options(request)


@pytest.fixture
def pretend(monkeypatch):
    """Sets a property of a device. Stateless calls keep planners, which must see it come and go."""
    stateless._runtime.cache_clear()
    yield monkeypatch.setattr
    stateless._runtime.cache_clear()


@pytest.fixture
def launched(monkeypatch):
    """The kernels that Vulkan has run, in order, each time that `list(launched)` is taken."""
    dispatches = []
    monkeypatch.setattr(require("vulkan")._manager, "submitted", dispatches)

    class Launched:
        def __iter__(self):
            return (dispatch.launch.kernel for dispatch in dispatches)

    return Launched()


@pytest.fixture(scope="session")
def real_rows():
    """64 rows of SmolLM2-135M-Instruct's logits, float16, 49,152 wide."""
    return np.load(DATA / "smollm2_logits.npy")
