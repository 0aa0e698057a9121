"""Decides what is on the device: the state, the workspaces and the batches, within the memory limit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..backends.queue import SMALL_WRITE, Buffer, Queue
from ..errors import MemoryLimitError
from ..inputs.calls import Action, Call
from ..layout.blocks import head_of, layout_of
from ..layout.records import RECORD_WORDS
from .base import Memory
from .changes import Changes
from .draw_plan import DrawPlan, Rows
from .ledger import NO_HISTORY, Entry, Ledger, Pin
from .planner import Planner
from .state import IDLE_BLOCK, State, Wish, wish_for
from .workspace import Workspace, table_words

_UNLIMITED = 1 << 60
_LEAST_WORDS = 1 << 12
_NO_FENCE = nullcontext()


@dataclass(eq=False)
class Pinned:
    """A batch's share of the device."""

    workspace: Workspace
    reserved_words: int  # of state, whoever the members are
    unlisted: set[int] = field(default_factory=set)  # rows for which the table has yet to hear of a change


class Placement:
    """Sizes are in words, but for `limit`."""

    def __init__(self, queue: Queue, planner: Planner, ledger: Ledger) -> None:
        self._queue, self._planner, self._ledger = queue, planner, ledger
        self._vocabulary, self.most_words = planner.vocabulary, planner.limits.buffer_bytes // 4
        self.limit: int | None = None  # bytes
        self.state = State(queue, planner.vocabulary)
        self.workspace = Workspace(queue, planner)
        self.pinned: dict[Pin, Pinned] = {}
        # The buffer that kernels and graphs find through that handle. It lives until they learn of another.
        self._bound: tuple[Buffer | None, Any] = None, None

    def memory(self) -> Memory:
        workspaces = [self.workspace, *(pinned.workspace for pinned in self.pinned.values())]
        state, total = 4 * self.state.words, 4 * self.words
        host = self._queue.host_bytes() + 4 * sum(workspace.host_words for workspace in workspaces)
        return Memory(state, total - state, total, host)

    @property
    def words(self) -> int:
        return (
            self.state.words
            + self.workspace.words
            + sum(each.workspace.words for each in self.pinned.values())
        )

    def spare_words(self) -> int:
        return _UNLIMITED if self.limit is None else self.limit // 4 - self.words

    def apart_from_graphs(self) -> AbstractContextManager[Any]:
        return self._queue.fenced() if self.pinned else _NO_FENCE

    def settle(self) -> Any:
        """Brings the device up to date with what was committed. Returns the state's handle."""
        buffer = self.state.buffer
        if self._bound[0] is not buffer:
            with self.apart_from_graphs():
                self._bound = buffer, buffer and self._queue.movable(buffer)
        for pin, pinned in self.pinned.items():
            if pinned.unlisted:
                with self._queue.fenced():
                    self._list_rows(pin, pinned)
        return self._bound[1]

    def note_rows(self, changes: Changes, pin: Pin, rows: Iterable[int]) -> None:
        changes.call(self.pinned[pin].unlisted.update, rows)

    def set_limit(self, limit: int | None) -> None:
        changes = self._ledger.changes()
        if limit is not None and self.memory().total > limit:
            least = 4 * (self.packed_words([]) + self._pinned_scratch()) if self.pinned else 0
            if least > limit:
                raise MemoryLimitError(
                    f"open batches pin {least} bytes, above a memory_limit of {limit}; close one"
                )
            self.trim()
            if self.memory().total > limit:
                self._repack(changes, self._with_members([]))
        changes.set(self, limit=limit)
        changes.commit()

    def trim(self) -> None:
        self.workspace = Workspace(self._queue, self._planner)
        self._queue.trim()

    def evict(self) -> None:
        """Moves every history to the host, and frees the state. Only without batches."""
        changes = self._ledger.changes()
        self._replace_state(changes, State(self._queue, self._vocabulary), self.state.histories())
        changes.commit()
        self.settle()

    def close(self, changes: Changes) -> None:
        changes.set(self, pinned={}, workspace=Workspace(self._queue, self._planner), _bound=(None, None))
        self._replace_state(
            changes,
            State(self._queue, self._vocabulary),
            dict.fromkeys(self.state.resident, NO_HISTORY),
        )

    def can_list(self, rows: int) -> bool:
        return table_words(rows) <= self.spare_words() + self.workspace.words

    def list_blocks(self, blocks: list[int], scratch: int = 0) -> None:
        """Fills the workspace's table of rows, and leaves it room for `scratch` more words."""
        table = table_words(len(blocks))
        if self.workspace.table_words != table and self.spare_words() < table + scratch:
            self.trim()
        self.workspace.list_blocks(blocks)

    def arrange(
        self,
        changes: Changes,
        wishes: list[Wish],
        staying: Collection[Entry] = (),
        room: int = 0,
        scratch: int = 0,
        leaving: Collection[Entry] = (),
    ) -> bool:
        """Prepares the wishes' blocks, unless that cannot be.

        It keeps `staying` on the device with `room`, and `scratch` words free for the workspace. `leaving`
        need not stay, though they are in a batch.
        """
        self.settle()  # or a batch's table might still point to a block that is free
        scratch += table_words(max(len(staying), len(wishes)))
        needed = self.state.words_needed(wishes)
        growth = needed if needed > self.state.words else 0  # the old buffer lives until it is copied
        spare = _UNLIMITED if self.limit is None else self.spare_words() + self.workspace.words - scratch
        if growth <= spare and needed <= self.most_words:
            if growth:
                self._grow(needed, spare // 2)
            self._place(changes, self.state, wishes)
            return True
        kept = [wish_for(self._vocabulary, entry, room) for entry in staying]
        everyone = self._with_members([*kept, *wishes], leaving)
        if not self.could_hold(self._packed(everyone), scratch):
            return False
        self._repack(changes, everyone)
        return True

    def packed_words(self, wishes: list[Wish], leaving: Collection[Entry] = ()) -> int:
        """The least state that holds these blocks and the batches."""
        return self._packed(self._with_members(wishes, leaving))

    def could_hold(self, state: int, scratch: int) -> bool:
        within_limit = self.limit is None or 4 * (state + scratch + self._pinned_scratch()) <= self.limit
        return within_limit and state <= self.most_words

    def too_tight(self, what: str, words: int) -> MemoryLimitError:
        needed = 4 * (words + self._pinned_scratch())
        if self.limit is not None and needed > self.limit:
            return MemoryLimitError(
                f"{what} needs {needed} bytes, above the memory_limit of {self.limit}; raise it"
            )
        largest = 4 * self.most_words
        return MemoryLimitError(
            f"{what} needs more than the device's largest buffer of {largest} bytes; ask for less"
        )

    def open_batch(self, changes: Changes, pin: Pin) -> None:
        """Sets aside state for the batch's rows, and as much of their scratch as the limit allows."""
        count = len(pin.entries)
        reserved = count * max(
            layout_of(head_of(each, self._vocabulary), pin.max_history).words for each in pin.like
        )
        rows = Rows(0, count, count, pin.needs, pin.max_history)
        row_words = DrawPlan(
            self._planner, Call(Action.DRAW, {}), rows, frugal=self.limit is not None
        ).row_words
        state, scratch = self.packed_words([]) + reserved, 2 * table_words(count) + row_words
        if not self.could_hold(state, scratch):
            raise self.too_tight("the batch", state + scratch)
        needed = self.state.words_needed([]) + reserved
        if self.limit is not None or needed > self.most_words:
            making_room = self._ledger.changes()
            self._repack(making_room, self._with_members([]), reserved)
            making_room.commit()
            self.trim()
        elif needed > self.state.words:
            self._grow(needed, _UNLIMITED)
        self.settle()
        workspace = Workspace(self._queue, self._planner)
        with self._queue.fenced():
            workspace.fix_table([IDLE_BLOCK] * count)
        workspace.reserve_scratch(row_words, count, (self.spare_words() - workspace.words) // 2)
        changes.call(self.pinned.__setitem__, pin, Pinned(workspace, reserved))

    def _list_rows(self, pin: Pin, pinned: Pinned) -> None:
        table, end = pinned.workspace.table, max(pinned.unlisted) + 1
        assert table
        for first in range(min(pinned.unlisted), end, SMALL_WRITE):
            entries = pin.entries[first : min(first + SMALL_WRITE, end)]
            self._queue.write(
                table, first, np.array([each.block.at if each else IDLE_BLOCK for each in entries], np.uint32)
            )
        pinned.unlisted.clear()

    def _pinned_scratch(self) -> int:
        """With the table that placing the batches' members again would take."""
        return sum(
            pinned.workspace.words + table_words(len(pin.entries)) for pin, pinned in self.pinned.items()
        )

    def _with_members(self, wishes: list[Wish], leaving: Collection[Entry] = ()) -> list[Wish]:
        """The batches' members as they are, and the wishes. An entry's last one counts."""
        members = (entry for pin in self.pinned for entry in pin.members if entry not in leaving)
        return list(
            {
                wish.entry: wish
                for wish in [*(wish_for(self._vocabulary, each) for each in members), *wishes]
            }.values()
        )

    def _packed(self, wishes: list[Wish]) -> int:
        words = Counter[Pin | None]()
        for wish in wishes:
            words[wish.pin] += wish.layout.words
        return (
            RECORD_WORDS
            + words[None]
            + sum(max(each.reserved_words, words[pin]) for pin, each in self.pinned.items())
        )

    def _grow(self, needed: int, allowed: int) -> None:
        """To at least `needed` words, and generously if `allowed` says so. No sequence notices."""
        if self.limit is not None:
            self.trim()
        words = max(needed, min(max(2 * self.state.words, _LEAST_WORDS), allowed, self.most_words))
        changes = self._ledger.changes()
        with self.apart_from_graphs():
            changes.set(self.state, buffer=self.state.grown(words))
        changes.commit()
        self.settle()

    def _place(self, changes: Changes, state: State, wishes: list[Wish]) -> None:
        if not wishes:
            return
        for_a_batch = self.pinned and any(wish.pin or wish.entry.pin for wish in wishes)
        with self.apart_from_graphs() if for_a_batch else _NO_FENCE:
            if unfinished := state.place(changes, wishes):
                assert state.buffer
                self.list_blocks(unfinished)
                scratch, key = self.workspace.scratch, ("recount", len(unfinished))
                if key not in scratch.plans:
                    scratch.remember(
                        key, self._queue.load(self._planner.per_sequence("recount", len(unfinished), {}))
                    )
                scratch.plans[key](self.workspace.handles(state.buffer.handle))
        for wish in wishes:
            if wish.entry.pin:
                self.note_rows(changes, wish.entry.pin, [wish.entry.row])

    def _repack(self, changes: Changes, wishes: list[Wish], more_words: int = 0) -> None:
        """Prepares a state of just these blocks. Every other sequence goes to the host.

        With a batch open the old buffer stays until the new one is complete, since a graph may point into it.
        """
        if not self.pinned:
            self.evict()
        self.trim()
        fresh = State(self._queue, self._vocabulary)
        with self.apart_from_graphs():
            histories = self.state.histories()
            if wishes or self.pinned or more_words:
                fresh.buffer = fresh.grown(self._packed(wishes) + more_words)
        self._replace_state(changes, fresh, histories)
        known = [
            wish if wish.history is not None else wish._replace(history=histories.get(wish.entry))
            for wish in wishes
        ]
        self._place(changes, fresh, known)

    def _replace_state(self, changes: Changes, fresh: State, histories: dict[Entry, Any]) -> None:
        changes.set(self, state=fresh)
        for entry, history in histories.items():
            changes.set(entry, block=None, history=history)
