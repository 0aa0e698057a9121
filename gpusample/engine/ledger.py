"""What the host knows of a sampler's sequences and batches. It changes only through `Ledger.changes`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np

from ..layout.needs import Needs, merged, needs_of
from ..limits import MAX_HISTORY
from ..rules.history import History
from ..rules.settings import Settings
from .changes import Changes

NO_HISTORY = History(np.zeros(0, np.int32))
_NEEDS = attrgetter("needs")


def _or_random(seed: int | None) -> int:
    return int.from_bytes(os.urandom(8)) if seed is None else seed


class Entry:
    """One sequence. While it has a `block` on a device, that holds its history, and the one here is empty."""

    __slots__ = ("block", "history", "needs", "pin", "prompt_length", "row", "seed", "settings", "stateless")

    def __init__(self, settings: Settings, seed: int | None, history: History, prompt_length: int) -> None:
        self.settings, self.needs = settings, needs_of(settings)
        self.seed = _or_random(seed)
        self.history = history
        self.prompt_length = prompt_length
        self.pin: Pin | None = None  # the batch that it is in, at `row`
        self.row = 0
        self.stateless = False
        self.block: Any = None

    def stand_at(self, settings: Settings, position: int) -> None:
        """Makes it a row of `sample`. A position is the history's length less the prompt's: no tokens."""
        if self.block:
            self.block.settings = None
        self.settings, self.needs, self.seed = settings, needs_of(settings), _or_random(settings.seed)
        self.prompt_length, self.stateless = -position, True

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
        changes.call(setattr, self, "derived", Derived())
        return changes
