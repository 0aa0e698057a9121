"""Scratch memory, and calls cut into pieces that fit in it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ..backends.queue import UNBOUND, Buffer, Program, Queue
from ..backends.results import Delivery
from ..errors import MemoryLimitError
from ..inputs.calls import Action, Call
from ..inputs.matrices import ITEM_BYTES
from ..layout.arguments import INPUTS, SLOTS
from ..layout.results import Fields
from ..layout.sizes import round_up
from .draw_plan import DrawPlan, Rows
from .planner import Planner

_USUAL_WORDS = 64 << 20  # a larger batch gains little from one piece
_INDEXABLE = 1 << 30  # kernels index with 32 bits, and count a wide token twice
_MOST_PLANS = 1024
_FORM, _WORDS = attrgetter("form"), attrgetter("words")
_KIND = attrgetter("action", "append", "expansion", "keeps", "is_tree", "positions", "min_match")
_NO_INPUTS, _NO_RESULTS = (UNBOUND,) * len(INPUTS), (UNBOUND,) * 3


class _Share(NamedTuple):
    """A piece's part of one input."""

    name: str
    slot: int
    part: tuple[slice, slice]  # of an input on the host, which goes through `staging`
    staging: Buffer | None
    element: int  # the first, of one on the device


class Piece(NamedTuple):
    first_row: int
    rows: int
    shares: list[_Share]
    program: Program


class Pieces(NamedTuple):
    """A call that needs several pieces changes no history in them, but all together in `closing`."""

    pieces: list[Piece]
    closing: Program | None
    fields: Fields


@dataclass(eq=False)
class Scratch:
    """Buffers, and what was planned to fit in them. Other buffers make another Scratch."""

    buffers: dict[str, Buffer] = field(default_factory=dict)
    plans: dict[tuple[Any, ...], Any] = field(default_factory=dict)

    def remember(self, key: tuple[Any, ...], plan: Any) -> None:
        if len(self.plans) >= _MOST_PLANS:
            del self.plans[next(iter(self.plans))]
        self.plans[key] = plan


def _columns(call: Call, name: str, vocab_size: int) -> int:
    matrix = call.inputs[name]
    if name in ("tokens", "parents"):
        return matrix.width
    return -(-vocab_size // 32) if name == "mask" and matrix.dtype != "bool" else vocab_size


def _rows_each(call: Call, name: str) -> int:
    """Rows of an input per sequence; 0 if all share one."""
    if call.inputs[name].rows == 1:
        return 0
    return {"tokens": 1, "parents": 1, "draft_probs": call.positions - 1}.get(name, call.positions)


def _key(call: Call, rows: Rows, limit: int | None) -> tuple[Any, ...]:
    return _KIND(call), rows, limit, *map(_FORM, call.inputs.values())


def _logprob_sizes(call: Call, rows: Rows) -> tuple[int, ...]:
    return (rows.needs.top_n, rows.needs.id_n) if call.draws else ()


def table_words(rows: int) -> int:
    return round_up(rows, 64)


class Workspace:
    """A sampler has one, and so has each batch. `table` says where each row's block begins."""

    def __init__(self, queue: Queue, planner: Planner) -> None:
        self._queue, self._planner, self._vocab_size = queue, planner, planner.vocabulary.size
        self._largest = planner.limits.buffer_bytes // 4
        self.table: Buffer | None = None
        self.listed: list[int] | None = None  # what `_listing` is known to stand for
        self._listing: Any = None
        self.scratch = Scratch()
        # Whatever a graph points into stays for the workspace's life.
        self.captured: list[Delivery | None] = []
        self._retired: set[Buffer] = set()

    @property
    def words(self) -> int:
        return self.table_words + sum(map(_WORDS, self._retired.union(self.scratch.buffers.values())))

    @property
    def table_words(self) -> int:
        return self.table.words if self.table else 0

    @property
    def host_words(self) -> int:
        return sum(buffer.host_words for buffer in (self.table, *self.scratch.buffers.values()) if buffer)

    def list_blocks(self, blocks: list[int]) -> None:
        self.listed = None
        if self.table is None or self.table.words < len(blocks):
            self.table = self._listing = None
            self.table = self._queue.allocate_stage(table_words(len(blocks)))
        self._listing = self._queue.table(self.table, blocks)
        self.listed = blocks

    def fix_table(self, blocks: list[int]) -> None:
        """For a batch: kernels read the table as it is when they run, also in a graph."""
        self.table = self._queue.allocate(table_words(len(blocks)))
        self._queue.write(self.table, 0, np.array(blocks, np.uint32))
        self._listing = self._queue.table(self.table)

    def reserve_scratch(self, row_words: int, rows: int, allowed: int) -> None:
        rows = max(1, min(rows, min(allowed, _USUAL_WORDS, self._largest) // row_words))
        self._reserve({"scratch": rows * row_words}, generous=False)

    def one_row_words(self, call: Call, rows: Rows) -> int:
        """The least scratch that the call can make do with."""
        return sum(self._needs(call, self._plan(call, rows, frugal=True), 1).values())

    def planned(self, call: Call, rows: Rows, limit: int | None) -> Pieces | None:
        return self.scratch.plans.get(_key(call, rows, limit))

    def cut(self, call: Call, rows: Rows, limit: int | None, spare: int) -> Pieces:
        """Plans the rows in pieces. Under a limit, the workspace may grow by `spare` words."""
        allowed = None if limit is None else self.words + spare
        plan = self._plan(call, rows, frugal=limit is not None)
        fields = Fields.of(call, rows.total, self._vocab_size, *_logprob_sizes(call, rows))
        in_turn = call.action == Action.SCORE and call.append
        at_once = self._rows_at_once(call, plan, 1 if in_turn else rows.size, fields.width, allowed)
        needs = self._needs(call, plan, at_once)
        growth = sum(words for name, words in needs.items() if words > self._size(name))
        if allowed is not None and self.words + growth > allowed and not self.captured:
            self.scratch = Scratch()
        self._reserve(needs, generous=allowed is None)
        closing = None
        if at_once < rows.size and call.draws and call.append and not in_turn:
            plan = self._plan(replace(call, append=False), rows, frugal=limit is not None)
            closing = self._queue.load(self._planner.append_results(call, rows.size))
        starts = range(0, rows.size, at_once)
        pieces = [
            self._piece(call, plan, rows.first + done, min(at_once, rows.size - done), done)
            for done in starts
        ]
        planned = Pieces(pieces, closing, fields)
        self.scratch.remember(_key(call, rows, limit), planned)
        return planned

    def handles(self, state: Any, results: tuple[Any, Any, Any] = _NO_RESULTS) -> list[Any]:
        """For every buffer but the inputs."""
        scratch = self.scratch.buffers.get("scratch")
        return [*_NO_INPUTS, self._listing, state, scratch.handle if scratch else UNBOUND, *results]

    def run(self, call: Call, planned: Pieces, state: Any, delivery: Delivery | None) -> None:
        queue = self._queue
        for first_row, rows, shares, program in planned.pieces:
            results = delivery.bind(first_row, rows) if delivery else _NO_RESULTS
            handles = self.handles(state, results)
            for name, slot, part, staging, element in shares:
                matrix = call.inputs[name]
                handles[slot] = (
                    queue.stage(staging, matrix.data[part]) if staging else queue.address(matrix, element)[0]
                )
            program(handles)
            if delivery:
                delivery.collect(first_row, rows)
        if planned.closing:
            planned.closing(self.handles(state, results))

    def _plan(self, call: Call, rows: Rows, *, frugal: bool) -> DrawPlan | None:
        return DrawPlan(self._planner, call, rows, frugal=frugal) if call.draws else None

    def _needs(self, call: Call, plan: DrawPlan | None, rows: int) -> dict[str, int]:
        """The words of scratch, and of staging for each host input, that a piece of `rows` needs."""
        needs = {"scratch": rows * plan.row_words if plan else 0}
        for name, matrix in call.inputs.items():
            if matrix.address is None:
                elements = max(rows * _rows_each(call, name), 1) * _columns(call, name, self._vocab_size)
                needs[name] = round_up(elements * ITEM_BYTES[matrix.dtype], 16) // 4
        return needs

    def _size(self, name: str) -> int:
        buffer = self.scratch.buffers.get(name)
        return buffer.words if buffer else 0

    def _rows_at_once(
        self, call: Call, plan: DrawPlan | None, rows: int, width: int, allowed: int | None
    ) -> int:
        one_row = self._needs(call, plan, 1)
        widest = max(*one_row.values(), width, 1)
        if widest > self._largest:
            raise MemoryLimitError(
                f"one row needs a buffer of {4 * widest} bytes, and this device allows {4 * self._largest}; "
                "use fewer drafts, or the select plan"
            )
        most = self._planner.limits.groups if call.draws else rows
        rows = min(rows, most, max(1, min(self._largest, _USUAL_WORDS) // widest))
        for name, matrix in call.inputs.items():
            span = matrix.stride * _rows_each(call, name)
            if span - matrix.stride > _INDEXABLE:
                raise matrix.refusal(
                    f"has rows {matrix.stride} elements apart, too far to index; make it contiguous"
                )
            rows = min(rows, max(1, _INDEXABLE // max(span, 1)))
        needed = sum(one_row.values())
        if allowed is None or not needed:
            return rows
        as_they_are = min(self._size(name) // words for name, words in one_row.items() if words)
        afresh = (allowed - (self.words if self.captured else self.table_words)) // needed
        if max(as_they_are, afresh) < 1:
            raise MemoryLimitError(
                f"one row needs {4 * needed} bytes of scratch, more than memory_limit leaves; raise it"
            )
        return min(rows, max(as_they_are, afresh))

    def _reserve(self, needs: dict[str, int], generous: bool) -> None:
        for name, words in needs.items():
            had = self._size(name)
            if words <= had:
                continue
            if had:
                if generous:  # a batch that grows a row at a time must not reallocate each time
                    words = max(words, min(had * 5 // 4, _USUAL_WORDS, self._largest))
                if self.captured:
                    self._retired.add(self.scratch.buffers[name])
                self.scratch = Scratch(
                    {other: each for other, each in self.scratch.buffers.items() if other != name}
                )
            allocate = self._queue.allocate_stage if name in INPUTS else self._queue.allocate
            self.scratch.buffers[name] = allocate(words)

    def _piece(self, call: Call, plan: DrawPlan | None, first_row: int, rows: int, blocks_at: int) -> Piece:
        shares, placements = [], {"blocks_at": blocks_at}
        for name, matrix in call.inputs.items():
            each, columns = _rows_each(call, name), _columns(call, name, self._vocab_size)
            part = slice(first_row * each, max((first_row + rows) * each, 1))
            on_host = matrix.address is None
            staging = self.scratch.buffers[name] if on_host else None
            share = _Share(name, SLOTS[name], (part, slice(columns)), staging, part.start * matrix.stride)
            placements[f"{name}_at"] = 0 if on_host else self._queue.address(matrix, share.element)[1]
            placements[f"{name}_stride"] = (columns if on_host else matrix.stride) * (
                part.stop - part.start > 1
            )
            shares.append(share)
        launches = (
            plan.launches(first_row, rows, placements)
            if plan
            else self._planner.on_histories(call, rows, placements)
        )
        return Piece(first_row, rows, shares, self._queue.load(launches))
