"""One sampler's lock, engine and open sequences, shared by `Sampler`, `Sequence` and `Batch`."""

from __future__ import annotations

import threading

from .. import checks, dispatch
from ..backends.base import Device
from ..calls import Call, Vocabulary
from ..errors import GpuSampleError, ParameterError
from ..libraries import NUMPY, Library
from ..result import Output
from .base import Engine, Entry, Group, Pin
from .host import HostEngine

PLANS = ("auto", "sort", "select")


class Runtime:
    """Until a call needs a device, sequences wait on the host."""

    def __init__(self, vocabulary: Vocabulary, backend: str | Device | None, plan: str) -> None:
        self.vocabulary = vocabulary
        self.entries: set[Entry] = set()
        self.batches: dict[Pin, Group] = {}
        self.abandoned: list[Entry] = []  # the garbage collector adds to it, from any thread
        self.closed = False
        self.last_group: Group | None = None  # loops repeat their list of sequences
        self._lock = threading.RLock()
        self._backend = backend
        self._settled = backend is not None
        self._library: Library | None = None
        self.engine = self._engine_on(
            dispatch.get_device(backend or "cpu"), checks.choice("plan", plan, PLANS)
        )

    def locked(self) -> threading.RLock:
        """The lock itself, since Ctrl-C could leave a context manager written in Python holding it."""
        if self.engine.device.forked:  # a fork may have left the lock taken
            raise self.engine.device.fork_error()
        if self.closed:
            raise GpuSampleError("this Sampler is closed; make a new one")
        if self.abandoned:
            with self._lock:
                while self.abandoned:
                    self.release(self.abandoned.pop())
        return self._lock

    def _engine_on(self, device: Device, plan: str) -> Engine:
        if device.backend == "cpu":
            return HostEngine(device, self.vocabulary, plan)
        from .gpu import GpuEngine

        return GpuEngine(device, self.vocabulary, plan)

    def engine_for(self, library: Library = NUMPY) -> Engine:
        """The engine for logits of this library. Unless a device was named, the sequences follow them."""
        if library is self._library:
            return self.engine
        if library.backend is not None or not self._settled:
            device = dispatch.device_for(self._backend, library)
            if device is not self.engine.device:
                self._move_to(device)
        self._library, self._settled = library, True
        return self.engine

    def _move_to(self, device: Device) -> None:
        if self.batches:
            raise ParameterError(
                "logits",
                f"logits are on {device.label}, but an open batch is on {self.engine.device.label}; "
                f"make the Sampler with backend='{device.label}'",
            )
        self.engine.suspend()
        engine = self._engine_on(device, self.engine.plan)
        engine.memory_limit = self.engine.memory_limit
        self.engine.close()
        self.engine = engine

    def draw(self, call: Call, group: Group) -> Output:
        if "guidance_scale" in group.features.scoring and "unconditional" not in call.inputs:
            raise ParameterError(
                "guidance_scale", "a guidance_scale other than 1 needs the `unconditional` logits"
            )
        return self.engine_for(call.inputs["logits"].library).draw(call, group)

    def edit(self, call: Call, group: Group) -> None:
        """Tokens or counts on the host do not open a device."""
        given = call.inputs["tokens"]
        (self.engine if given.address is None else self.engine_for(given.library)).edit(call, group)

    def changed(self, entry: Entry) -> None:
        """Call after changing an entry's parameters."""
        self.last_group = None
        self.engine.changed()
        for group in self.batches.values():
            if entry in group.members:
                self.engine.pin(group)

    def release(self, entry: Entry) -> None:
        if entry not in self.entries:
            return
        self.last_group = None
        for pin, group in self.batches.items():
            if entry in group.members:
                self.batches[pin] = Group([None if other is entry else other for other in group.entries], pin)
                self.engine.pin(self.batches[pin])
        self.entries.remove(entry)
        self.engine.release(entry)

    def close(self) -> None:
        if self.engine.device.forked:
            return
        with self._lock:
            if not self.closed:
                self.closed, self.last_group = True, None
                self.entries.clear()
                self.batches.clear()
                self.engine.close()
