"""A decoding loop's next step, which differs from its last only in where the logits lie."""

from __future__ import annotations

from typing import Any

from ..arguments import INPUTS
from ..backends.base import Delivery, Queue
from ..calls import Call
from ..result import Fields, Output
from .base import Group
from .workspace import Ready

_LOGITS = INPUTS.index("logits")


class Repeat:
    """Runs a step of one piece again, without its checks and planning, which take longer than the kernels.

    Its engine drops it at any other work on the device.
    """

    def __init__(
        self, queue: Queue, call: Call, group: Group, logits: Any, fields: Fields, ready: Ready
    ) -> None:
        matrix = call.inputs["logits"]
        self.group, self.push = group, call.push
        self._program, self._handles, self._staging, columns = ready
        self._queue, self._matrix, self._library = queue, matrix, matrix.library
        self._type, self._form = type(logits), matrix.library.form(logits)[0]
        self._fields, self._outputs = fields, slice(len(self._handles), None)
        self._delivery: Delivery | None = None
        self._columns = ..., slice(columns)
        self._at = None if matrix.address is None else queue.address(matrix, 0)[1]
        matrix.data = None  # the caller's logits must not be kept alive

    def run(self, logits: Any) -> Output | None:
        """None, with nothing done, if these logits need the whole path."""
        if type(logits) is not self._type:
            return None
        queue, library, matrix, handles = self._queue, self._library, self._matrix, self._handles
        form, matrix.address = library.form(logits)
        if form != self._form or not queue.resume(library):
            return None
        if self._staging:
            handles[_LOGITS] = queue.stage(self._staging, logits[self._columns])
        else:
            handles[_LOGITS], at = queue.address(matrix, 0)
            if at != self._at:
                return None
        if (delivery := self._delivery) is None:
            delivery = queue.deliver(self._fields, library, 0)
            self._delivery = delivery if delivery.reusable else None
            handles[self._outputs] = delivery.bind(0, matrix.rows)
        self._program(handles)
        return delivery.output()
