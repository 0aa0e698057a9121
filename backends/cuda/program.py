"""Launches whose arguments are built once; a call only fills in the addresses and the stream."""

from __future__ import annotations

import ctypes
import struct
from ctypes import c_int, c_uint, c_void_p
from functools import partial
from itertools import accumulate, starmap
from typing import Any

from ..kernels import TABLE_WORDS, Launch, signature
from .context import Context

_PROGRAMMATIC_STREAM_SERIALIZATION = 6


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


_MAY_OVERLAP = _Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (c_int * 16)(1))


def _handle_formats(launches: list[Launch]) -> list[str]:
    """For each slot: an address, or a table's address and words."""
    formats = ["Q"] * (1 + max(slot for launch in launches for slot in launch.slots))
    for launch in launches:
        takes = signature(launch.kernel.name)
        for name in takes.tables:
            formats[launch.slots[takes.buffers.index(name)]] = f"{8 + 4 * TABLE_WORDS}s"
    return formats


class CudaProgram:
    def __init__(self, context: Context, stream: list[Any], launches: list[Launch]) -> None:
        """The first member of `stream` is the queue's stream at the time of a call."""
        self._context, self._stream, self._configured_stream = context, stream, 0
        formats = _handle_formats(launches)
        self._count, packing = len(formats), struct.Struct("".join(formats))
        self._handles = (ctypes.c_uint64 * (packing.size // 8))()
        self._pack = partial(packing.pack_into, self._handles, 0)
        self._configs, self._arguments, self._scalars = [], [], []
        device = context.device
        starts = list(accumulate(map(struct.calcsize, formats), initial=ctypes.addressof(self._handles)))
        for launch in launches:
            block = launch.kernel.workgroup_size, 1, 1
            config = _Config(
                launch.grid, block, 0, None, ctypes.addressof(_MAY_OVERLAP), device.overlaps_launches
            )
            scalars = (c_uint * len(launch.scalars))(*launch.scalars)
            places = [*(starts[slot] for slot in launch.slots), ctypes.addressof(scalars)]
            function = c_void_p(device.compiled(launch.kernel)[1])
            self._configs.append(config)
            self._scalars.append(scalars)
            self._arguments.append((ctypes.byref(config), function, (c_void_p * len(places))(*places), None))

    def __call__(self, handles: list[Any]) -> None:
        context, stream = self._context, self._stream[0]
        if context.driver.ctxGetCurrent() != context.handle:
            with context.active():
                return self(handles)
        self._pack(*handles[: self._count])
        if stream != self._configured_stream:
            self._configured_stream = -1
            for config in self._configs:
                config.stream = stream
            self._configured_stream = stream
        # No Python runs between the launches, so Ctrl-C cannot land there.
        if status := next(filter(None, starmap(context.library.cuLaunchKernelEx, self._arguments)), 0):
            raise context.failure(context.driver.CUDADriverError(status))
        return None
