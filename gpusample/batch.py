"""Rows whose memory and launches stay fixed, so that a CUDA graph can replay them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from .engine.ledger import Pin
from .engine.runtime import Runtime
from .errors import ParameterError
from .sequence import Sequence, entries_of, listed


class Batch:
    """Stands in for a list of sequences. `Sampler.batch` makes one, with every row idle."""

    def __init__(self, runtime: Runtime, pin: Pin) -> None:
        self._runtime, self._pin = runtime, pin
        self._sequences: list[Sequence | None] = []  # keeps the members from being collected
        with runtime.lock:
            runtime.enter()
            runtime.open_batch(pin)

    def assign(self, sequences: Iterable[Sequence | None]) -> None:
        """Sets the members, between replays. None is an idle row, and so is any row past the list's end."""
        sequences, runtime = listed(sequences), self._runtime
        with runtime.lock:
            runtime.enter()
            pin = self._open_pin(runtime)
            rows = len(pin.entries)
            if len(sequences) > rows:
                raise ParameterError(
                    "sequences", f"sequences lists {len(sequences)} rows, but the batch has {rows}"
                )
            entries = entries_of(runtime, sequences, idle_rows=True) + [None] * (rows - len(sequences))
            changes = runtime.ledger.changes()
            changes.set(self, _sequences=sequences)
            runtime.assign(changes, pin, entries)

    def close(self) -> None:
        """Frees the batch's memory and lets its members go. Do not replay its graphs afterwards."""
        with self._runtime.lock:
            if self._runtime.usable:
                self._runtime.enter()
                self._runtime.close_batch(self._pin)
                self._sequences = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # A graph that captured the batch may still be replayed. Ctrl-C may have cut __init__ short.
        if hasattr(self, "_pin") and self._pin in self._runtime.ledger.pins and not self._pin.captured:
            self._runtime.abandoned.append(self._pin)

    def _open_pin(self, runtime: Runtime) -> Pin:
        if self._pin not in runtime.ledger.pins:
            problem = "is closed" if runtime is self._runtime else "belongs to another Sampler"
            raise ParameterError("sequences", f"the batch given as sequences {problem}")
        return self._pin
