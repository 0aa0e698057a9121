"""A step whose checks and planning are done, which take longer than its kernels."""

from __future__ import annotations

from typing import Any

from ..backends.queue import Buffer, Program, Queue
from ..backends.results import Delivery, Output
from ..inputs.matrices import Matrix
from ..layout.arguments import SLOTS
from ..layout.results import Fields

_LOGITS = SLOTS["logits"]


class ReadyStep:
    """Runs one piece for any sequences with the same needs. Its only input is logits like `logits`."""

    def __init__(
        self,
        queue: Queue,
        program: Program,
        matrix: Matrix,
        logits: Any,
        staging: Buffer | None,
        columns: int,
        fields: Fields,
    ) -> None:
        self._queue, self._program, self._matrix, self._fields = queue, program, matrix, fields
        self._library, self._form = matrix.library, matrix.library.form(logits)[0]
        self._staging, self._columns = staging, (..., slice(columns))
        self._at = None if staging else queue.address(matrix, 0)[1]
        self._handle: Any = None
        self._delivery: Delivery | None = None
        matrix.data = matrix.address = None  # the caller's logits must not be kept alive

    def begin(self, logits: Any) -> bool:
        """False if these logits need the whole path."""
        queue, library, matrix = self._queue, self._library, self._matrix
        form, matrix.address = library.form(logits)
        if form != self._form or not queue.resume(library):
            return False
        if self._staging:
            return True
        self._handle, at = queue.address(matrix, 0)
        return at == self._at

    def run(self, logits: Any, handles: list[Any]) -> Output:
        queue = self._queue
        handles[_LOGITS] = (
            queue.stage(self._staging, logits[self._columns]) if self._staging else self._handle
        )
        if (delivery := self._delivery) is None:
            delivery = queue.deliver(self._fields, self._library, 0)
            self._delivery = delivery if delivery.reusable else None
        self._program([*handles, *delivery.bind(0, self._fields.rows)])
        return delivery.output()
