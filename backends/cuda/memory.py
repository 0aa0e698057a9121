"""Memory that comes straight from the CUDA driver and goes straight back, not to a pool."""

from __future__ import annotations

import ctypes
import sys
import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from ...errors import DeviceError
from ..queue import transfer_size
from .context import Context

PENDING = -2  # no token, status, count, rank or logprob
MIRROR_WORDS = 1 << 12
_PORTABLE_AND_MAPPED = 3
_WORDS = ctypes.POINTER(ctypes.c_int32)


class Allocation:
    """Device memory, or with `host` pinned memory that kernels can reach. Freeing waits for the device."""

    def __init__(self, context: Context, words: int, host: bool = False) -> None:
        self._context, self._host, self.address = context, host, 0
        runtime = context.runtime
        with context.active():
            self.address = (
                runtime.hostAlloc(4 * words, _PORTABLE_AND_MAPPED) if host else runtime.malloc(4 * words)
            )
        self.words: Any = np.ctypeslib.as_array(ctypes.cast(self.address, _WORDS), (words,)) if host else None

    _exiting = staticmethod(sys.is_finalizing)  # at exit this module's names may be gone

    def __del__(self) -> None:
        context = self._context
        if self.address and not context.device.forked and not self._exiting():
            with suppress(DeviceError), context.active():  # a lost device has nothing left to free
                (context.runtime.freeHost if self._host else context.runtime.free)(self.address)


class Mirror:
    """Host memory into which many results are copied. It is in use while referenced."""

    __slots__ = ("__weakref__", "address", "size", "used", "view")

    def __init__(self, allocation: Allocation, used: list[int]) -> None:
        allocation.words[:] = PENDING
        self.address, self.size, self.used = allocation.address, len(allocation.words), used
        self.view = memoryview(allocation.words).cast("B").cast("i")


class MirrorPool:
    """A device's mirrors. One is used again once nobody refers to it and the GPU has written all of it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._lent: list[tuple[Allocation, weakref.ref[Mirror], list[int]]] = []

    def take(self, words: int) -> Mirror:
        with self._lock:
            allocation = self._reclaim(words) or Allocation(
                self._context, transfer_size(words, MIRROR_WORDS, 2 * words + MIRROR_WORDS), host=True
            )
            mirror = Mirror(allocation, [0])
            self._lent.append((allocation, weakref.ref(mirror), mirror.used))
            return mirror

    def _reclaim(self, words: int) -> Allocation | None:
        for index, (allocation, lease, used) in enumerate(self._lent):
            if (
                lease() is None
                and len(allocation.words) >= words
                and PENDING not in allocation.words[: used[0]]
            ):
                del self._lent[index]
                return allocation
        return None
