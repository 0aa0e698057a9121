"""Keeps strings out of a text, whatever their letter case and tokens. It knows no engine.

An engine draws with `watcher.mask(...)`, and gives the token to `watcher.add`. If that returns a count, it
takes so many tokens off its sequence and its cache. It shows `watcher.tokens[: watcher.settled]`, and at the
end all of them. Where a mask leaves nothing to draw, the text ends.
"""

from __future__ import annotations

import codecs
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..vocabulary import Vocabulary
from ..vocabulary.texts import MAX_WORDS, checked_texts

__all__ = ["BannedStrings", "Watcher"]

MAX_REWINDS = 256  # in a row, with the text getting no longer than it has been
_BANS_ONE_BY_ONE = 8  # at a position. Then all tokens that hold a string by themselves go at once.


class BannedStrings:
    """The strings of a request. Each of its texts needs a `Watcher`."""

    def __init__(self, strings: Iterable[str], vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.folded = frozenset(
            each.casefold() for each in checked_texts("banned_strings", strings, MAX_WORDS)
        )
        self._sorted = sorted(self.folded)

    def one_begins_with(self, text: str) -> bool:
        index = bisect_left(self._sorted, text)
        return index < len(self._sorted) and self._sorted[index].startswith(text)

    @cached_property
    def held_by_tokens(self) -> list[int]:
        """The tokens that hold a string by themselves."""
        vocabulary, lengths = self.vocabulary, sorted(set(map(len, self.folded)))

        def holds_one(token: int) -> bool:
            text = vocabulary.token_bytes(token, special=False).decode(errors="ignore").casefold()
            parts = (text[at : at + length] for length in lengths for at in range(len(text) - length + 1))
            return not self.folded.isdisjoint(parts)

        return list(filter(holds_one, range(len(vocabulary))))


@dataclass(slots=True)
class _Place:
    """What is known ahead of the token at a position."""

    begun: list[tuple[str, int]]  # beginnings of strings that the text ends with, and each one's position
    partial: bytes  # of a character
    partial_from: int
    settled: int
    banned: set[int] = field(default_factory=set)


class Watcher:
    """Follows one generated text. The prompt is no part of it."""

    def __init__(self, strings: BannedStrings) -> None:
        self.tokens: list[int] = []
        self._strings, self._places = strings, [_Place([], b"", 0, 0)]
        self._longest = self._rewinds = 0

    @property
    def settled(self) -> int:
        """So many tokens will never be taken back. The number never falls."""
        return self._places[-1].settled

    def mask(self, size: int) -> Any:
        """For the next draw: a bool for each token, or None where nothing is banned."""
        banned = self._places[-1].banned
        if not banned:
            return None
        allowed = np.full(size, self._rewinds < MAX_REWINDS)
        ids = np.array([*banned, *(self._strings.held_by_tokens if len(banned) >= _BANS_ONE_BY_ONE else ())])
        allowed[ids[ids < size]] = False
        return allowed

    def add(self, token: int) -> int:
        """Returns how many tokens to take back, this one included. They are gone from `tokens` already."""
        position = len(self.tokens)
        self.tokens.append(token)
        after = self._after(token, position)
        if isinstance(after, _Place):
            self._places.append(after)
            if len(self.tokens) > self._longest:
                self._longest, self._rewinds = len(self.tokens), 0
            return 0
        self._rewinds += 1
        self._places[after].banned.add(self.tokens[after])
        del self.tokens[after:], self._places[after + 1 :]
        return position + 1 - after

    def _after(self, token: int, position: int) -> _Place | int:
        """The next place; or, if the token completes a string, the position at which that began."""
        strings, place = self._strings, self._places[-1]
        vocabulary, piece = strings.vocabulary, b""
        if token < len(vocabulary):  # a model can have more columns
            piece = vocabulary.token_bytes(token, special=False)
            if (
                not piece
                and vocabulary.token_bytes(token).decode(errors="ignore").casefold() in strings.folded
            ):
                return position

        begun, partial, start, matches = place.begun, place.partial, place.partial_from, []
        for byte in piece:
            if not partial or byte & 0xC0 != 0x80:  # a character's first byte; stray ones spell nothing
                partial, start = b"", position
            partial += bytes([byte])
            character, used = codecs.utf_8_decode(partial, "ignore")
            partial = partial[used:]
            for letter in character.casefold():
                longer = ((text + letter, first) for text, first in (*begun, ("", start)))
                begun = [(text, first) for text, first in longer if strings.one_begins_with(text)]
                matches += [first for text, first in begun if text in strings.folded]
        if matches:
            return min(matches)
        held = [first for _, first in begun] + [start] * bool(partial)
        # Going back to a place opens again what was open there.
        return _Place(begun, partial, start, self._places[min(held)].settled if held else position + 1)
