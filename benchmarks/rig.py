"""A sampler set up for one cell, on any backend, and the check of its tokens."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import gpusample as gs

from .inputs import Arguments, argument_sets, history
from .workloads import Cell, row_params

_Input = TypeVar("_Input")

CHECKED_ROWS = (0, 7, 63, 255)  # the last row of each batch size
_MIXED_CHECKED_ROWS = (0, 1, 2, 3, 4, 63)  # one of each kind
_references: dict[tuple[Cell, int], list[int]] = {}


class WrongTokensError(Exception):
    """A backend disagrees with the CPU reference, so its time would mean nothing."""


class Rig:
    """`rows` picks which of the cell's rows get a sequence; by default all do."""

    def __init__(self, cell: Cell, backend: str, rows: Sequence[int] | None = None, plan: str = "") -> None:
        self.cell, self.spec = cell, cell.spec
        self.sampler = gs.Sampler(cell.vocab, backend=backend, plan=plan or self.spec.plan)
        self.sequences = [
            self.sampler.add(
                row_params(cell.workload, row),
                history(self.spec.history, cell.vocab, row) if self.spec.history else (),
            )
            for row in (range(cell.rows) if rows is None else rows)
        ]
        self.members: list[gs.Sequence] | gs.Batch = self.sequences

    def pin(self, calls: int) -> None:
        """Moves the sequences into a `Batch` with room for this many calls."""
        longest = self.spec.history + (calls + 1) * (self.spec.drafts + 1)
        self.members = self.sampler.batch(self.cell.rows, like=self.spec.params, max_history=longest)
        self.members.assign(self.sequences)

    def call(self, arguments: Arguments) -> gs.Result | gs.Verified:
        if not self.spec.drafts:
            return self.sampler.step(arguments.logits, self.members, mask=arguments.mask)
        draft_probs = arguments.draft_probs if self.spec.draft_probs else None
        return self.sampler.verify(
            arguments.logits,
            self.members,
            arguments.drafts,
            draft_probs=draft_probs,
            parents=arguments.parents,
            method=self.spec.method,
        )

    def rewind(self, counts: Any) -> None:
        self.sampler.rewind(self.members, counts)

    def check(self, calls: int) -> None:
        """Compares the histories, after this many calls that began at the first set, with the reference."""
        for row in _MIXED_CHECKED_ROWS if self.cell.workload == "mixed" else CHECKED_ROWS:
            if row < self.cell.rows:
                tokens, expected = self.sequences[row].tokens, _reference(self.cell, row)
                if tokens[: len(expected)] != expected:
                    raise WrongTokensError(f"row {row} began {tokens[:5]}; the CPU reference has {expected}")
                if not calls <= len(tokens) <= calls * (self.spec.drafts + 1):
                    raise WrongTokensError(f"row {row} has {len(tokens)} tokens after {calls} calls")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.sampler.close()


def _reference(cell: Cell, row: int) -> list[int]:
    key = cell._replace(rows=0), row
    if key not in _references:
        first = argument_sets(cell)[0]
        with Rig(cell, "cpu", [row], plan="sort") as rig:
            rig.call(Arguments(*(None if array is None else array[row : row + 1].cpu() for array in first)))
            _references[key] = rig.sequences[0].tokens
    return _references[key]


def wall_time(call: Callable[[_Input], object], sets: Sequence[_Input], seconds: float = 0.05) -> float:
    """Median µs of a call that waits for its own result, over at least 9 calls."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    for given in itertools.cycle(sets):
        start = time.perf_counter()
        call(given)
        times.append(time.perf_counter() - start)
        if len(times) >= 9 and start > end:
            break
    return statistics.median(times) * 1e6


def step_wall_time(cell: Cell, backend: str, sets: Sequence[Arguments]) -> float:
    """Median µs from the logits until the tokens are Python ints."""
    with Rig(cell, backend) as rig:
        rig.call(sets[0]).tolist()
        rig.check(calls=1)
        for arguments in sets:  # Vulkan records its commands at the first sight of a tensor
            rig.call(arguments).tolist()
        step, sequences = rig.sampler.step, rig.sequences
        return wall_time(lambda given: step(given.logits, sequences, mask=given.mask).tolist(), sets)


def scratch_bytes(cell: Cell, backend: str, arguments: Arguments) -> float:
    with Rig(cell, backend) as rig:
        rig.call(arguments).tolist()
        return rig.sampler.memory().scratch
