"""Decides what is on the device: the state, the workspaces and the batches, within the memory limit."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from ..backends.base import Queue
from ..calls import Action, Call
from ..errors import MemoryLimitError
from ..features import Features
from ..planner import Plan, Planner, Rows
from ..records import RECORD_WORDS, layout_of
from ..state import IDLE_BLOCK, State, size_class
from .base import NO_HISTORY, Entry, Group, Memory, Pin
from .workspace import Workspace, table_words

_UNLIMITED = 1 << 60


@dataclass
class Pinned:
    group: Group
    workspace: Workspace
    reserved_words: int  # of state, whoever the members are


class Residence:
    """Sizes are in words, but for `limit`."""

    def __init__(self, queue: Queue, planner: Planner) -> None:
        self._queue, self._planner = queue, planner
        self.limit: int | None = None  # bytes
        self.state = State(queue, planner.vocabulary, planner.limits.buffer_bytes // 4)
        self.workspace = Workspace(queue, planner)
        self.pinned: dict[Pin, Pinned] = {}

    def memory(self) -> Memory:
        workspaces = [self.workspace, *(pinned.workspace for pinned in self.pinned.values())]
        state, scratch = 4 * self.state.words, 4 * sum(workspace.words for workspace in workspaces)
        host = self._queue.host_bytes() + 4 * sum(workspace.host_words for workspace in workspaces)
        return Memory(state, scratch, state + scratch, host)

    def spare_words(self) -> int:
        return _UNLIMITED if self.limit is None else (self.limit - self.memory().total) // 4

    def apart_from_graphs(self) -> AbstractContextManager[Any]:
        return self._queue.fenced() if self.pinned else nullcontext()

    def set_limit(self, limit: int | None) -> None:
        if limit is not None and self.memory().total > limit:
            least = 4 * (self.packed_words([], 0) + self._pinned_scratch()) if self.pinned else 0
            if least > limit:
                raise MemoryLimitError(
                    f"open batches pin {least} bytes, above a memory_limit of {limit}; close one"
                )
            self.trim()
            if self.memory().total > limit:
                self._repack([], 0)
        self.limit = limit

    def trim(self) -> None:
        self.workspace.clear()
        self._queue.forget()

    def list_blocks(self, blocks: list[int], scratch: int = 0) -> None:
        """Fills the workspace's table of rows, and leaves it room for `scratch` more words."""
        table = table_words(len(blocks))
        if self.workspace.table_words != table and self.spare_words() < table + scratch:
            self.trim()
        self.workspace.set_blocks(blocks)

    def admit(self, entries: list[Entry], room: int, scratch: int) -> bool:
        """Gives each entry a block with `room`, and leaves the workspace `scratch`, unless that cannot be."""
        state, scratch = self.state, scratch + table_words(len(entries))
        newcomers = state.misplaced(entries, room)
        needed = state.words_needed(layout for _, layout in newcomers)
        growth = needed if needed > state.words else 0  # the old buffer lives until it is copied
        spare = self.spare_words() + self.workspace.words - scratch
        if growth > spare or needed > state.most_words:
            if not self.could_hold(self.packed_words(entries, room), scratch):
                return False
            self._repack(entries, room)
            return True
        if growth:
            if self.limit is not None:
                self.trim()
            with self.apart_from_graphs():
                state.grow(needed, spare // 2)
        if newcomers:
            state.place(newcomers, self._recount)
        return True

    def packed_words(self, entries: Iterable[Entry], room: int) -> int:
        """The least state that holds these entries and the batches."""
        batches = (
            max(pinned.reserved_words, sum(self.block_words(entry, room) for entry in pinned.group.members))
            for pinned in self.pinned.values()
        )
        return (
            RECORD_WORDS
            + sum(batches)
            + sum(self.block_words(entry, room) for entry in entries if not entry.limit)
        )

    def block_words(self, entry: Entry, room: int) -> int:
        return size_class(self.state.layout(entry, room).words)

    def could_hold(self, state: int, scratch: int) -> bool:
        within_limit = self.limit is None or 4 * (state + scratch + self._pinned_scratch()) <= self.limit
        return within_limit and state <= self.state.most_words

    def too_tight(self, what: str, words: int) -> MemoryLimitError:
        needed = 4 * (words + self._pinned_scratch())
        if self.limit is not None and needed > self.limit:
            return MemoryLimitError(
                f"{what} needs {needed} bytes, above the memory_limit of {self.limit}; raise it"
            )
        largest = self._planner.limits.buffer_bytes
        return MemoryLimitError(
            f"{what} needs more than the device's largest buffer of {largest} bytes; ask for less"
        )

    def open_batch(self, pin: Pin) -> None:
        """Sets aside state for the batch's rows, and as much of their scratch as the limit allows."""
        layouts = (
            layout_of(Entry(params, 0, NO_HISTORY, 0), self._planner.vocabulary, pin.max_history)
            for params in pin.like
        )
        reserved = pin.rows * max(size_class(layout.words) for layout in layouts)
        rows = Rows(0, pin.rows, pin.rows, pin.features, pin.max_history)
        row_words = Plan(self._planner, Call(Action.DRAW, {}), rows, frugal=self.limit is not None).row_words
        state, scratch = self.packed_words([], 0) + reserved, 2 * table_words(pin.rows) + row_words
        if not self.could_hold(state, scratch):
            raise self.too_tight("the batch", state + scratch)
        workspace = Workspace(self._queue, self._planner)
        self.pinned[pin] = Pinned(Group([None] * pin.rows, pin), workspace, reserved)
        needed = self.state.words_needed([]) + reserved
        if self.limit is not None or needed > self.state.most_words:
            self._repack([], 0)
        elif needed > self.state.words:
            self.state.grow(needed, _UNLIMITED)
        self._list_members(self.pinned[pin])
        workspace.reserve_scratch(row_words, pin.rows, self.spare_words() // 2)

    def set_members(self, pin: Pin, group: Group) -> None:
        pinned = self.pinned[pin]
        pinned.group = group
        if not self.admit(group.members, 0, 0):
            raise self.too_tight("the batch", self.packed_words([], 0))
        self._list_members(pinned)

    def _list_members(self, pinned: Pinned) -> None:
        blocks = [entry.block if entry else None for entry in pinned.group.entries]
        for block in filter(None, blocks):
            block.bound = block.layout.capacity  # replays push tokens that the host never hears of
        pinned.workspace.set_blocks([block.at if block else IDLE_BLOCK for block in blocks])

    def _pinned_scratch(self) -> int:
        """With the table that placing the batches' members again would take."""
        return sum(pinned.workspace.words + table_words(pin.rows) for pin, pinned in self.pinned.items())

    def _repack(self, entries: list[Entry], room: int) -> None:
        """Sends every sequence to the host, and brings back only these and the batches' members."""
        with self.apart_from_graphs():
            self.state.evict()
            self.trim()
            if entries or self.pinned:
                self.state.grow(self.packed_words(entries, room), 0)
                members = (entry for pinned in self.pinned.values() for entry in pinned.group.members)
                self.state.place(
                    self.state.misplaced(dict.fromkeys([*entries, *members]), room), self._recount
                )
            for pinned in self.pinned.values():
                self._list_members(pinned)

    def _recount(self, blocks: list[int]) -> None:
        self.list_blocks(blocks)
        call, rows = Call(Action.RECOUNT, {}), Rows(0, len(blocks), len(blocks), Features(), 0)
        pieces = self.workspace.cached(call, rows) or self.workspace.cut(call, rows, None)
        self.workspace.run(call, pieces, self.state.handle, None)
