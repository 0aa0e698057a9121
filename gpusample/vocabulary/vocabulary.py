"""A model's tokens as text."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from ..inputs import values
from .pieces import Pieces
from .texts import MAX_BREAKERS, MAX_WORDS, checked_text, checked_texts
from .tokenizers import Tokenizer, adapt

_LONGEST_TAIL = 20  # of a breaker, in tokens, as in llama.cpp
# By the tokenizer's id, because not every tokenizer can be hashed: its count of tokens, and its pieces.
_known: dict[int, tuple[int, Pieces]] = {}


class Vocabulary:
    """Knows each token's bytes, and encodes text. Make one with `from_tokenizer`."""

    def __init__(self, tokenizer: Tokenizer, pieces: Pieces) -> None:
        self._tokenizer, self._pieces = tokenizer, pieces

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Vocabulary:
        """Takes a tokenizer of transformers or `tokenizers`, or a `llama_cpp.Llama`, and reads it once."""
        if isinstance(tokenizer, Vocabulary):
            return tokenizer
        adapted, key = adapt(tokenizer), id(tokenizer)
        if not type(tokenizer).__weakrefoffset__:  # before tokenizers 0.23, nothing tells when one is freed
            return cls(adapted, Pieces(*adapted.pieces()))
        if key not in _known or _known[key][0] != adapted.count():  # tokens can be added later
            _known[key] = adapted.count(), Pieces(*adapted.pieces())
            weakref.finalize(tokenizer, _known.pop, key, None)
        return cls(adapted, _known[key][1])

    def __len__(self) -> int:
        return len(self._pieces.of)

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self)} tokens>"

    def token_bytes(self, token: int, *, special: bool = True) -> bytes:
        """What the token adds in the middle of a text. With `special=False`, a special token adds nothing."""
        token = values.integer("token", token, 0, len(self) - 1)
        return self._pieces.of[token] if special or token not in self._pieces.special else b""

    def encode(self, text: str, *, within: bool = False) -> tuple[int, ...]:
        """The tokenizer's ids for the text. No special token is added, and one's own text gives its id.

        `within` gives those for the middle of a text, without the space that SentencePiece puts first.
        """
        text = checked_text("text", text)
        return (within and self._encode_within(text)) or tuple(self._tokenizer.encode(text))

    def bad_words(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        """For `bad_words_ids`: each word bare and after a space."""
        spellings = []
        for word in checked_texts("bad_words", words, MAX_WORDS):
            bare = word.lstrip(" ") or word
            spellings += [self.encode(form, within=True) for form in (bare, f" {bare}")]
        return tuple(ids for ids in dict.fromkeys(spellings) if ids)

    def dry_breakers(self, strings: Iterable[str]) -> dict[str, Any]:
        """`dry_breaker_ids` and `dry_breaker_sequences`.

        A token that holds a string is a breaker. One that ends with a beginning of it starts a sequence.
        """
        single: set[int] = set()
        sequences: set[tuple[int, ...]] = set()
        for string in checked_texts("dry_sequence_breakers", strings, MAX_BREAKERS):
            text = string.encode()
            holding, beginning = self._pieces.overlaps(text)
            single |= holding
            for length, heads in beginning.items():
                if tail := self._encode_rest(text[length:]):
                    sequences.update((head, *tail[:_LONGEST_TAIL]) for head in heads)
        return {"dry_breaker_ids": tuple(sorted(single)), "dry_breaker_sequences": tuple(sorted(sequences))}

    def _encode_within(self, text: str) -> tuple[int, ...] | None:
        """Tokens that spell exactly the text."""
        for lead in ("", "\n", "0", "="):
            ids, rest = self.encode(lead + text), text.encode()
            for start in reversed(range(len(ids))):
                piece = self._pieces.of[ids[start]]
                if not rest.endswith(piece):
                    break
                if not (rest := rest.removesuffix(piece)):
                    return ids[start:]
        return None

    def _encode_rest(self, rest: bytes) -> tuple[int, ...] | None:
        """Tokens for the end of a text, which may begin inside a character."""
        text = rest.decode(errors="ignore")
        partial = self._pieces.longest_first(rest.removesuffix(text.encode()))
        whole = self._encode_within(text) if text else ()
        return None if partial is None or whole is None else partial + whole
