"""Vulkan commands, recorded once and run many times."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from operator import call

from ...errors import DeviceError
from .manager import ALWAYS_ONE, LOOPS_WERE_CUT, NEXT_IS_DEMANDED, Dispatch, Manager


class Recording:
    """Dispatches, in order. One that is on demand gets a second submission, together with those after it."""

    def __init__(self, manager: Manager, dispatches: list[Dispatch]) -> None:
        self._manager, self._always, self._on_demand = manager, dispatches, []
        flags = [dispatch.launch.on_demand for dispatch in dispatches]
        if any(flags) and not manager.is_stock:
            split = flags.index(True)
            self._always, self._on_demand = dispatches[:split] + dispatches[split + 1 :], dispatches[split:]
        try:
            with manager.lock:
                self._submissions = self._record(dispatches)
        except RuntimeError as error:
            raise manager.failure(error) from error
        self._wanted = manager.report[ALWAYS_ONE:] if self._on_demand else [1] * len(self._submissions)

    def _record(self, dispatches: list[Dispatch]) -> list[Callable[[], object]]:
        manager = self._manager
        if not manager.is_stock:
            manager.device.compile([dispatch.launch.kernel for dispatch in dispatches])
        parts = filter(None, (self._always, self._on_demand))
        return [sequence.eval for part in parts for sequence in manager.record(part)]

    def run(self) -> None:
        manager, report = self._manager, self._manager.report
        try:
            with manager.lock:
                report[NEXT_IS_DEMANDED] = report[LOOPS_WERE_CUT] = 0
                # Each flag is read once the submission before it has ended. No Python runs in between,
                # so Ctrl-C cannot leave some rows drawn and others not.
                list(map(call, compress(self._submissions, self._wanted)))
                if manager.submitted is not None:
                    manager.submitted += self._always + self._on_demand * report[NEXT_IS_DEMANDED]
                if report[LOOPS_WERE_CUT]:
                    raise DeviceError(
                        f"{manager.device.name} ends loops after 65,535 iterations, and this call needs "
                        "more. Close its sequences, and use the cpu backend or a GPU"
                    )
        except RuntimeError as error:
            raise manager.failure(error) from error
