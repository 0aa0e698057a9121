"""One sampler's lock, ledger and engine, shared by `Sampler`, `Sequence` and `Batch`."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ..backends.base import Device
from ..backends.results import Output
from ..errors import DeviceError, GpuSampleError, ParameterError
from ..inputs import values
from ..inputs.array_libraries import NUMPY, Library
from ..inputs.calls import Call, TokenRange
from ..layout.needs import check_within, needs_of
from ..rules.history import History
from ..rules.recipe import recipe_of
from ..rules.settings import Settings
from . import dispatch
from .base import Engine
from .changes import Changes
from .gpu import GpuEngine
from .host import HostEngine
from .ledger import Entry, Group, Ledger, Pin

PLANS = ("auto", "sort", "select")

_Result = TypeVar("_Result")
_RUNTIMES: weakref.WeakSet[Runtime] = weakref.WeakSet()


def _after_fork() -> None:
    """A thread that held a lock is gone. Its call left nothing half done."""
    for runtime in _RUNTIMES:
        runtime.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Runtime:
    """Until a call needs a device, sequences wait on the host.

    A call takes `lock` itself, since Ctrl-C could leave a context manager written in Python holding it.
    Then it calls `enter`.
    """

    def __init__(self, vocabulary: TokenRange, backend: str | Device | None, plan: str) -> None:
        self.vocabulary, self.ledger, self.lock = vocabulary, Ledger(), threading.RLock()
        self.abandoned: deque[Entry | Pin] = deque()  # the garbage collector adds to it, from any thread
        self.closed = False
        self._backend, self._chosen = backend, backend is not None
        self._library: Library | None = None
        self._logits_library = NUMPY
        plan = values.choice("plan", plan, PLANS)
        self.engine = self._engine_on(dispatch.get_device("cpu" if backend is None else backend), plan)
        _RUNTIMES.add(self)

    @property
    def usable(self) -> bool:
        return not (self.closed or self.engine.device.forked)

    def enter(self, tidy: bool = True) -> Engine:
        """`tidy` frees what was dropped, which a call that a graph may capture must not do."""
        if self.engine.device.forked:
            raise self.engine.device.fork_error()
        if self.closed:
            raise GpuSampleError("this Sampler is closed; make a new one")
        while self.abandoned and tidy:
            dropped = self.abandoned[0]
            if isinstance(dropped, Pin):
                self.close_batch(dropped)
            else:
                self.release(dropped)
            self.abandoned.popleft()
        return self.engine

    def settled(self, work: Callable[..., _Result], *arguments: Any) -> _Result:
        """Runs work that may commit changes. However it ends, a graph's next replay sees them."""
        try:
            result = work(*arguments)
            self._settle()
        except BaseException:
            self._settle()
            raise
        return result

    def engine_for(self, library: Library = NUMPY) -> Engine:
        """The engine for logits of this library. Unless a device was named, the sequences follow them."""
        if library is self._library:
            return self.engine
        changes, engine = self.ledger.changes(), self.engine
        if library.backend is not None or not self._chosen:
            device = dispatch.device_for(self._backend, library)
            if device is not engine.device:
                engine = self._moved_to(device)
        changes.set(self, engine=engine, _library=library, _chosen=True)
        changes.commit()
        return engine

    def draw(self, call: Call, group: Group) -> Output:
        if "guidance_scale" in group.needs.scoring and "unconditional" not in call.inputs:
            raise ParameterError(
                "guidance_scale", "a guidance_scale other than 1 needs the `unconditional` logits"
            )
        self._logits_library = library = call.inputs["logits"].library
        engine = self.engine if library is self._library else self._engine_for_group(library, group)
        return self.settled(engine.draw, call, group)

    def draft(self, call: Call, group: Group) -> Output:
        """Answers in the library of the latest logits."""
        return self.settled(self.engine.draft, call, group, self._logits_library)

    def edit(self, call: Call, group: Group) -> None:
        """Tokens or counts on the host do not open a device."""
        given = call.inputs["tokens"]
        engine = self.engine if given.address is None else self._engine_for_group(given.library, group)
        self.settled(engine.edit, call, group)

    def update(self, entry: Entry, settings: Settings) -> None:
        seed, changes = entry.seed if settings.seed is None else settings.seed, self.ledger.changes()
        if entry.pin:
            check_within(needs_of(settings), entry.pin.needs)
        changes.set(entry, settings=settings, needs=needs_of(settings), seed=seed)
        history = None
        if (
            recipe_of(settings).running is not recipe_of(entry.settings).running
        ):  # the old values mean nothing
            history = History(self.engine.history(entry).tokens)
        self._commit(changes, self.engine.update, entry, settings, seed, history)

    def release(self, *closing: Entry) -> None:
        entries, changes = [entry for entry in closing if entry in self.ledger.entries], self.ledger.changes()
        changes.call(self.ledger.entries.difference_update, entries)
        for entry in entries:
            if entry.pin:
                changes.call(entry.pin.entries.__setitem__, entry.row, None)
                changes.set(entry, pin=None)
        self._commit(changes, self.engine.release, entries)

    def open_batch(self, pin: Pin) -> None:
        engine, changes = self.engine_for(), self.ledger.changes()
        changes.call(self.ledger.pins.add, pin)
        self._commit(changes, engine.open_batch, pin)

    def assign(self, changes: Changes, pin: Pin, entries: list[Entry | None]) -> None:
        joining = [entry for entry in entries if entry and entry.pin is not pin]
        for entry in joining:
            if entry.pin:
                raise ParameterError(
                    "sequences", "one of the sequences is in another batch; take it out first"
                )
            check_within(entry.needs, pin.needs)
        longest = max(self.engine.lengths(joining), default=0)
        if longest > pin.max_history:
            message = f"a history of {longest} tokens is above the batch's max_history of {pin.max_history}"
            raise ParameterError("max_history", message)
        _seat(changes, pin, entries)
        self._commit(changes, self.engine.assign, pin, entries)

    def close_batch(self, pin: Pin) -> None:
        if pin in self.ledger.pins:
            changes = self.ledger.changes()
            changes.call(self.ledger.pins.remove, pin)
            _seat(changes, pin, [])
            self._commit(changes, self.engine.close_batch, pin)

    def close(self) -> None:
        with self.lock:
            if self.usable:
                changes = self.ledger.changes()
                changes.set(self, closed=True)
                changes.set(self.ledger, entries=set(), pins=set())
                self._commit(changes, self.engine.close)

    def _commit(self, changes: Changes, prepare: Callable[..., None], *arguments: Any) -> None:
        """Has the engine add its share to the changes, and commits them."""
        self.settled(lambda: (prepare(changes, *arguments), changes.commit()))  # type: ignore[func-returns-value]

    def _settle(self) -> None:
        try:
            self.engine.settle()
        except DeviceError:
            return  # the next call that needs the device tries again, and reports it

    def _engine_on(self, device: Device, plan: str) -> Engine:
        kind = HostEngine if device.backend == "cpu" else GpuEngine
        return kind(device, self.vocabulary, plan, self.ledger)

    def _engine_for_group(self, library: Library, group: Group) -> Engine:
        derived, engine = self.ledger.derived, self.engine_for(library)
        if self.ledger.derived is not derived:
            group.placed = None
        return engine

    def _moved_to(self, device: Device) -> Engine:
        if self.ledger.pins:
            raise ParameterError(
                "logits",
                f"logits are on {device.label}, but an open batch is on {self.engine.device.label}; "
                f"make the Sampler with backend='{device.label}'",
            )
        self.engine.suspend()
        engine = self._engine_on(device, self.engine.plan)
        engine.memory_limit = self.engine.memory_limit
        return engine


def _seat(changes: Changes, pin: Pin, entries: list[Entry | None]) -> None:
    for entry in pin.members:
        changes.set(entry, pin=None)
    for row, seated in enumerate(entries):
        if seated:
            changes.set(seated, pin=pin, row=row)
    changes.set(pin, entries=entries)
