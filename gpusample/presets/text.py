"""Text in a request, as token ids: through a `Vocabulary`, or the caller's `tokenize`."""

from collections.abc import Callable, Sequence
from typing import Any

from ..errors import ParameterError
from ..inputs import values
from ..vocabulary import Vocabulary
from ..vocabulary.texts import MAX_BREAKERS, checked_text, checked_texts

Tokenize = Callable[[str], Sequence[int]]
NEEDS_VOCABULARY = "pass vocabulary= or tokenize="


class Text:
    def __init__(self, vocabulary: Vocabulary | None = None, tokenize: Tokenize | None = None) -> None:
        if not isinstance(vocabulary, Vocabulary | None):
            raise values.refusal("vocabulary", "what Vocabulary.from_tokenizer returns", vocabulary)
        if tokenize is not None and not callable(tokenize):
            raise values.refusal("tokenize", "a function from text to token ids", tokenize)
        self.vocabulary = vocabulary
        self._tokenize = tokenize if vocabulary is None else vocabulary.encode

    def encode(self, key: str, text: object) -> tuple[int, ...]:
        text = checked_text(key, text)
        if self._tokenize is None:
            raise ParameterError(
                key, f"{key} needs the token ids of the text {values.brief(text)}; {NEEDS_VOCABULARY}"
            )
        return values.token_ids(key, self._tokenize(text))

    def encode_within(self, key: str, text: object) -> tuple[int, ...]:
        """As the model writes it in the middle of a text, which only a vocabulary can tell."""
        if self.vocabulary is None:
            return self.encode(key, text)
        return self.vocabulary.encode(checked_text(key, text), within=True)

    def bad_words(self, key: str, given: object) -> Sequence[tuple[int, ...]]:
        """Each word bare and after a space."""
        if self.vocabulary is not None:
            return self.vocabulary.bad_words(values.items(key, given, "strings"))
        words = (checked_text(key, word) for word in values.items(key, given, "strings"))
        bare = (word.lstrip(" ") or word for word in words)
        return [self.encode(key, form) for word in bare for form in (word, word and f" {word}")]

    def dry_breakers(self, key: str, breakers: Sequence[object]) -> dict[str, Any]:
        """From strings, and ids."""
        single = [values.token_id(key, each) for each in breakers if not isinstance(each, str)]
        strings = [each for each in breakers if isinstance(each, str) and each]
        if self.vocabulary is not None:
            fields = self.vocabulary.dry_breakers(checked_texts(key, strings, MAX_BREAKERS))
            return fields | {"dry_breaker_ids": (*fields["dry_breaker_ids"], *single)}
        single, longer = [], []
        for each in breakers:
            ids = self._breaker(key, each)
            single += ids if len(ids) == 1 else []
            longer += [ids] if len(ids) > 1 else []
        return {"dry_breaker_ids": single, "dry_breaker_sequences": longer}

    def _breaker(self, key: str, breaker: object) -> tuple[int, ...]:
        if not isinstance(breaker, str):
            return (values.token_id(key, breaker),)
        ids = self.encode(key, breaker) if breaker else ()
        # SentencePiece may put a space token before a lone character.
        return ids[-1:] if len(breaker.encode()) == 1 else ids
