"""Scratch memory, and calls cut into pieces that fit in it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..arguments import INPUTS
from ..arrays import ITEM_BYTES, Matrix
from ..backends.base import Buffer, Delivery, Program, Queue
from ..calls import Call
from ..errors import MemoryLimitError
from ..planner import Placement, Plan, Planner, Rows
from ..records import round_up

_SLOT = {name: slot for slot, name in enumerate(INPUTS)}
_USUAL_WORDS = 64 << 20  # a larger batch gains little from one piece
_INDEXABLE = 1 << 30  # kernels index with 32 bits, and count a wide token twice
_MOST_PLANS = 256


class _Share(NamedTuple):
    """A piece's part of one input."""

    name: str
    slot: int
    rows: slice
    columns: int
    element: int


class Piece(NamedTuple):
    first_row: int
    rows: int
    shares: list[_Share]
    program: Program


class Ready(NamedTuple):
    """A piece that lacks only its logits and a place for its results."""

    program: Program
    handles: list[Any]
    staging: Buffer | None
    columns: int


def _columns(matrix: Matrix, name: str, vocab_size: int) -> int:
    if name == "tokens":
        return matrix.width
    return -(-vocab_size // 32) if name == "mask" and matrix.dtype != "bool" else vocab_size


def _rows_each(call: Call, name: str) -> int:
    """Rows of an input per sequence; 0 if all share one."""
    if call.inputs[name].rows == 1:
        return 0
    return {"tokens": 1, "draft_probs": call.positions - 1}.get(name, call.positions)


def buffer_needs(call: Call, plan: Plan, vocab_size: int, rows: int) -> dict[str, int]:
    """The words of scratch, and of staging for each host input, that a piece of `rows` needs."""
    needs = {"scratch": rows * plan.row_words}
    for name, matrix in call.inputs.items():
        if matrix.address is None:
            elements = max(rows * _rows_each(call, name), 1) * _columns(matrix, name, vocab_size)
            needs[name] = round_up(elements * ITEM_BYTES[matrix.dtype], 16) // 4
    return needs


def table_words(rows: int) -> int:
    return round_up(rows, 64)


class Workspace:
    """A sampler has one, and so has each batch."""

    def __init__(self, queue: Queue, planner: Planner) -> None:
        self._queue, self._planner, self._vocab_size = queue, planner, planner.vocabulary.size
        self._largest = planner.limits.buffer_bytes // 4
        self._buffers: dict[str, Buffer] = {}
        self._pieces: dict[tuple[Any, ...], list[Piece]] = {}
        # Whatever a graph points into stays for the workspace's life.
        self.captured: list[Delivery | None] = []
        self._retired: list[Buffer] = []

    @property
    def words(self) -> int:
        return sum(buffer.words for buffer in (*self._buffers.values(), *self._retired))

    @property
    def table_words(self) -> int:
        return self._size("blocks")

    @property
    def host_words(self) -> int:
        return sum(buffer.host_words for buffer in self._buffers.values())

    def clear(self) -> None:
        self._pieces.clear()
        self._buffers.clear()

    def set_blocks(self, blocks: list[int]) -> None:
        self._reserve({"blocks": table_words(len(blocks))}, generous=False)
        self._queue.write(self._buffers["blocks"], 0, np.array(blocks, np.uint32))

    def reserve_scratch(self, row_words: int, rows: int, allowed: int) -> None:
        rows = max(1, min(rows, min(allowed, _USUAL_WORDS, self._largest) // row_words))
        self._reserve({"scratch": rows * row_words}, generous=False)

    def cached(self, call: Call, rows: Rows) -> list[Piece] | None:
        return self._pieces.get(self._key(call, rows))

    def cut(self, call: Call, rows: Rows, allowed: int | None) -> list[Piece]:
        """Plans the rows in pieces, with buffers that bring the workspace to at most `allowed` words."""
        plan = Plan(self._planner, call, rows, frugal=allowed is not None)
        at_once = self._rows_at_once(call, plan, rows.size, allowed)
        needs = buffer_needs(call, plan, self._vocab_size, at_once)
        growth = sum(words for name, words in needs.items() if words > self._size(name))
        if allowed is not None and self.words + growth > allowed and not self.captured:
            self._buffers = {"blocks": self._buffers["blocks"]}
            self._pieces.clear()
            self._queue.forget()
        self._reserve(needs, generous=allowed is None)
        pieces = [
            self._piece(call, plan, rows.first + done, min(at_once, rows.size - done), done)
            for done in range(0, rows.size, at_once)
        ]
        if len(self._pieces) >= _MOST_PLANS:
            self._pieces.clear()
        self._pieces[self._key(call, rows)] = pieces
        return pieces

    def run(self, call: Call, pieces: list[Piece], state: Any, delivery: Delivery | None) -> None:
        queue, buffers = self._queue, self._buffers
        own = self._own_handles(state)
        for first_row, rows, shares, program in pieces:
            handles: list[Any] = [None] * len(INPUTS)
            for name, slot, part, columns, element in shares:
                matrix = call.inputs[name]
                if matrix.address is None:
                    handles[slot] = queue.stage(buffers[name], matrix.data[part, :columns])
                else:
                    handles[slot] = queue.address(matrix, element)[0]
            program([*handles, *own, *(delivery.bind(first_row, rows) if delivery else (None, None, None))])
            if delivery:
                delivery.collect(first_row, rows)

    def ready(self, call: Call, piece: Piece, state: Any) -> Ready:
        staging = self._buffers["logits"] if call.inputs["logits"].address is None else None
        handles = [None] * len(INPUTS) + self._own_handles(state)
        return Ready(piece.program, handles, staging, self._vocab_size)

    def _own_handles(self, state: Any) -> list[Any]:
        scratch = self._buffers.get("scratch")
        return [self._buffers["blocks"].handle, state, scratch and scratch.handle]

    def _key(self, call: Call, rows: Rows) -> tuple[Any, ...]:
        key: tuple[Any, ...] = call.action, call.positions, call.push, call.expansion, rows
        for name, matrix in call.inputs.items():
            at = None if matrix.address is None else self._queue.address(matrix, 0)[1]
            key += name, matrix.dtype, matrix.rows, matrix.width, matrix.stride, at
        return key

    def _size(self, name: str) -> int:
        return self._buffers[name].words if name in self._buffers else 0

    def _rows_at_once(self, call: Call, plan: Plan, rows: int, allowed: int | None) -> int:
        one_row = buffer_needs(call, plan, self._vocab_size, 1)
        widest = max(*one_row.values(), self._vocab_size if call.expansion else 1)
        if widest > self._largest:
            raise MemoryLimitError(
                f"one row needs a buffer of {4 * widest} bytes, and this device allows {4 * self._largest}; "
                "use fewer drafts, or the select plan"
            )
        rows = min(rows, self._planner.limits.groups, max(1, min(self._largest, _USUAL_WORDS) // widest))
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
            old = self._buffers.get(name)
            if words <= (old.words if old else 0):
                continue
            if old:
                if generous:  # a batch that grows a row at a time must not reallocate each time
                    words = max(words, min(old.words * 5 // 4, _USUAL_WORDS, self._largest))
                self._retired += [old] if self.captured else []
                del self._buffers[name], old
                self._pieces.clear()  # they would lack the buffer, should the allocation fail
                self._queue.forget()
            self._buffers[name] = (self._queue.allocate_stage if name in _SLOT else self._queue.allocate)(
                words
            )

    def _piece(self, call: Call, plan: Plan, first_row: int, rows: int, blocks_at: int) -> Piece:
        shares, placements = [], {}
        for name, matrix in call.inputs.items():
            each, columns = _rows_each(call, name), _columns(matrix, name, self._vocab_size)
            part = slice(first_row * each, max((first_row + rows) * each, 1))
            share = _Share(name, _SLOT[name], part, columns, part.start * matrix.stride)
            at, stride = (
                (0, columns)
                if matrix.address is None
                else (self._queue.address(matrix, share.element)[1], matrix.stride)
            )
            shares.append(share)
            placements[name] = Placement(at, stride if part.stop - part.start > 1 else 0)
        return Piece(
            first_row, rows, shares, self._queue.load(plan.launches(first_row, rows, blocks_at, placements))
        )
