"""A sequence's tokens, and the running value after each."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

NO_VALUES = np.zeros((0, 2), np.float32)


@dataclass(frozen=True, slots=True, eq=False)
class History:
    """Neither array is ever written to."""

    tokens: Any  # int32: the prompt, then the accepted tokens
    # float32 pairs for the last tokens. Before those, and for a pair of zeros, the value is the initial one.
    running: Any = field(default_factory=lambda: NO_VALUES)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def nbytes(self) -> int:
        return int(self.tokens.nbytes + self.running.nbytes)

    @property
    def latest_value(self) -> Any:
        return self.running[-1] if len(self.running) else None

    def values_of_last(self, count: int) -> Any:
        return np.concatenate([np.zeros((count - len(self.running), 2), np.float32), self.running])

    def extended(self, tokens: Any, values: Any = None) -> History:
        """Without `values`, the running value stays as it is."""
        running = self.running
        if values is not None:
            running = np.concatenate([running, np.asarray(values, np.float32)])
        elif len(running):
            running = np.concatenate([running, running[-1:].repeat(len(tokens), axis=0)])
        return History(np.concatenate([self.tokens, np.asarray(tokens, np.int32)]), running)

    def first(self, length: int) -> History:
        dropped = max(len(self) - length, 0)
        return History(self.tokens[:length], self.running[: max(len(self.running) - dropped, 0)])
