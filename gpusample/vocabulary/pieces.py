"""Every token's bytes, and searches over all of them."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np


class Pieces:
    def __init__(self, pieces: list[bytes], special: Collection[int]) -> None:
        self.of, self.special = pieces, frozenset(special)

    @cached_property
    def _joined(self) -> tuple[Any, Any]:
        """All the bytes in a row, and where each token's end."""
        return np.frombuffer(b"".join(self.of), np.uint8), np.cumsum([len(piece) for piece in self.of])

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.of) if token not in self.special}

    def overlaps(self, text: bytes) -> tuple[set[int], dict[int, list[int]]]:
        """The tokens that hold the text; and for a length, the others that end with so much of it."""
        joined, ends = self._joined
        places = np.flatnonzero(joined == text[0])
        tokens = np.searchsorted(ends, places, side="right")
        beginning = {}
        for length in range(1, len(text)):
            ended = places + length == ends[tokens]
            beginning[length] = tokens[ended].tolist()
            places, tokens = places[~ended], tokens[~ended]
            goes_on = joined[places + length] == text[length]
            places, tokens = places[goes_on], tokens[goes_on]
        holding = set(tokens.tolist())
        others = {length: [each for each in ids if each not in holding] for length, ids in beginning.items()}
        return holding, {length: ids for length, ids in others.items() if ids}

    def longest_first(self, text: bytes) -> tuple[int, ...] | None:
        """Some tokens that spell the bytes, which need not be whole characters."""
        tokens = []
        while text:
            length = next((length for length in range(len(text), 0, -1) if text[:length] in self._ids), 0)
            if not length:
                return None
            tokens.append(self._ids[text[:length]])
            text = text[length:]
        return tuple(tokens)
