"""Vulkan commands, recorded once and run many times."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from .base import Launch

if TYPE_CHECKING:
    from .vulkan import VulkanDevice


class Dispatch(NamedTuple):
    launch: Launch
    tensors: list[Any]  # one for each of the BUFFERS that Vulkan has; None where unused


class Recording:
    """Dispatches, each after the one before. A stock Kompute then copies `read_back` to the host."""

    def __init__(
        self, device: VulkanDevice, dispatches: Iterable[Dispatch] = (), read_back: Iterable[Any] = ()
    ) -> None:
        self.dispatches, self._read_back = list(dispatches), list(read_back)
        self._device = weakref.proxy(device)
        self._lock, self._counts_loops = device.lock, device.counts_loops
        self._sequences: list[Any] = []

    def run(self) -> None:
        try:
            with self._lock:
                if not self._sequences:
                    self._sequences = self._device.record(self.dispatches, self._read_back)
                for sequence in self._sequences:
                    sequence.eval()
                if self._counts_loops:
                    self._device.check_loops()
        except RuntimeError as error:
            raise self._device.failure(error) from error
