"""Runs calls on CUDA or Vulkan."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..backends.base import Delivery, Device, Gpu
from ..calls import Action, Call, Vocabulary
from ..errors import ParameterError
from ..features import PENALTIES, SEARCHES
from ..libraries import NUMPY, Library
from ..limits import MAX_HISTORY
from ..planner import Plan, Planner, Rows
from ..result import Fields, Output
from ..state import length_bound
from .base import Engine, Entry, Group, Memory, Pin
from .repeat import Repeat
from .residence import Residence
from .workspace import Piece, Workspace, buffer_needs, table_words


class GpuEngine(Engine):
    def __init__(self, device: Device, vocabulary: Vocabulary, plan: str) -> None:
        assert isinstance(device, Gpu)
        super().__init__(device, vocabulary, plan)
        self._gpu, self._queue = device, device.queue()
        self._planner = Planner(device, vocabulary, plan)
        self._residence = Residence(self._queue, self._planner)
        self._state, self._workspace = self._residence.state, self._residence.workspace
        # The group whose blocks the workspace lists. While it repeats, a call costs nothing per row.
        self._current: Group | None = None
        self._current_rows: Any = None
        self._headroom = 0  # tokens that all of its members can still take
        self._taken = 0  # tokens that its members' bounds do not count yet
        self._lone_piece: Piece | None = None  # of the last call, if it had no other
        self._repeat: Repeat | None = None

    def draw(self, call: Call, group: Group) -> Output:
        library, width = call.inputs["logits"].library, self.vocabulary.size if call.expansion else 0
        fields = Fields.of(len(group.entries), call.positions, group.features.top_n)
        if not group.entries:
            return Output(
                fields, library, np.zeros(0, np.int32), np.zeros((0, width), np.float32) if width else None
            )
        return self._answer(call, group, fields, library, width)

    def remember(self, call: Call, group: Group, logits: Any, fields: Fields) -> None:
        piece = self._lone_piece
        if (
            piece
            and group is self._current
            and not self._residence.pinned
            and call.inputs["logits"].is_in_place(logits)
        ):
            ready = self._workspace.ready(call, piece, self._state.handle)
            self._repeat = Repeat(self._queue, call, group, logits, fields, ready)

    def repeat(self, logits: Any, group: Group, push: bool) -> Output | None:
        repeat = self._repeat
        if repeat is None or repeat.group is not group or repeat.push != push or self._headroom < 1:
            return None
        self._headroom -= 1
        self._taken += 1
        return repeat.run(logits)

    def edit(self, call: Call, group: Group) -> None:
        tokens = call.inputs["tokens"]
        if tokens.address is None and not any(entry.block for entry in group.members):
            super().edit(call, group)
        elif group.entries and tokens.width:
            self._begin(call, group)
            self._run(call, group, None)

    def lengths(self, group: Group) -> list[int]:
        self._count_taken()
        resident = [entry for entry in group.members if entry.block]
        if len(resident) > 1:
            fields = Fields.of(len(resident), 1, -1)
            answer = self._answer(Call(Action.MEASURE, {}), Group([*resident]), fields, NUMPY, 0)
            lengths = answer.head().tolist()
        else:
            with self._residence.apart_from_graphs():
                lengths = [self._state.length(entry.block) for entry in resident if entry.block]
        known = dict(zip(resident, lengths, strict=False))
        for entry, length in known.items():
            if entry.block and not entry.limit:
                entry.block.bound = length
        return [known.get(entry, len(entry.history)) for entry in group.members]

    def history(self, entry: Entry) -> Any:
        with self._residence.apart_from_graphs():
            return self._state.history(entry.block) if entry.block else entry.history

    def may_overflow(self, group: Group, room: int) -> bool:
        return any(length_bound(entry) + self._taken + room > entry.longest for entry in group.members)

    def release(self, entry: Entry) -> None:
        self.changed()
        self._state.release(entry)

    def changed(self) -> None:
        self._count_taken()
        self._current = self._repeat = None

    def pin(self, group: Group) -> None:
        assert group.pin
        self.changed()
        with self._queue.fenced():
            if group.pin not in self._residence.pinned:
                self._residence.open_batch(group.pin)
            self._residence.set_members(group.pin, group)

    def unpin(self, pin: Pin) -> None:
        with self._queue.fenced():
            self._residence.pinned.pop(pin, None)
        self._queue.forget()

    def warm_up(self) -> None:
        self._gpu.compile(self._planner.every_kernel())

    def memory(self) -> Memory:
        return self._residence.memory()

    @property
    def memory_limit(self) -> int | None:
        return self._residence.limit

    @memory_limit.setter
    def memory_limit(self, limit: int | None) -> None:
        self.changed()
        self._residence.set_limit(limit)

    def trim(self) -> None:
        self.changed()
        self._residence.trim()

    def suspend(self) -> None:
        self.changed()
        self._state.evict()
        self._residence.trim()

    def close(self) -> None:
        self._residence.pinned.clear()
        self._state.discard()
        self.trim()

    def _begin(self, call: Call, group: Group) -> None:
        self._queue.begin(call.inputs)
        if self._queue.capturing:
            if group.pin is None:
                message = (
                    "a list of sequences cannot be captured in a CUDA graph; pass a Batch from Sampler.batch"
                )
                raise ParameterError("sequences", message)
            for matrix in call.inputs.values():
                if matrix.address is None:
                    raise matrix.refusal(
                        "is on the host, where a CUDA graph cannot read it; move it to the device"
                    )

    def _answer(self, call: Call, group: Group, fields: Fields, library: Library, width: int) -> Output:
        self._begin(call, group)
        delivery = self._queue.deliver(fields, library, width)
        self._run(call, group, delivery)
        return delivery.output()

    def _run(self, call: Call, group: Group, delivery: Delivery | None) -> None:
        self._lone_piece = self._repeat = None
        run = self._run_batch if group.pin else self._run_list
        if self._residence.pinned and all(matrix.address is None for matrix in call.inputs.values()):
            with self._queue.fenced():  # no array says which stream the caller replays graphs on
                run(call, group, delivery)
        else:
            run(call, group, delivery)
        self._queue.end()

    def _run_batch(self, call: Call, group: Group, delivery: Delivery | None) -> None:
        pin = group.pin
        assert pin
        workspace, rows = (
            self._residence.pinned[pin].workspace,
            Rows(0, pin.rows, pin.rows, pin.features, pin.max_history),
        )
        pieces = workspace.cached(call, rows)
        if pieces is None:
            if self.memory_limit is not None and not self._queue.capturing:
                self.trim()
            pieces = self._cut(workspace, call, rows)
        if self._queue.capturing:
            workspace.captured.append(delivery)
        workspace.run(call, pieces, self._state.handle, delivery)

    def _run_list(self, call: Call, group: Group, delivery: Delivery | None) -> None:
        repeated = group is self._current and call.room <= self._headroom
        pieces = self._workspace.cached(call, self._current_rows) if repeated else None
        for page in (pieces,) if pieces else self._pages(call, group):
            self._headroom -= call.room
            self._taken += call.room
            self._workspace.run(call, page, self._state.handle, delivery)
            self._lone_piece = None if page[1:] else page[0]

    def _cut(self, workspace: Workspace, call: Call, rows: Rows) -> list[Piece]:
        allowed = None if self.memory_limit is None else self._residence.spare_words() + workspace.words
        return workspace.cut(call, rows, allowed)

    def _count_taken(self) -> None:
        for entry in self._current.members if self._current and self._taken else ():
            if entry.block:
                entry.block.bound = min(entry.block.bound + self._taken, entry.block.layout.capacity)
        self._taken = 0

    def _pages(self, call: Call, group: Group) -> Iterator[list[Piece]]:
        """Makes the group current; or, if it cannot all be resident, one run of its rows after another."""
        self.changed()
        total, scratch = len(group.entries), 0
        if self.memory_limit is not None:
            blocks = (entry.block.layout for entry in group.members if entry.block)
            layouts = (*blocks, *(self._state.layout(entry, call.room) for entry in group.members))
            rows = Rows(0, total, total, group.features, max(layout.capacity for layout in layouts))
            plan = Plan(self._planner, call, rows, frugal=True)
            scratch = sum(buffer_needs(call, plan, self.vocabulary.size, 1).values())
        if self._residence.admit(group.members, call.room, scratch):
            yield self._make_current(call, group, 0, group, scratch)
            return
        starts = self._page_starts(group, call.room, scratch)
        for first, end in zip(starts, [*starts[1:], total], strict=True):
            page = Group(group.entries[first:end])
            self.changed()
            self._residence.admit(page.members, call.room, scratch)
            yield self._make_current(call, page, first, group, scratch)
        self.changed()

    def _page_starts(self, group: Group, room: int, scratch: int) -> list[int]:
        """Raises before any row has run, if one cannot fit by itself."""
        residence = self._residence
        fixed, starts, words = residence.packed_words([], 0), [0], 0
        for row, entry in enumerate(group.members):
            size = 0 if entry.limit else residence.block_words(entry, room)
            if not residence.could_hold(fixed + size, scratch + table_words(1)):
                raise residence.too_tight("one row", fixed + size + scratch + table_words(1))
            if not residence.could_hold(fixed + words + size, scratch + table_words(row + 1 - starts[-1])):
                starts.append(row)
                words = 0
            words += size
        return starts

    def _make_current(self, call: Call, page: Group, first: int, whole: Group, scratch: int) -> list[Piece]:
        blocks = [entry.block for entry in page.members if entry.block]
        self._residence.list_blocks([block.at for block in blocks], scratch)
        remembers = whole.features.scoring & (PENALTIES | SEARCHES)
        longest = max(block.layout.capacity for block in blocks) if remembers else 0
        rows = Rows(first, len(blocks), len(whole.entries), whole.features, longest)
        pieces = self._workspace.cached(call, rows) or self._cut(self._workspace, call, rows)
        growing = (entry.block for entry in page.members if entry.block and not entry.limit)
        self._headroom = min((block.layout.capacity - block.bound for block in growing), default=MAX_HISTORY)
        self._current, self._current_rows = page, rows
        return pieces
