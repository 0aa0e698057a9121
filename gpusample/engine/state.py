"""The device buffer that holds every resident sequence's block.

A sequence is placed when a call first needs it, and placed again when it outgrows its block or its settings
change. The host never needs its length for that, only an upper bound.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..backends.queue import Buffer, Queue
from ..inputs.calls import TokenRange
from ..layout.blocks import Layout, layout_of, pack
from ..layout.records import FIELDS, RECORD_WORDS
from ..layout.sizes import power_of_two, round_up
from ..limits import MAX_HISTORY
from ..rules.recipe import recipe_of
from ..rules.settings import Settings
from .changes import Changes
from .ledger import NO_HISTORY, Entry, Pin

IDLE_BLOCK = 0  # a record of zeros
_LEAST_CAPACITY = 128
_LARGEST_GAP = 1 << 12  # uploading this many unused words costs less than another upload


@dataclass(eq=False, slots=True)
class Meter:
    """The most tokens that calls added to some blocks. They share it, so a step costs nothing per row."""

    tokens: int = 0


@dataclass(eq=False, slots=True)
class Block:
    at: int
    layout: Layout
    settings: Settings
    seed: int
    base: int
    meter: Meter = field(default_factory=Meter)

    @property
    def bound(self) -> int:
        """The history is no longer than this."""
        return min(self.base + self.meter.tokens, self.layout.capacity)


class Wish(NamedTuple):
    """The block that an entry is to get. `history` is None if it stays as it is."""

    entry: Entry
    settings: Settings
    seed: int
    pin: Pin | None
    layout: Layout
    history: Any = None


def size_class(layout: Layout) -> int:
    """Blocks come in few sizes, so that a freed one soon finds a use."""
    return round_up(layout.words, max(32, power_of_two(layout.words) // 8))


def length_bound(entry: Entry) -> int:
    return int(entry.block.bound) if entry.block else len(entry.history)


def wish_for(vocabulary: TokenRange, entry: Entry, room: int = 0, **instead: Any) -> Wish:
    """What the entry needs in order to take `room` more tokens, as it is or with other fields of a Wish."""
    settings, pin = instead.get("settings", entry.settings), instead.get("pin", entry.pin)
    if pin:
        capacity = pin.max_history
    else:
        capacity = min(power_of_two(max(length_bound(entry) + room, _LEAST_CAPACITY)), MAX_HISTORY)
    layout = layout_of(settings, vocabulary, 4 if entry.stateless else capacity)
    return Wish(entry, settings, instead.get("seed", entry.seed), pin, layout, instead.get("history"))


def is_placed(entry: Entry, room: int, pin: Pin | None) -> bool:
    """Whether its block will do, in that batch or in none."""
    block = entry.block
    if block is None or block.settings is not entry.settings or block.seed != entry.seed:
        return False
    capacity = block.layout.capacity
    return bool(capacity == pin.max_history if pin else capacity >= min(block.bound + room, MAX_HISTORY))


class State:
    """A buffer and the blocks in it. Nothing here changes but through `changes`."""

    def __init__(self, queue: Queue, vocabulary: TokenRange) -> None:
        self._queue, self._vocabulary = queue, vocabulary
        self.buffer: Buffer | None = None
        self.resident: set[Entry] = set()
        self._top = RECORD_WORDS
        self._free: dict[int, list[int]] = {}

    @property
    def words(self) -> int:
        return self.buffer.words if self.buffer else 0

    def _space(self) -> tuple[int, dict[int, list[int]]]:
        return (self._top, self._free) if self.resident else (RECORD_WORDS, {})

    def words_needed(self, wishes: Iterable[Wish]) -> int:
        """How large the buffer must be to take these blocks as well."""
        top, free = self._space()
        sizes = Counter(size_class(wish.layout) for wish in wishes)
        return top + sum(size * max(count - len(free.get(size, ())), 0) for size, count in sizes.items())

    def grown(self, words: int) -> Buffer:
        """A larger buffer with the same contents."""
        buffer = self._queue.allocate(words)
        if self.buffer:
            self._queue.copy(buffer, 0, self.buffer, 0, self._space()[0])
        else:
            self._queue.write(buffer, IDLE_BLOCK, np.zeros(RECORD_WORDS, np.uint32))
        return buffer

    def place(self, changes: Changes, wishes: list[Wish]) -> list[int]:
        """Writes the wishes' blocks to free space. Returns those that `recount` must still complete."""
        assert self.buffer
        images, moves, unfinished = [], [], []
        for wish, at in zip(wishes, self._allot(changes, wishes), strict=True):
            entry, layout, old = wish.entry, wish.layout, wish.entry.block
            moving = old is not None and wish.history is None
            history = entry.history if wish.history is None else wish.history
            length = min(old.bound, layout.capacity) if moving else len(history)
            # A graph's replays add tokens that the host never hears of.
            block = Block(at, layout, wish.settings, wish.seed, layout.capacity if wish.pin else length)
            images.append(
                (
                    block,
                    pack(wish.settings, self._vocabulary, layout, wish.seed, history, entry.prompt_length),
                )
            )
            if length and moving:
                moves.append((at + FIELDS["length"], old.at + FIELDS["length"], 1))
                moves.append((at + layout.history_at, old.at + old.layout.history_at, length))
            if length and (moving or recipe_of(wish.settings).operands["penalty_window"]):
                unfinished.append(at)
            self._free_block(changes, entry)
            changes.set(entry, block=block, history=NO_HISTORY)
            changes.call(self.resident.add, entry)
        self._upload(images)
        for target, source, count in moves:
            self._queue.copy(self.buffer, target, self.buffer, source, count)
        return unfinished

    def remove(self, changes: Changes, entry: Entry, history: Any) -> None:
        """The entry leaves the device, with this history."""
        self._free_block(changes, entry)
        changes.set(entry, block=None, history=history)
        changes.call(self.resident.discard, entry)

    def length(self, block: Block) -> int:
        assert self.buffer
        return int(self._queue.read(self.buffer, block.at + FIELDS["length"], 1)[0])

    def history(self, block: Block) -> Any:
        assert self.buffer
        return self._queue.read(self.buffer, block.at + block.layout.history_at, self.length(block)).view(
            np.int32
        )

    def histories(self) -> dict[Entry, Any]:
        """Of every resident, in one read."""
        if not (self.buffer and self.resident):
            return {}
        words, histories = self._queue.read(self.buffer, 0, self._top).view(np.int32), {}
        for entry in self.resident:
            start = entry.block.at + entry.block.layout.history_at
            histories[entry] = words[start : start + words[entry.block.at + FIELDS["length"]]].copy()
        return histories

    def _allot(self, changes: Changes, wishes: list[Wish]) -> list[int]:
        top, free = self._space()
        places, reused = [], Counter[int]()
        for wish in wishes:
            size = size_class(wish.layout)
            if reused[size] < len(free.get(size, ())):
                reused[size] += 1
                places.append(free[size][-reused[size]])
                changes.call(free[size].pop)
            else:
                places.append(top)
                top += size
        changes.set(self, _top=top, _free=free)
        return places

    def _free_block(self, changes: Changes, entry: Entry) -> None:
        if entry in self.resident:
            changes.call(self._free.setdefault(size_class(entry.block.layout), []).append, entry.block.at)

    def _upload(self, images: list[tuple[Block, Any]]) -> None:
        """Neighbouring blocks go in one upload. The gap between two is the unused end of the first."""
        assert self.buffer
        runs: list[tuple[int, list[Any]]] = []
        end = block_end = -1
        for block, words in sorted(images, key=lambda image: image[0].at):
            if block.at == block_end and block.at - end <= _LARGEST_GAP:
                runs[-1][1].extend((np.zeros(block.at - end, np.uint32), words))
            else:
                runs.append((block.at, [words]))
            end, block_end = block.at + len(words), block.at + size_class(block.layout)
        for at, parts in runs:
            self._queue.write(self.buffer, at, np.concatenate(parts))
