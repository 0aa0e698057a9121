"""Brings one row and its sequence to the host, and asks the CPU backend for the token."""

from __future__ import annotations

from copy import copy
from typing import Any

from ..backends.queue import Buffer
from ..engine.ledger import Entry, Group
from ..engine.runtime import Runtime
from ..inputs.array_libraries import NUMPY, Kompute
from ..inputs.calls import Call, TokenRange, draw_call
from ..inputs.matrices import ITEM_BYTES, Matrix, read_floats
from ..layout.results import Status
from ..rules.history import History


def _downloaded(matrix: Matrix) -> Matrix:
    """A `kp.Tensor` has no way to the host but its device's queue."""
    words = -(-matrix.rows * matrix.width * ITEM_BYTES[matrix.dtype] // 4)
    queue = matrix.library.backend.queue()
    try:
        data = queue.read(Buffer(matrix.address, words), 0, words)
    finally:
        queue.close()
    data = data.view("uint16" if matrix.dtype == "bfloat16" else matrix.dtype)
    return Matrix(matrix.name, NUMPY, data[: matrix.width], matrix.dtype)


def host_call(logits: Any, vocabulary: TokenRange, mask: Any, unconditional: Any) -> Call:
    call = draw_call(read_floats("logits", logits), 1, vocabulary.size, mask, unconditional)
    call.append = False
    for name, matrix in call.inputs.items():
        if isinstance(matrix.library, Kompute):
            call.inputs[name] = _downloaded(matrix)
        elif matrix.address is not None:
            matrix.move_to_host()
    return call


def detached(entry: Entry, history: History) -> Entry:
    """A copy for the host, which nothing that happens to the sequence changes."""
    entry = copy(entry)
    entry.history, entry.block = history, None
    return entry


def outcome_of(call: Call, entry: Entry, vocabulary: TokenRange) -> tuple[int, Status]:
    token, status = Runtime(vocabulary, "cpu", "auto").draw(call, Group([entry])).head()[:2]
    return token, Status(status)
