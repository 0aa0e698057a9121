"""What one step did to a row. The table and the picture are views of it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..engine.host_draw import row_of
from ..engine.ledger import Entry
from ..inputs.calls import Call, TokenRange
from ..layout.results import Status
from .reading import outcome_of
from .walk import NAN_LOGIT, State, states_of

LEADING = 12  # tokens in the table and the picture


class StageSummary(NamedTuple):
    """The row after one rule."""

    name: str
    survivors: int
    mass: float  # their share of the model's own probability, the softmax of the logits
    entropy: float  # in nats, of what a draw would follow here


class Trace:
    def __init__(self, call: Call, entry: Entry, vocabulary: TokenRange) -> None:
        self.token, self.status = outcome_of(call, entry, vocabulary)
        row = row_of(call, 0, vocabulary, entry, entry.history)
        self.vocabulary, self.seed, self.position = vocabulary, row.seed, row.position
        self._nans = np.isnan(row.logits)
        with np.errstate(all="ignore"):
            self.states = list(states_of(row, Status.FULL in self.status))
        self.summaries = [self._summary(state) for state in self.states]

    def why(self, column: int) -> str | None:
        if self.states[-1].scores[column] > -np.inf:
            return None
        if self._nans[column]:
            return NAN_LOGIT
        return next(state.name for state in self.states if state.scores[column] == -np.inf)

    def headline(self, label: str) -> str:
        drawn = "No token" if self.token < 0 else f"Token {self.token} {label}".rstrip()
        flags = "".join(f", {flag.name}" for flag in self.status)
        return f"{drawn} at position {self.position}, seed {self.seed}{flags}"

    def leading(self) -> list[int]:
        """The columns that are likeliest at some stage, and the drawn one, in the model's order."""
        peaks = np.max([state.p for state in self.states], axis=0)
        drawn = self.token - self.vocabulary.start
        if 0 <= drawn < len(peaks):
            peaks[drawn] = np.inf
        columns = np.argsort(-peaks, kind="stable")[:LEADING]
        return sorted(columns.tolist(), key=lambda column: (-self.states[0].scores[column], column))

    def _summary(self, state: State) -> StageSummary:
        kept, p = state.scores > -np.inf, state.p[state.p > 0].astype(float)
        mass = min(float(self.states[0].p[kept].sum(dtype=float)), 1.0)
        return StageSummary(state.name, int(kept.sum()), mass, max(0.0, float(-(p * np.log(p)).sum())))


def share(p: Any) -> str:
    """A probability, which reads as 0 only if it is."""
    return f"{p:.3f}" if p >= 0.0005 or p == 0 else f"{p:.0e}"
