"""Small tensors that are no longer in use. A driver takes about a millisecond to make or free one."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

MOST_WORDS = 1 << 20


class Spare(NamedTuple):
    kind: str
    words: int
    tensor: Any


class Spares:
    """The garbage collector gives from any thread, at any moment, so every change is one call of C."""

    def __init__(self) -> None:
        self._kept: deque[Spare] = deque()  # oldest first

    @property
    def words(self) -> int:
        return sum(spare.words for spare in list(self._kept))

    def give(self, spare: Spare) -> None:
        if spare.words <= MOST_WORDS // 2:
            self._kept.append(spare)
        while self.words > MOST_WORDS:
            self._remove(list(self._kept)[:1])

    def take(self, kind: str, words: int) -> Any:
        """A tensor with any contents, or None."""
        return self._remove([spare for spare in list(self._kept) if spare[:2] == (kind, words)])

    def clear(self) -> None:
        self._kept.clear()

    def _remove(self, candidates: list[Spare]) -> Any:
        for spare in candidates:
            try:
                self._kept.remove(spare)
            except (ValueError, IndexError):  # another thread was quicker
                continue
            return spare.tensor
        return None
