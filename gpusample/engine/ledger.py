"""What the host knows of a sampler's sequences and batches. It changes only through `Ledger.changes`."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from ..layout.needs import Needs, merged, needs_of
from ..limits import MAX_HISTORY
from ..rules.settings import Settings
from .changes import Changes

NO_HISTORY = np.zeros(0, np.int32)
_NEEDS = attrgetter("needs")


class Entry:
    """One sequence. While it has a `block` on a device, that holds its history, and the one here is empty."""

    __slots__ = ("block", "history", "needs", "pin", "prompt_length", "row", "seed", "settings", "stateless")

    def __init__(self, settings: Settings, seed: int | None, history: Any, prompt_length: int) -> None:
        self.settings, self.needs = settings, needs_of(settings)
        self.seed = secrets.randbits(64) if seed is None else seed
        self.history = history  # int32; replaced, never written to
        self.prompt_length = prompt_length
        self.pin: Pin | None = None  # the batch that it is in, at `row`
        self.row = 0
        self.stateless = False
        self.block: Any = None

    @classmethod
    def at_position(cls, settings: Settings, position: int) -> Entry:
        """A row of `sample`. Its position, the history's length less the prompt's, needs no tokens."""
        entry = cls(settings, settings.seed, NO_HISTORY, -position)
        entry.stateless = True
        return entry

    @property
    def longest(self) -> int:
        return self.pin.max_history if self.pin else MAX_HISTORY


class Group:
    """The sequences of one call, in row order. `placed` is for the engine to note where they lie."""

    __slots__ = ("entries", "needs", "placed")

    def __init__(self, entries: list[Entry]) -> None:
        self.entries: list[Any] = entries  # a batch's may be None
        self.needs: Needs = merged(frozenset(map(_NEEDS, entries)))
        self.placed: Any = None

    @property
    def members(self) -> list[Entry]:
        return list(filter(None, self.entries))


class Pin(Group):
    """What a `Batch` holds fixed. None is an idle row."""

    __slots__ = ("captured", "like", "max_history")

    def __init__(self, rows: int, like: list[Settings], max_history: int) -> None:
        self.entries, self.needs, self.placed = [None] * rows, merged(frozenset(map(needs_of, like))), None
        self.like, self.max_history = like, max_history
        self.captured = False  # by a graph, which may outlive every reference to the batch


@dataclass(eq=False)
class Derived:
    """What was worked out from the ledger as it stands. Every change starts a blank one."""

    last_group: Group | None = None  # loops repeat their list of sequences


class Ledger:
    def __init__(self) -> None:
        self.entries: set[Entry] = set()
        self.pins: set[Pin] = set()
        self.derived = Derived()

    def changes(self) -> Changes:
        changes = Changes()
        changes.set(self, derived=Derived())
        return changes
