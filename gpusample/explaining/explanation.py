"""What `explain` answers with."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import GpuSampleError
from ..inputs import values
from ..layout.results import Status
from ..vocabulary import Vocabulary
from .table import table
from .trace import StageSummary, Trace

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Change(NamedTuple):
    """What one rule did to a token's score. A dropped token's is -inf."""

    name: str
    before: float
    after: float


def require_matplotlib() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise GpuSampleError("a plot needs matplotlib: install gpusample's plot extra")


def _labels(tokenizer: Any) -> Callable[[int], str]:
    """Tokens as Python literals, which show spaces and control characters. Part of a character is bytes."""
    if tokenizer is None:
        return lambda _: ""
    vocabulary = Vocabulary.from_tokenizer(tokenizer)

    def label(token: int) -> str:
        if not 0 <= token < len(vocabulary):  # a model's head may be wider than its tokenizer
            return ""
        try:
            return repr(vocabulary.token_bytes(token).decode())
        except UnicodeDecodeError:
            return repr(vocabulary.token_bytes(token))

    return label


class Explanation:
    """One step of one row, rule by rule. It stays valid whatever happens to the sequence or the logits."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self.token: int = trace.token  # -1 if there is none
        self.status: Status = trace.status
        self.seed: int = trace.seed
        self.stages: tuple[StageSummary, ...] = tuple(trace.summaries[1:])

    def why(self, token: int) -> str | None:
        """The name of the first parameter that dropped the token, or None if it could be drawn."""
        return self._trace.why(self._column(token))

    def changes(self, token: int) -> tuple[Change, ...]:
        """The rules that changed the token's score, in the order in which they ran."""
        column = self._column(token)
        changes = (
            Change(after.name, float(before.scores[column]), float(after.scores[column]))
            for before, after in pairwise(self._trace.states)
        )
        return tuple(change for change in changes if change.before != change.after)

    def table(self, tokenizer: Any = None) -> str:
        """The stages and the leading tokens. With a tokenizer or a `Vocabulary`, also those tokens' text."""
        return table(self._trace, _labels(tokenizer))

    def plot(self, tokenizer: Any = None) -> Figure:
        """The leading tokens' probabilities after each stage."""
        require_matplotlib()
        from .picture import picture

        return picture(self._trace, _labels(tokenizer))

    def __str__(self) -> str:
        return self.table()

    def __repr__(self) -> str:
        return f"<Explanation: {self._trace.headline('')}>"

    def _column(self, token: Any) -> int:
        size, start = self._trace.vocabulary
        return values.integer("token", token, start, start + size - 1) - start
