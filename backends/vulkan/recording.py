"""Vulkan commands, recorded once and run many times."""

from __future__ import annotations

from ...errors import DeviceError
from .manager import ALWAYS_ONE, LOOPS_WERE_CUT, NEXT_IS_DEMANDED, Dispatch, Manager


class Recording:
    """Dispatches, in order. One that is on demand gets a second submission, together with those after it."""

    def __init__(self, manager: Manager, dispatches: list[Dispatch]) -> None:
        self._manager, self._always, self._on_demand = manager, dispatches, []
        flags = [dispatch.launch.on_demand for dispatch in dispatches]
        if any(flags) and manager.has_barriers:
            split = flags.index(True)
            self._always, self._on_demand = dispatches[:split] + dispatches[split + 1 :], dispatches[split:]
        parts = [part for part in (self._always, self._on_demand) if part]
        try:
            with manager.lock:  # each flag is read once the submission before it has ended
                self._submit = manager.record(parts, manager.report[ALWAYS_ONE:])
        except RuntimeError as error:
            raise manager.failure(error) from error

    def run(self) -> None:
        manager, report = self._manager, self._manager.report
        try:
            with manager.lock:
                report[NEXT_IS_DEMANDED] = report[LOOPS_WERE_CUT] = 0
                self._submit()
                if manager.submitted is not None:
                    manager.submitted += self._always + self._on_demand * report[NEXT_IS_DEMANDED]
                if report[LOOPS_WERE_CUT]:
                    raise DeviceError(
                        f"{manager.device.name} ends loops after 65,535 iterations, and this call needs "
                        "more. Close its sequences, and use the cpu backend or a GPU"
                    )
        except RuntimeError as error:
            raise manager.failure(error) from error
