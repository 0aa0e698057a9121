"""What the host's and the devices' engines have in common."""

from __future__ import annotations

from dataclasses import dataclass

from ..backends.base import Device
from ..backends.results import Output
from ..inputs.array_libraries import Library
from ..inputs.calls import Call, TokenRange
from ..rules.history import History
from ..rules.settings import Settings
from .changes import Changes
from .ledger import Entry, Group, Ledger, Pin


@dataclass(frozen=True)
class Memory:
    """Bytes that a sampler holds. `state`, `scratch` and their `total` are on the device."""

    state: int
    scratch: int
    total: int
    host: int


class Engine:
    """Runs one sampler's calls on one device. Its caller holds the sampler's lock.

    A method that takes `changes` only prepares: it adds its share of a change that the caller then commits.
    The defaults are those of an engine that keeps everything on the host.
    """

    memory_limit: int | None = None

    def __init__(self, device: Device, vocabulary: TokenRange, plan: str, ledger: Ledger) -> None:
        self.device, self.vocabulary, self.plan, self.ledger = device, vocabulary, plan, ledger

    def draw(self, call: Call, group: Group) -> Output:
        """Runs a step, a verification or a scoring."""
        raise NotImplementedError

    def draft(self, call: Call, group: Group, library: Library) -> Output:
        """Proposes tokens, as an array of that library."""
        raise NotImplementedError

    def edit(self, call: Call, group: Group) -> None:
        """Accepts or rewinds."""
        raise NotImplementedError

    def lengths(self, entries: list[Entry]) -> list[int]:
        return [len(entry.history) for entry in entries]

    def history(self, entry: Entry) -> History:
        return entry.history

    def may_overflow(self, entries: list[Entry], room: int) -> bool:
        """Whether `room` more tokens might not fit in some history. This does not wait."""
        return True

    def memory(self) -> Memory:
        return Memory(0, 0, 0, 0)

    def device_bytes(self) -> int:
        return 0

    def release(self, changes: Changes, entries: list[Entry]) -> None:
        """For sequences that close."""

    def update(
        self, changes: Changes, entry: Entry, settings: Settings, seed: int, history: History | None
    ) -> None:
        """For a sequence that gets other settings, and perhaps another history."""
        if history is not None:
            changes.set(entry, history=history)

    def open_batch(self, changes: Changes, pin: Pin) -> None:
        """For a new batch, whose rows are idle."""

    def assign(self, changes: Changes, pin: Pin, entries: list[Entry | None]) -> None:
        """For a batch that gets these rows."""

    def close_batch(self, changes: Changes, pin: Pin) -> None:
        """For a batch that closes."""

    def settle(self) -> None:
        """Tells the device what was committed, since a graph's replay runs no Python. It can be repeated."""

    def limit_state(self, most_bytes: int) -> None:
        """Sequences that need more than this take turns on the device. Call it before any is placed."""

    def warm_up(self) -> None:
        """Compiles the kernels."""

    def trim(self) -> None:
        """Returns scratch memory to the driver."""

    def suspend(self) -> None:
        """Moves every history to the host and returns all memory to the driver."""

    def close(self, changes: Changes) -> None:
        """For a sampler that closes: returns all memory, without saving the histories."""
