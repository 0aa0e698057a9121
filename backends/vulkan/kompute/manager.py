"""The runtime on a `kp.Manager`. Our build of `kp` works, and so do an earlier one and the stock one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import compress, repeat
from operator import call
from typing import Any

import numpy as np

from ....errors import DeviceError
from ...base import Gpu
from ...kernels import signature
from ..binding import vk
from ..manager import Command, Dispatch, Manager, Source
from ..probe import PhysicalDevice
from ..promises import Promises


class KomputeManager(Manager):
    runtime = "kompute"

    def __init__(self, device: Gpu, physical: PhysicalDevice, kp: Any, adopted: Any) -> None:
        self.kp, self.has_barriers = kp, hasattr(kp, "OpMemoryBarrier")
        self._takes_chains = hasattr(kp, "chained_manager")
        place = physical.index, [physical.queue_family]
        if adopted:  # it may have enabled no extension
            promises, self.handle = Promises(), adopted
        elif self._takes_chains:
            promises = Promises.of(physical)
            chain = promises.device_chain()
            self.handle = kp.chained_manager(*place, promises.extensions(), vk.address(chain))
        else:
            promises = Promises.without_features(physical)
            self.handle = kp.Manager(*place, promises.extensions())
        super().__init__(device, physical, promises)

    def check_alive(self) -> None:
        if not self._placeholder.size():  # mapped memory went with it
            raise DeviceError(
                f"the kp.Manager of {self.device.label} was destroyed, and every sequence with it"
            )

    def _allocate(self, words: int, kind: str) -> Any:
        if kind != "mapped":
            return self.handle.tensor_t(np.zeros(words, np.uint32), getattr(self.kp.TensorTypes, kind))
        return self.kp.mapped_device_tensor(self.handle, words) if self.has_barriers else None

    def _compile(self, source: Source, cached: bytes) -> tuple[Any, bytes]:
        tensors, scalars = [self._placeholder] * source.bindings, (0,) * source.scalars
        if not self._takes_chains:
            return self._algorithm(source, tensors, (1, 1, 1), scalars), b""
        flags, chain = source.subgroups.stage_flags(), source.subgroups.stage_chain()
        algorithm, compiled = self.kp.chained_algorithm(
            self.handle, tensors, source.module, (), scalars, flags, vk.address(chain), cached
        )
        return algorithm, compiled

    def _algorithm(self, source: Source, tensors: list[Any], grid: Any, scalars: tuple[int, ...]) -> Any:
        constants = np.zeros(0, np.uint32)  # they are frozen
        return self.handle.algorithm(tensors, source.module, grid, constants, np.array(scalars, np.uint32))

    def record(self, parts: list[list[Dispatch]], wanted: Iterable[int]) -> Callable[[], object]:
        if self.has_barriers:
            self.handle.clear()
            sequences = list(map(self._sequence, self._commands(parts)))
        else:
            (dispatches,) = parts
            sequences, wanted = self._stock_sequences(dispatches), repeat(1)
        submissions = [sequence.eval for sequence in sequences]
        return lambda: list(map(call, compress(submissions, wanted)))

    def _sequence(self, commands: list[Command]) -> Any:
        kp, sequence = self.kp, self.handle.sequence()
        for waits, *dispatch in commands:
            if waits:
                sequence.record(kp.OpMemoryBarrier(False))
            sequence.record(kp.OpDispatchOn(*dispatch))
        return sequence.record(kp.OpMemoryBarrier(True))

    def _stock_sequences(self, dispatches: list[Dispatch]) -> list[Any]:
        """Its only barriers are the end of a submission and, towards the host, a tensor's copy back."""
        kp, sequences = self.kp, []
        read_back: dict[Any, None] = {}
        for dispatch in dispatches:
            launch = dispatch.launch
            source, takes = self.source(launch.kernel), signature(launch.kernel.name)
            algorithm = self._algorithm(source, self._bindings(dispatch), launch.grid, launch.scalars)
            sequences.append(self.handle.sequence().record(kp.OpAlgoDispatch(algorithm)))
            for name, tensor in zip(takes.buffers, dispatch.tensors, strict=True):
                if (
                    name in takes.writes
                    and tensor is not None
                    and tensor.tensor_type() == kp.TensorTypes.device
                ):
                    read_back[tensor] = None
        if read_back:
            sequences[-1].record(kp.OpTensorSyncLocal(list(read_back)))
        return sequences
