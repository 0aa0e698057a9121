"""Runs calls on CUDA or Vulkan."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..backends.base import Device, Gpu
from ..backends.queue import UNBOUND
from ..backends.results import Delivery, Output
from ..errors import ParameterError
from ..inputs.array_libraries import CudaLibrary, Library
from ..inputs.calls import Action, Call, TokenRange
from ..inputs.matrices import Matrix
from ..layout.blocks import stop_token
from ..layout.needs import PENALTIES, SEARCHES
from ..layout.results import Fields
from ..limits import MAX_HISTORY
from ..rules.history import History
from ..rules.settings import Settings
from .base import Engine, Memory
from .changes import Changes
from .draw_plan import Rows
from .host import drafts_of, edited
from .host_results import HostResults
from .ledger import NO_HISTORY, Entry, Group, Ledger, Pin
from .placement import Placement
from .planner import Planner
from .state import Meter, Wish, is_placed, length_bound, wish_for
from .workspace import Pieces, Workspace, table_words

_BLOCK_OF = attrgetter("block")
_REMEMBERING = PENALTIES | SEARCHES
_FEW_HISTORIES = 4  # are read one by one; more, in one read of everything


class Placed(NamedTuple):
    """Where a group's sequences lie. It holds as long as the group does: until the ledger changes."""

    blocks: list[int]
    rows: Rows
    meter: Meter
    room: int  # tokens that all of them could take when the meter was 0


def _check_capture(call: Call, group: Group) -> None:
    if not isinstance(group, Pin):
        message = "a list of sequences cannot be captured in a CUDA graph; pass a Batch from Sampler.batch"
        raise ParameterError("sequences", message)
    for matrix in call.inputs.values():
        if matrix.address is None:
            raise matrix.refusal("is on the host, where a CUDA graph cannot read it; move it to the device")


class GpuEngine(Engine):
    def __init__(self, device: Device, vocabulary: TokenRange, plan: str, ledger: Ledger) -> None:
        assert isinstance(device, Gpu)
        super().__init__(device, vocabulary, plan, ledger)
        self._queue, self._planner = device.queue(), Planner(device, vocabulary, plan)
        self._placement = Placement(self._queue, self._planner, ledger)

    def draw(self, call: Call, group: Group) -> Output:
        library = call.inputs["logits"].library
        if not group.entries:
            return HostResults(call, 0, self.vocabulary, library).output
        output: Output = self._in_order(self._draw, call, group, library)
        return output

    def draft(self, call: Call, group: Group, library: Library) -> Output:
        if not (group.entries and call.positions):
            return HostResults(call, len(group.entries), self.vocabulary, library).output
        if isinstance(library, CudaLibrary) and library.keeps_results:  # a call follows its arrays' stream
            call.inputs["tokens"] = Matrix("tokens", library, library.empty(1)[0], "int32")
        output: Output = self._in_order(self._draft, call, group, library)
        return output

    def edit(self, call: Call, group: Group) -> None:
        given = call.inputs["tokens"]
        if not (group.entries and given.width):
            return
        on_device = given.address is not None or any(entry.block for entry in group.members)
        if on_device and self._in_order(self._edit_in_one_launch, call, group):
            return
        # Several launches could be parted, so the host makes the change.
        if given.address is not None:
            given.move_to_host()
        histories = self._histories(group.members)
        rows = zip(group.entries, given.data, strict=True)
        self._rewrite(
            {entry: edited(call.action, entry, histories[entry], row) for entry, row in rows if entry}
        )

    def lengths(self, entries: list[Entry]) -> list[int]:
        placement, resident = self._placement, [entry for entry in entries if entry.block]
        with placement.apart_from_graphs():
            if len(resident) > 1 and placement.can_list(len(resident)):
                placement.list_blocks([entry.block.at for entry in resident])
                answer = self._queue.landing("lengths", len(resident))
                program = self._queue.load(self._planner.lengths(len(resident)))
                program(placement.workspace.handles(placement.settle(), (answer.handle, UNBOUND, UNBOUND)))
                lengths = self._queue.landed(answer, len(resident)).tolist()
            else:
                lengths = [placement.state.length(entry.block) for entry in resident]
        known = dict(zip(resident, lengths, strict=True))
        for entry, length in known.items():
            if not entry.pin:
                entry.block.base = length - entry.block.meter.tokens
        return [known.get(entry, len(entry.history)) for entry in entries]

    def history(self, entry: Entry) -> History:
        with self._placement.apart_from_graphs():
            return self._placement.state.history(entry) if entry.block else entry.history

    def may_overflow(self, entries: list[Entry], room: int) -> bool:
        return any(length_bound(entry) + room > entry.longest for entry in entries)

    def release(self, changes: Changes, entries: list[Entry]) -> None:
        for entry in entries:
            self._placement.state.remove(changes, entry, NO_HISTORY)
            if entry.pin:
                self._placement.note_rows(changes, entry.pin, [entry.row])

    def update(
        self, changes: Changes, entry: Entry, settings: Settings, seed: int, history: History | None
    ) -> None:
        if entry.pin:  # any other is placed again by the next call that needs it
            wish = wish_for(self.vocabulary, entry, settings=settings, seed=seed, history=history)
            self._arrange_members(changes, [wish])
        elif history is not None:
            self._placement.state.remove(changes, entry, history)

    def open_batch(self, changes: Changes, pin: Pin) -> None:
        self._placement.open_batch(changes, pin)

    def assign(self, changes: Changes, pin: Pin, entries: list[Entry | None]) -> None:
        members = list(filter(None, entries))
        joining = [entry for entry in members if entry.pin is not pin]
        wishes = [wish_for(self.vocabulary, entry, pin=pin) for entry in joining]
        if wishes:
            self._arrange_members(changes, wishes, set(pin.members).difference(members))
        self._placement.note_rows(changes, pin, (0, len(entries) - 1))

    def close_batch(self, changes: Changes, pin: Pin) -> None:
        changes.call(self._placement.pinned.pop, pin)

    def settle(self) -> None:
        self._placement.settle()

    def limit_state(self, most_bytes: int) -> None:
        self._placement.most_words = min(self._placement.most_words, most_bytes // 4)

    def warm_up(self) -> None:
        self._planner.device.compile(self._planner.variants.every_kernel(self.plan))

    def memory(self) -> Memory:
        return self._placement.memory()

    def device_bytes(self) -> int:
        return 4 * self._placement.words

    @property
    def memory_limit(self) -> int | None:
        return self._placement.limit

    @memory_limit.setter
    def memory_limit(self, limit: int | None) -> None:
        self._placement.set_limit(limit)

    def trim(self) -> None:
        self._placement.trim()

    def suspend(self) -> None:
        self._placement.evict()
        self._placement.trim()

    def close(self, changes: Changes) -> None:
        self._placement.close(changes)
        self._queue.close()

    def _in_order(self, work: Callable[..., Any], call: Call, group: Group, *arguments: Any) -> Any:
        """Runs a call's work after its inputs' producers, and ahead of their next writers."""
        queue = self._queue
        on_device = queue.begin(call.inputs)
        if queue.capturing:
            _check_capture(call, group)
        if self._placement.pinned and not on_device:  # no array says which stream replays the graphs
            with queue.fenced():
                return work(call, group, *arguments)
        result = work(call, group, *arguments)
        queue.end()
        return result

    def _draw(self, call: Call, group: Group, library: Library) -> Output:
        located = self._locate(call, group)
        if located is None:
            needs = group.needs
            fields = Fields.of(call, len(group.entries), self.vocabulary.size, needs.top_n, needs.id_n)
            return self._draw_in_pages(call, group, self._queue.deliver(fields, library, fields.width))
        return self._answer(call, group, library, *located)

    def _draft(self, call: Call, group: Group, library: Library) -> Output:
        located = self._locate(call, group)
        if located is None:
            return drafts_of(call, group, self._histories(group.members), self.vocabulary, library)
        return self._answer(call, group, library, *located)

    def _answer(
        self, call: Call, group: Group, library: Library, workspace: Workspace, planned: Pieces
    ) -> Output:
        delivery = self._queue.deliver(planned.fields, library, planned.fields.width)
        self._run(call, group, workspace, planned, delivery)
        return delivery.output()

    def _edit_in_one_launch(self, call: Call, group: Group) -> bool:
        located = self._locate(call, group)
        if located is None or located[1].pieces[1:]:
            return False
        self._run(call, group, *located, None)
        return True

    def _locate(self, call: Call, group: Group) -> tuple[Workspace, Pieces] | None:
        """Places the rows and plans the call, unless they cannot all be on the device at once."""
        placement = self._placement
        if isinstance(group, Pin):
            count = len(group.entries)
            workspace, rows = (
                placement.pinned[group].workspace,
                Rows(0, count, count, group.needs, group.max_history),
            )
            if placement.limit is not None and not (
                self._queue.capturing or workspace.planned(call, rows, placement.limit)
            ):
                placement.trim()
            return workspace, self._plan(workspace, call, rows)
        workspace, placed = placement.workspace, group.placed
        if placed is None:
            placed = group.placed = self._note_places(group.entries, 0, group)
        if (
            placed
            and placed.meter.tokens + call.room <= placed.room
            and (planned := workspace.planned(call, placed.rows, placement.limit))
        ):
            if workspace.listed is not placed.blocks:
                workspace.list_blocks(placed.blocks)
            return workspace, planned
        scratch = self._least_scratch(call, group)
        if not self._admit(group.entries, call.room, scratch):
            return None
        group.placed = self._note_places(group.entries, 0, group)
        return self._list_and_plan(call, group.placed, scratch)

    def _list_and_plan(self, call: Call, placed: Placed | None, scratch: int) -> tuple[Workspace, Pieces]:
        assert placed
        placement = self._placement
        if placement.workspace.listed is not placed.blocks:
            placement.list_blocks(placed.blocks, scratch)
        return placement.workspace, self._plan(placement.workspace, call, placed.rows)

    def _plan(self, workspace: Workspace, call: Call, rows: Rows) -> Pieces:
        limit = self._placement.limit
        return workspace.planned(call, rows, limit) or workspace.cut(
            call, rows, limit, self._placement.spare_words()
        )

    def _run(
        self, call: Call, group: Group, workspace: Workspace, planned: Pieces, delivery: Delivery | None
    ) -> None:
        if not isinstance(group, Pin):
            group.placed.meter.tokens += call.room * call.append
        elif self._queue.capturing:
            workspace.captured.append(delivery)
            group.captured = True
        workspace.run(call, planned, self._placement.settle(), delivery)

    def _least_scratch(self, call: Call, group: Group) -> int:
        if self._placement.limit is None:
            return 0
        members = list(dict.fromkeys(group.members))
        layouts = [wish_for(self.vocabulary, entry, call.room).layout for entry in members]
        layouts += [entry.block.layout for entry in members if entry.block]
        count = len(group.entries)
        rows = Rows(0, count, count, group.needs, max(layout.capacity for layout in layouts))
        return self._placement.workspace.one_row_words(call, rows)

    def _admit(self, entries: list[Entry], room: int, scratch: int) -> bool:
        """Gives each entry a block with `room`, and leaves the workspace `scratch`, unless that cannot be."""
        placement = self._placement
        unplaced = [entry for entry in dict.fromkeys(entries) if not is_placed(entry, room, entry.pin)]
        if not unplaced and placement.limit is None:
            return True
        wished = [wish_for(self.vocabulary, entry, room) for entry in unplaced]
        moving = [entry for entry in unplaced if entry.block]
        if moving and placement.state.words_needed(wished) > placement.state.words:
            # Growing waits for the device anyway, and the bounds may be far above the lengths.
            self.lengths(moving)
            unplaced = [entry for entry in unplaced if not is_placed(entry, room, entry.pin)]
            wished = [wish_for(self.vocabulary, entry, room) for entry in unplaced]
        changes = self.ledger.changes()
        if not placement.arrange(changes, wished, entries, room, scratch):
            return False
        changes.commit()
        placement.settle()
        return True

    def _note_places(self, entries: list[Entry], first: int, whole: Group) -> Placed | None:
        """Brings the records up to date. None if some entry needs another block."""
        whole.placed = None  # the blocks are about to leave its meter
        if not all(map(_BLOCK_OF, entries)):
            return None
        meter, room, longest, blocks = Meter(), MAX_HISTORY, 0, []
        for entry in entries:
            block = entry.block
            stale = block.settings is not entry.settings or block.seed != entry.seed
            if stale and not self._placement.state.rewrite_record(entry):
                return None
            block.base = base = block.base + block.meter.tokens
            block.meter, capacity = meter, block.layout.capacity
            if capacity > longest:
                longest = capacity
            if capacity - base < room and not entry.pin and capacity < MAX_HISTORY:
                room = capacity - base
            blocks.append(block.at)
        needs = whole.needs
        longest = 0 if needs.scoring.isdisjoint(_REMEMBERING) else longest
        return Placed(blocks, Rows(first, len(entries), len(whole.entries), needs, longest), meter, room)

    def _draw_in_pages(self, call: Call, group: Group, delivery: Delivery) -> Output:
        """Runs of rows take turns on the device. The host then appends every row's tokens."""
        entries, scores = group.members, call.action == Action.SCORE  # whose sequences end with the call
        looking = call if scores else replace(call, append=False)
        self.lengths(entries)
        scratch = self._least_scratch(call, group)
        values = {}
        for first, page in list(self._pages(entries, call.room, scratch)):
            self._admit(page, call.room, scratch)
            workspace, planned = self._list_and_plan(looking, self._note_places(page, first, group), scratch)
            workspace.run(looking, planned, self._placement.settle(), delivery)
            for entry in () if scores else page:
                if entry.block.layout.running_at:
                    values[entry] = self._placement.state.values_ahead(entry.block, call.positions)
        output = delivery.output()
        if call.append and not scores:
            drawn = np.array(output.head()[: len(entries) * call.positions]).reshape(len(entries), -1)
            histories = self._histories(entries)
            extended = {}
            for entry, tokens in zip(entries, drawn, strict=True):
                history, kept = histories[entry], tokens[tokens >= 0]
                if stop_token(entry.settings, history.tokens, entry.prompt_length) is None:
                    extended[entry] = history.extended(
                        kept, values[entry][: len(kept)] if entry in values else None
                    )
            self._rewrite(extended)
        return output

    def _pages(self, entries: list[Entry], room: int, scratch: int) -> Iterator[tuple[int, list[Entry]]]:
        placement = self._placement
        fixed, first, end, words = placement.packed_words([]), 0, 0, 0
        for entry, own_rows in groupby(entries):
            row, end = end, end + len(list(own_rows))
            size = 0 if entry.pin else wish_for(self.vocabulary, entry, room).layout.words
            if not placement.could_hold(fixed + size, scratch + table_words(end - row)):
                raise placement.too_tight("one row", fixed + size + scratch + table_words(end - row))
            if not placement.could_hold(fixed + words + size, scratch + table_words(end - first)):
                yield first, entries[first:row]
                first, words = row, 0
            words += size
        yield first, entries[first:]

    def _histories(self, entries: list[Entry]) -> dict[Entry, History]:
        if sum(1 for entry in entries if entry.block) <= _FEW_HISTORIES:
            return {entry: self.history(entry) for entry in entries}
        with self._placement.apart_from_graphs():
            resident = self._placement.state.histories()
        return {entry: resident.get(entry, entry.history) for entry in entries}

    def _rewrite(self, histories: dict[Entry, History]) -> None:
        """Gives sequences other histories, all at once. Those outside a batch wait on the host."""
        changes, state = self.ledger.changes(), self._placement.state
        members = [
            wish_for(self.vocabulary, entry, history=each) for entry, each in histories.items() if entry.pin
        ]
        if members:
            self._arrange_members(changes, members)
        for entry, history in histories.items():
            if not entry.pin:
                state.remove(changes, entry, history)
        changes.commit()

    def _arrange_members(
        self, changes: Changes, wishes: list[Wish], leaving: set[Entry] | None = None
    ) -> None:
        if not self._placement.arrange(changes, wishes, leaving=leaving or ()):
            raise self._placement.too_tight("the batch", self._placement.packed_words(wishes, leaving or ()))
