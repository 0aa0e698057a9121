"""Picks the backend, and keeps one handle per device per process."""

from __future__ import annotations

import logging
import os
import platform
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.base import Device, DeviceInfo
from ..backends.registry import GPU_BACKENDS, backend_module
from ..errors import BackendUnavailableError, ParameterError
from ..inputs.array_libraries import Library
from . import selftest

_PREFERENCE = ("discrete", "integrated", "virtual", "other", "software")

_lock = threading.RLock()
_handles: dict[tuple[str, int], Device] = {}
_chosen: dict[str, Device] = {}  # what a name without an index, or no name, has come to mean
_inherited: set[str] = set()  # backends whose driver a parent process had started


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for key in [key for key in _handles if key[0] != "cpu"]:
        _handles.pop(key).abandon()
        _inherited.add(key[0])
    _chosen.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _listing(backend: str) -> list[DeviceInfo]:
    """A backend's devices, best first, none of them opened."""
    if backend == "cpu":
        return [
            DeviceInfo("cpu", 0, platform.processor() or platform.machine(), "cpu", f"NumPy {np.__version__}")
        ]
    if backend in _inherited:  # the driver would wait for, or crash on, threads that the fork left behind
        raise BackendUnavailableError(
            f"{backend} was opened before this process forked; start processes with the 'spawn' method"
        )
    found: list[DeviceInfo] = backend_module(backend).list_devices()
    return sorted(found, key=lambda info: _PREFERENCE.index(info.kind))


def _open(info: DeviceInfo, manager: Any = None) -> Device:
    key = info.backend, info.index
    if key not in _handles:
        if info.backend == "cpu":
            _handles[key] = Device(info)
        else:
            module = backend_module(info.backend)
            device = module.open_device(info) if manager is None else module.open_device(info, manager)
            selftest.prove(device)
            _handles[key] = device
    return _handles[key]


def _first_that_opens(candidates: list[DeviceInfo]) -> Device:
    reasons = []
    for info in candidates:
        try:
            return _open(info)
        except BackendUnavailableError as error:
            reasons.append(str(error))
    raise BackendUnavailableError("; ".join(reasons))


def _named(name: str, source: str) -> Device:
    backend, colon, index = name.partition(":")
    if backend not in (*GPU_BACKENDS, "cpu") or (colon and not index.isdecimal()):
        raise ParameterError(
            "backend", f"{source} must be cuda, vulkan or cpu, with an optional :index, not {name!r}"
        )
    listing = _listing(backend)
    candidates = [info for info in listing if not colon or info.index == int(index)]
    if not candidates:
        known = ", ".join(f"{backend}:{info.index} ({info.name})" for info in listing)
        raise BackendUnavailableError(f"there is no device {name}; this machine has {known}")
    return _first_that_opens(candidates)


def _best() -> Device:
    for backend in GPU_BACKENDS:
        hardware: list[DeviceInfo] = []
        try:
            hardware = [info for info in _listing(backend) if info.kind != "software"]
            return _first_that_opens(hardware)
        except BackendUnavailableError as error:
            if hardware:
                logging.getLogger("gpusample").warning("Passing over %s: %s", backend, error)
    return _named("cpu", "backend")


def _adopt(backend: str | Device | None, manager: Any) -> Device:
    if backend is not None and not (isinstance(backend, str) and backend.startswith("vulkan")):
        raise ParameterError("manager", f"manager is a kp.Manager, which is for Vulkan, not for {backend!r}")
    if not hasattr(manager, "get_device_properties"):
        raise ParameterError("manager", f"manager must be a kp.Manager, not {type(manager).__name__}")
    name = manager.get_device_properties()["device_name"]
    matches = [info for info in _listing("vulkan") if info.name == name]
    matches = [info for info in matches if backend in (None, "vulkan", f"vulkan:{info.index}")]
    if not matches:
        raise ParameterError("manager", f"manager runs on {name}, which is not {backend}")
    device = _open(matches[0], manager)
    if getattr(device, "manager", None) is not manager:
        message = (
            f"{device.label} is already open with another manager; adopt yours before any other Vulkan call"
        )
        raise ParameterError("manager", message)
    _chosen["vulkan"] = device
    return device


def get_device(backend: str | Device | None = None, *, manager: Any = None) -> Any:
    """The process's one handle for a device. `manager` adopts an application's `kp.Manager` as that handle.

    With no `backend`: GPUSAMPLE_BACKEND, or the first that works of CUDA, hardware Vulkan and the CPU.
    """
    if manager is not None:
        with _lock:
            return _adopt(backend, manager)
    if isinstance(backend, Device):
        if backend.forked:
            raise backend.fork_error()
        return backend
    if backend is not None and not (isinstance(backend, str) and backend):
        raise ParameterError(
            "backend", f"backend must be a name or a handle from get_device, not {backend!r}"
        )
    name = backend or os.environ.get("GPUSAMPLE_BACKEND", "")
    with _lock:
        if name not in _chosen:
            _chosen[name] = _named(name, "backend" if backend else "GPUSAMPLE_BACKEND") if name else _best()
        return _chosen[name]


def device_for(backend: str | Device | None, library: Library) -> Device:
    """The device for logits of this library: where they live, unless `backend` says otherwise."""
    home = library.backend
    follows = backend is None or (isinstance(backend, str) and backend == "cuda" and isinstance(home, str))
    device: Device = get_device(home if follows and home is not None else backend)
    return device


def devices() -> list[DeviceInfo]:
    """Every device, opened and tested. One that cannot run, or a backend without any, has a `reason`."""
    with _lock:
        return list(_tried())


def _tried() -> Iterator[DeviceInfo]:
    for backend in (*GPU_BACKENDS, "cpu"):
        try:
            listing = _listing(backend)
        except BackendUnavailableError as error:
            yield DeviceInfo(backend, 0, "", "", "", reason=str(error))
            continue
        for info in listing:
            try:
                yield _open(info).info
            except BackendUnavailableError as error:
                yield DeviceInfo(backend, info.index, info.name, info.kind, info.driver, str(error))
