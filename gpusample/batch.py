"""Rows whose memory and launches stay fixed, so that a CUDA graph can replay them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from .engine.base import Entry, Group, Pin
from .engine.runtime import Runtime
from .errors import ParameterError
from .features import check_within
from .sequence import Sequence, entries_of, listed


class Batch:
    """Stands in for a list of sequences. `Sampler.batch` makes one, with every row idle."""

    def __init__(self, runtime: Runtime, pin: Pin) -> None:
        self._runtime, self._pin = runtime, pin
        self._sequences: list[Sequence | None] = []  # keeps the members from being collected
        with runtime.locked():
            engine, group = runtime.engine_for(), Group([None] * pin.rows, pin)
            try:
                engine.pin(group)
            except BaseException:
                engine.unpin(pin)
                raise
            runtime.batches[pin] = group

    def assign(self, sequences: Iterable[Sequence | None]) -> None:
        """Sets the members, between replays. None is an idle row, and so is any row past the list's end."""
        sequences, pin, runtime = listed(sequences), self._pin, self._runtime
        if len(sequences) > pin.rows:
            raise ParameterError(
                "sequences", f"sequences lists {len(sequences)} rows, but the batch has {pin.rows}"
            )
        with runtime.locked():
            engine = runtime.engine
            before = self._group(runtime)
            idle: list[Entry | None] = [None] * (pin.rows - len(sequences))
            after = Group(entries_of(runtime, sequences, idle_rows=True) + idle, pin)
            staying = set(before.members)
            self._check_newcomers(Group([entry for entry in after.members if entry not in staying]))
            self._set_limits(before, after)
            try:
                engine.pin(after)
            except BaseException:
                self._set_limits(after, before)
                engine.pin(before)
                raise
            runtime.batches[pin], self._sequences = after, sequences

    def close(self) -> None:
        """Frees the batch's memory and lets its members go. Do not replay its graphs afterwards."""
        runtime = self._runtime
        if self._pin in runtime.batches and not runtime.engine.device.forked:
            with runtime.locked():
                engine = runtime.engine
                self.assign([])
                del runtime.batches[self._pin]
                engine.unpin(self._pin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _group(self, runtime: Runtime) -> Group:
        group = runtime.batches.get(self._pin)
        if group is None:
            problem = "is closed" if runtime is self._runtime else "belongs to another Sampler"
            raise ParameterError("sequences", f"the batch given as sequences {problem}")
        return group

    def _check_newcomers(self, newcomers: Group) -> None:
        for entry in newcomers.members:
            if entry.limit is not None:
                raise ParameterError(
                    "sequences", "one of the sequences is in another batch; take it out first"
                )
            check_within(entry.features, self._pin.features)
        longest = max(self._runtime.engine.lengths(newcomers), default=0)
        if longest > self._pin.max_history:
            message = (
                f"a history of {longest} tokens is above the batch's max_history of {self._pin.max_history}"
            )
            raise ParameterError("max_history", message)

    def _set_limits(self, leaving: Group, joining: Group) -> None:
        for entry in leaving.members:
            entry.limit = None
        for entry in joining.members:
            entry.limit = self._pin.max_history
        self._runtime.engine.changed()
