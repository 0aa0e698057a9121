"""The device buffer that holds every resident sequence's block.

A sequence is placed when a call first needs it, and placed again when it outgrows its block or gets settings
of another basis. The host never needs its length for that, only an upper bound.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backends.queue import Buffer, Queue
from ..inputs.calls import TokenRange
from ..layout.blocks import Head, Layout, head_of, layout_of, pack, pack_record, stop_token
from ..layout.records import FIELDS, PROGRESS, RECORD_WORDS
from ..layout.sizes import power_of_two
from ..limits import MAX_HISTORY
from ..rules.settings import Settings
from .changes import Changes
from .ledger import NO_HISTORY, Entry, Pin

IDLE_BLOCK = 0  # a record of zeros
_LEAST_CAPACITY = 128
_LARGEST_GAP = 1 << 14  # uploading this many unused words costs less than another upload


@dataclass(eq=False, slots=True)
class Meter:
    """The most tokens that calls added to some blocks. They share it, so a step costs nothing per row."""

    tokens: int = 0


_UNMETERED = Meter()  # of a block that no call has used


@dataclass(eq=False, slots=True)
class Block:
    at: int
    layout: Layout
    head: Head
    settings: Settings | None  # with `seed`, what the record is known to hold
    seed: int
    base: int
    meter: Meter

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
    head: Head
    layout: Layout
    history: Any = None


def length_bound(entry: Entry) -> int:
    return int(entry.block.bound) if entry.block else len(entry.history)


def wish_for(vocabulary: TokenRange, entry: Entry, room: int = 0, **instead: Any) -> Wish:
    """What the entry needs in order to take `room` more tokens, as it is or with other fields of a Wish."""
    settings, pin = instead.get("settings", entry.settings), instead.get("pin", entry.pin)
    if pin:
        capacity = pin.max_history
    else:
        capacity = min(power_of_two(max(length_bound(entry) + room, _LEAST_CAPACITY)), MAX_HISTORY)
    head = head_of(settings, vocabulary)
    layout = layout_of(head, 4 if entry.stateless else capacity)
    return Wish(entry, settings, instead.get("seed", entry.seed), pin, head, layout, instead.get("history"))


def is_placed(entry: Entry, room: int, pin: Pin | None) -> bool:
    """Whether its block will do, in that batch or in none."""
    block = entry.block
    if block is None or block.settings is not entry.settings or block.seed != entry.seed:
        return False
    capacity = block.layout.capacity
    return bool(capacity == pin.max_history if pin else capacity >= min(block.bound + room, MAX_HISTORY))


def _allot(top: int, free: dict[int, list[int]], wishes: Iterable[Wish]) -> tuple[list[int], int]:
    """A place for each wish, from the end of its size's `free` list or else at `top`; and the new top."""
    places: list[int] = []
    reused: dict[int, int] = {}
    for wish in wishes:
        size = wish.layout.words
        count = reused[size] = reused.get(size, 0) + 1
        if count <= len(free.get(size, ())):
            places.append(free[size][-count])
        else:
            places.append(top)
            top += size
    return places, top


class State:
    """A buffer and the blocks in it. What a sequence can notice changes only through `changes`."""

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
        return _allot(top, free, wishes)[1]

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
        old_top, free = self._space()
        places, top = _allot(old_top, free, wishes)
        changes.set(self, _top=top, _free=free)
        for wish, at in zip(wishes, places, strict=True):
            if at < old_top:
                changes.call(free[wish.layout.words].pop)
        for (entry, settings, seed, pin, head, layout, given), at in zip(wishes, places, strict=True):
            old, history = entry.block, entry.history if given is None else given
            moving = old is not None and given is None
            length = min(old.bound, layout.capacity) if moving else len(history)
            # A graph's replays add tokens that the host never hears of.
            block = Block(at, layout, head, settings, seed, layout.capacity if pin else length, _UNMETERED)
            record = pack_record(head, layout, seed, entry.prompt_length)
            stop = stop_token(settings, history, entry.prompt_length)
            images.append((at, layout.words, pack(head, record, history, stop)))
            if length and moving:
                moves.append((at + FIELDS["length"], old.at + FIELDS["length"], 1))
                moves.append((at + layout.history_at, old.at + old.layout.history_at, length))
            if layout.has_counts or (length and moving):
                unfinished.append(at)
            self._free_block(changes, entry)
            changes.set(entry, block=block, history=NO_HISTORY)
            changes.call(self.resident.add, entry)
        self._upload(images)
        for target, source, count in moves:
            self._queue.copy(self.buffer, target, self.buffer, source, count)
        return unfinished

    def rewrite_record(self, entry: Entry) -> bool:
        """Gives its block the entry's settings and seed, unless that takes more than another record."""
        block, head = entry.block, head_of(entry.settings, self._vocabulary)
        if head.basis != block.head.basis:
            return False
        assert self.buffer
        record = pack_record(head, block.layout, entry.seed, entry.prompt_length)
        block.settings = None
        self._queue.write(self.buffer, block.at + len(PROGRESS), np.frombuffer(record, np.uint32))
        block.head, block.seed, block.settings = head, entry.seed, entry.settings
        return True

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

    def _free_block(self, changes: Changes, entry: Entry) -> None:
        if entry in self.resident:
            changes.call(self._free.setdefault(entry.block.layout.words, []).append, entry.block.at)

    def _upload(self, images: list[tuple[int, int, bytes]]) -> None:
        """Takes each block's place, size and first bytes. Neighbours go in one upload, gap and all."""
        assert self.buffer
        runs: list[tuple[int, list[bytes]]] = []
        end = block_end = -1
        for at, size, image in sorted(images):
            if at == block_end and at - end <= _LARGEST_GAP:
                runs[-1][1].extend((bytes(4 * (at - end)), image))
            else:
                runs.append((at, [image]))
            end, block_end = at + len(image) // 4, at + size
        for at, parts in runs:
            self._queue.write(self.buffer, at, np.frombuffer(b"".join(parts), np.uint32))
