"""One text as it is drawn: its sequence, its place in a grammar, and the tokens that are held back."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ...layout.results import Status
from ...result import Result
from ...sampler import Sampler
from ...sequence import Sequence
from ..banned_strings import BannedStrings, Watcher
from .grammar import Matcher
from .tokens import Tokens

__all__ = ["DeadEndError", "Generation"]


class DeadEndError(Exception):
    """Every token that could come next leads to a banned string."""


class Generation:
    """With `banned` strings, the text ends after `room` tokens: it might else be held back for ever."""

    def __init__(
        self,
        sampler: Sampler,
        sequence: Sequence,
        tokens: Tokens,
        new_matcher: Callable[[], Matcher | None],
        banned: BannedStrings | None,
        room: int,
    ) -> None:
        self.drawn: list[int] = []
        self.cut_short = False
        self._sampler, self._sequence, self._tokens = sampler, sequence, tokens
        self._new_matcher, self._matcher = new_matcher, new_matcher()
        self._banned, self._room = banned, room
        self._watcher = None if banned is None else Watcher(banned)
        self._held: deque[Result] = deque()

    def draw(self, logits: Any, context: Any) -> Result:
        params, position = self._sequence.params, len(self.drawn)
        unbanned = self._watcher.mask(self._tokens.count) if self._watcher else None
        mask = self._matcher.mask(logits, params, context, unbanned) if self._matcher else unbanned
        mask = self._tokens.mask_for_min_tokens(mask, params, position)
        self._latest = self._sampler.step(logits, [self._sequence], mask=mask)
        if unbanned is not None and self._latest.status[0] & Status.EMPTY:
            self.cut_short = True
            raise DeadEndError
        return self._latest

    def keep(self, token: int) -> bool:
        """Takes the latest draw's token. False if it completed a banned string, now taken back."""
        self.drawn.append(token)
        self._held.append(self._latest)
        if self._watcher and (count := self._watcher.add(token)):
            self._take_back(count)
            return False
        if self._matcher:
            self._matcher.accept(token)
        if self._banned and token in self._tokens.ends:  # `generate` may go on, with another text
            self._watcher = Watcher(self._banned)
        full = self._banned is not None and len(self.drawn) >= self._room
        self.cut_short = full or bool(self._latest.status[0] & Status.LOOP)
        return True

    def release(self, *, ended: bool = False) -> Iterator[tuple[int, Result]]:
        """The held tokens that can no longer be taken back, each with its draw."""
        unsettled = len(self._watcher.tokens) - self._watcher.settled if self._watcher and not ended else 0
        while len(self._held) > unsettled:
            yield self.drawn[-len(self._held)], self._held.popleft()

    def _take_back(self, count: int) -> None:
        self._sampler.rewind([self._sequence], count)
        for _ in range(count):
            self.drawn.pop(), self._held.pop()
        if count > 1 and (matcher := self._new_matcher()):  # llama.cpp's grammars cannot go back
            self._matcher = matcher
            for token in self.drawn:
                matcher.accept(token)
