"""What a backend's device provides."""

from __future__ import annotations

import logging
import os
import time
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import DeviceError
from .kernels import Kernel
from .queue import Queue

_LOG = logging.getLogger("gpusample")
_MOST_COMPILERS = 8  # more mostly get in each other's way
_PROGRESS_SECONDS = 1.0  # loading from the driver's cache takes less


@dataclass(frozen=True)
class DeviceInfo:
    """One line of `devices()`."""

    backend: str
    index: int
    name: str
    kind: str  # discrete, integrated, virtual, software, other or cpu
    driver: str
    reason: str | None = None  # why it cannot run, and what to do about that
    runtime: str | None = None  # of an open Vulkan device: kompute or direct

    @property
    def available(self) -> bool:
        return self.reason is None

    @property
    def label(self) -> str:
        """What to pass as `backend`."""
        return f"{self.backend}:{self.index}"


class Device:
    """The process's one handle for a device."""

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.backend, self.name, self.label = info.backend, info.name, info.label
        self.forked = False

    def abandon(self) -> None:
        """Called in a forked child, which must not touch its parent's driver state."""
        self.forked = True

    def fork_error(self) -> DeviceError:
        return DeviceError(
            f"{self.label} was opened before this process forked; start processes with the 'spawn' method"
        )

    def __repr__(self) -> str:
        return f"<gpusample device {self.label}: {self.name}>"


class Limits(NamedTuple):
    workgroup: int
    shared_bytes: int
    groups: int  # per axis
    buffer_bytes: int


SMALLEST_LIMITS = Limits(workgroup=256, shared_bytes=16 << 10, groups=65_535, buffer_bytes=128 << 20)


class Gpu(Device, ABC):
    limits: Limits
    multiprocessors = 0  # unknown
    overlaps_launches = False  # a kernel may start while the one before it runs, and await it halfway
    launches_beside = False  # launches that do not depend on each other may run together, without that

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        self._compiled: dict[Kernel, Any] = {}

    @abstractmethod
    def queue(self) -> Queue: ...

    def compile(self, kernels: list[Kernel]) -> None:
        """Compiles ahead what `Queue.load` would otherwise compile on first use."""
        missing = [kernel for kernel in dict.fromkeys(kernels) if kernel not in self._compiled]
        if not missing:
            return
        started, pool = time.monotonic(), ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_COMPILERS))
        try:
            jobs = [pool.submit(self._build_once, kernel) for kernel in missing]
            while pending := wait(jobs, _PROGRESS_SECONDS).not_done:
                done, seconds = len(jobs) - len(pending), time.monotonic() - started
                _LOG.info(
                    "Compiling kernels for %s: %d of %d after %.0f s", self.label, done, len(jobs), seconds
                )
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)

    def compiled(self, kernel: Kernel) -> Any:
        return self._compiled[kernel]

    def _build_once(self, kernel: Kernel) -> None:
        started = time.monotonic()
        self._compiled.setdefault(kernel, self._build(kernel))  # another thread's may be in use already
        _LOG.debug("Compiled %s for %s in %.2f s", kernel, self.label, time.monotonic() - started)

    @abstractmethod
    def _build(self, kernel: Kernel) -> Any:
        """Runs in several threads at once."""
