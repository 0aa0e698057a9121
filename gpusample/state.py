"""The device buffer that holds every resident sequence's block.

A sequence is placed when a call first needs it, and placed again when it outgrows its block or its
parameters change. The host never needs its length for that, only an upper bound.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .backends.base import Buffer, Queue
from .calls import Vocabulary
from .engine.base import NO_HISTORY, Entry
from .limits import MAX_HISTORY
from .params import SamplingParams
from .records import FIELDS, RECORD_WORDS, Layout, layout_of, pack, power_of_two, round_up

IDLE_BLOCK = 0  # a record of zeros
_LEAST_CAPACITY = 128
_LEAST_WORDS = 1 << 12
_LARGEST_GAP = 1 << 12  # uploading this many unused words costs less than another upload


@dataclass
class Block:
    at: int
    layout: Layout
    params: SamplingParams
    seed: int
    bound: int  # the history is no longer than this


def size_class(words: int) -> int:
    """Blocks come in few sizes, so that a freed one soon finds a use."""
    return round_up(words, max(32, power_of_two(words) // 8))


def length_bound(entry: Entry) -> int:
    return entry.block.bound if entry.block else len(entry.history)


class State:
    def __init__(self, queue: Queue, vocabulary: Vocabulary, most_words: int) -> None:
        self._queue, self._vocabulary = queue, vocabulary
        self.most_words = most_words
        self.resident: set[Entry] = set()
        self._buffer: Buffer | None = None
        self.handle: Any = None
        self._top = RECORD_WORDS
        self._free: dict[int, list[int]] = defaultdict(list)

    @property
    def words(self) -> int:
        return self._buffer.words if self._buffer else 0

    def layout(self, entry: Entry, room: int) -> Layout:
        """What the entry needs in order to take `room` more tokens."""
        capacity = entry.limit or min(
            power_of_two(max(length_bound(entry) + room, _LEAST_CAPACITY)), MAX_HISTORY
        )
        return layout_of(entry, self._vocabulary, 4 if entry.stateless else capacity)

    def misplaced(self, entries: Iterable[Entry], room: int) -> list[tuple[Entry, Layout]]:
        def fits(entry: Entry, block: Block) -> bool:
            if block.params is not entry.params or block.seed != entry.seed:
                return False
            capacity = block.layout.capacity
            return (
                capacity == entry.limit if entry.limit else capacity >= min(block.bound + room, MAX_HISTORY)
            )

        return [
            (entry, self.layout(entry, room))
            for entry in entries
            if not (entry.block and fits(entry, entry.block))
        ]

    def words_needed(self, layouts: Iterable[Layout]) -> int:
        """How large the buffer must be to take these blocks as well."""
        words, spare = self._top, {size: len(blocks) for size, blocks in self._free.items()}
        for layout in layouts:
            size = size_class(layout.words)
            if spare.get(size):
                spare[size] -= 1
            else:
                words += size
        return words

    def grow(self, needed: int, allowed: int) -> None:
        """To at least `needed` words, and generously if `allowed` says so."""
        words = max(needed, min(max(2 * self.words, _LEAST_WORDS), allowed, self.most_words))
        grown = self._queue.allocate(words)
        if self._buffer:
            self._queue.copy(grown, 0, self._buffer, 0, self._top)
        else:
            self._queue.write(grown, IDLE_BLOCK, np.zeros(RECORD_WORDS, np.uint32))
        self._buffer, self.handle = grown, self._queue.movable(grown)
        self._queue.forget()

    def place(self, newcomers: list[tuple[Entry, Layout]], recount: Callable[[list[int]], None]) -> None:
        """Entries change only once their new blocks are complete, so an interruption loses nothing."""
        assert self._buffer
        blocks = [
            Block(
                self._take(layout),
                layout,
                entry.params,
                entry.seed,
                min(length_bound(entry), layout.capacity),
            )
            for entry, layout in newcomers
        ]
        entries = [entry for entry, _ in newcomers]
        histories = [NO_HISTORY if entry.block else entry.history for entry in entries]
        self._upload(
            (block, pack(entry, self._vocabulary, block.layout, history))
            for entry, block, history in zip(entries, blocks, histories, strict=True)
        )
        for entry, new in zip(entries, blocks, strict=True):
            if (old := entry.block) and new.bound:
                self._queue.copy(
                    self._buffer, new.at + FIELDS["length"], self._buffer, old.at + FIELDS["length"], 1
                )
                target, source = new.at + new.layout.history_at, old.at + old.layout.history_at
                self._queue.copy(self._buffer, target, self._buffer, source, new.bound)
        if with_history := [block.at for block in blocks if block.bound]:
            recount(with_history)
        for entry, block in zip(entries, blocks, strict=True):
            self.resident.add(entry)
            old, entry.block = entry.block, block
            entry.history = NO_HISTORY
            if old:
                self._free[size_class(old.layout.words)].append(old.at)

    def release(self, entry: Entry) -> None:
        block, entry.block = entry.block, None
        self.resident.discard(entry)
        if not self.resident:
            self._top = RECORD_WORDS
            self._free.clear()
        elif block:
            self._free[size_class(block.layout.words)].append(block.at)

    def length(self, block: Block) -> int:
        assert self._buffer
        return int(self._queue.read(self._buffer, block.at + FIELDS["length"], 1)[0])

    def history(self, block: Block) -> Any:
        assert self._buffer
        return self._queue.read(self._buffer, block.at + block.layout.history_at, self.length(block)).view(
            np.int32
        )

    def evict(self) -> None:
        """Moves every history to the host, and frees the buffer."""
        if self._buffer and self.resident:
            words = self._queue.read(self._buffer, 0, self._top).view(np.int32)
            for entry in self.resident:
                if (block := entry.block) and not entry.stateless:
                    start = block.at + block.layout.history_at
                    entry.history = words[start : start + words[block.at + FIELDS["length"]]].copy()
        self.discard()

    def discard(self) -> None:
        for entry in list(self.resident):
            self.release(entry)
        self._buffer = self.handle = None
        self._top = RECORD_WORDS
        self._free.clear()

    def _take(self, layout: Layout) -> int:
        size = size_class(layout.words)
        if self._free.get(size):
            return self._free[size].pop()
        self._top += size
        return self._top - size

    def _upload(self, images: Iterable[tuple[Block, Any]]) -> None:
        """Neighbouring blocks go in one upload. The gap between two is the unused end of the first."""
        assert self._buffer
        runs: list[tuple[int, list[Any]]] = []
        end = block_end = -1
        for block, words in sorted(images, key=lambda image: image[0].at):
            if block.at == block_end and block.at - end <= _LARGEST_GAP:
                runs[-1][1].extend((np.zeros(block.at - end, np.uint32), words))
            else:
                runs.append((block.at, [words]))
            end, block_end = block.at + len(words), block.at + size_class(block.layout.words)
        for at, parts in runs:
            self._queue.write(self._buffer, at, np.concatenate(parts))
