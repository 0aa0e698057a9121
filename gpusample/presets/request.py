"""What the presets share: laying a request over its defaults, and refusing under the request's own keys."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..errors import ParameterError
from ..inputs import values
from ..rules.declared import FIELD_CHECKS
from ..rules.settings import Settings

Tokenize = Callable[[str], Sequence[int]]
NEUTRAL = Settings()


def mapping(name: str, value: object) -> dict[Any, Any]:
    """A JSON object without its nulls, which every source reads as left out."""
    if not isinstance(value, Mapping):
        raise values.refusal(name, "a mapping, such as a JSON object", value)
    values.check_length(name, value, "keys")
    return {key: member for key, member in value.items() if member is not None}


class Request:
    """One source's `settings`, and the `changes` that they make to the `base` parameters."""

    def __init__(self, settings: object, base: Settings, tokenize: Tokenize | None) -> None:
        self.settings = mapping("settings", settings)
        self.base = base
        self.changes: dict[str, Any] = {}
        self._tokenize = tokenize

    def __getitem__(self, field: str) -> Any:
        """The value that a field has so far."""
        return self.changes.get(field, getattr(self.base, field))

    def copy(self, *keys: str) -> None:
        """Reads keys that are spelled and meant as our fields."""
        for key in keys:
            self.rename(key, key)

    def rename(self, key: str, field: str) -> None:
        if key in self.settings:
            self.changes[field] = FIELD_CHECKS[field](key, self.settings[key])

    def clamp(self, key: str, low: float = -math.inf, high: float = math.inf) -> None:
        """Reads a number that the source holds within bounds, where we would refuse it."""
        if key in self.settings:
            number = min(max(values.real(key, self.settings[key]), low), high)
            self.changes[key] = FIELD_CHECKS[key](key, number)

    def flag(self, key: str) -> bool:
        return values.flag(key, self.settings.get(key, False))

    def refuse(self, key: str, what: str, *neutral: object) -> None:
        """Refuses a key that is set to anything but a `neutral` value."""
        if key in self.settings and self.settings[key] not in neutral:
            raise ParameterError(key, f"{key} asks for {what}, which gpusample cannot honour; leave it out")

    def switch_off(self, fields: Iterable[str]) -> None:
        self.changes.update({field: getattr(NEUTRAL, field) for field in fields})

    def ban(self, key: str, words: object) -> None:
        """Adds to the bans of the defaults, which may have come from another key than this one."""
        added = FIELD_CHECKS["bad_words_ids"](key, words)
        self.changes["bad_words_ids"] = tuple(dict.fromkeys((*self["bad_words_ids"], *added)))

    def tokenize(self, key: str, text: object) -> tuple[int, ...]:
        # JSON can spell half of a surrogate pair, on which tokenizers raise.
        if not isinstance(text, str) or any("\ud800" <= character <= "\udfff" for character in text):
            raise ParameterError(key, f"{key} takes valid text here, not {values.brief(text)}")
        if self._tokenize is None:
            raise ParameterError(
                key, f"{key} holds the text {values.brief(text)} where token ids are needed; pass tokenize="
            )
        return values.token_ids(key, self._tokenize(text))

    def set_biases(self, key: str, pairs: Iterable[tuple[object, object]]) -> None:
        """Reads (token id or text, bias) pairs. Text biases each of its tokens, and repeats add up."""
        biases: dict[int, float] = {}
        for target, value in pairs:
            bias = values.bias(key, value)
            ids = self.tokenize(key, target) if isinstance(target, str) else [values.token_id(key, target)]
            for token in ids:
                biases[token] = biases.get(token, 0.0) + bias
        if biases:
            self.changes["logit_bias"] = FIELD_CHECKS["logit_bias"](key, biases)

    def build(self, *, order: tuple[str, ...], penalize_prompt: str) -> Settings:
        """The parameters under the source's rules, which win over those of the defaults."""
        fields = {"order": order, "penalize_prompt": penalize_prompt, "repetition_compounds": False}
        greedy = {}
        if self.changes.get("temperature") == 0:
            # These can displace the best token, so a request for greedy must not inherit them.
            greedy = {"dynatemp_range": 0, "typical_p": 1, "xtc_probability": 0}
        return self.base.replace(**{**greedy, **self.changes, **fields})
