"""One request's sampling keys under the table's names, and the changes that they make to the defaults."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ParameterError
from ..inputs import values
from ..rules.declared import FIELD_CHECKS
from ..rules.settings import Settings
from .keys import SETTINGS, Setting, plain, setting_of
from .text import Text

NEUTRAL = Settings()
# These can displace the best token, so a request for greedy must not inherit them.
GREEDY = {"dynatemp_range": 0, "typical_p": 1, "xtc_probability": 0}


def mapping(name: str, value: object) -> dict[Any, Any]:
    """A JSON object without its nulls, which every source reads as left out."""
    if not isinstance(value, Mapping):
        raise values.refusal(name, "a mapping, such as a JSON object", value)
    values.check_length(name, value, "keys")
    return {key: member for key, member in value.items() if member is not None}


def member(document: Mapping[Any, Any], key: str) -> Any:
    """In any letter case, as the table's keys are."""
    wanted = plain(key)
    return next(
        (document[each] for each in document if isinstance(each, str) and plain(each) == wanted), None
    )


def inside(key: str, nested: object, document: Mapping[Any, Any]) -> dict[Any, Any]:
    """The settings that a document holds under a key, and the sampling keys that stand beside it."""
    return mapping(key, nested) | {each: value for each, value in document.items() if setting_of(each)}


def bias_bans(settings: Settings) -> dict[int, float]:
    return {token: bias for token, bias in (settings.logit_bias or {}).items() if bias == -math.inf}


class Request:
    """One source's `settings`, and the `changes` that they make to the `base` parameters."""

    def __init__(self, given: Mapping[Any, Any], base: Settings, text: Text) -> None:
        self.given, self.base, self.text = given, base, text
        self.settings: dict[str, Any] = {}
        self.spelled: dict[str, str] = {}  # each setting's key, as it was given
        self.changes: dict[str, Any] = {}
        self.settled: set[str] = set()  # settings that the reader does not take, and that need no refusal
        self.unknown: dict[Any, Any] = {}
        self.idle: dict[str, str] = {}
        for key, value in given.items():
            if setting := setting_of(key):
                self._add(setting, key, value)
            else:
                self.unknown[key] = value

    def _add(self, setting: Setting, key: str, value: object) -> None:
        """Front ends send several spellings, and leave at neutral those that they do not use."""
        name = setting.name
        if name in self.settings:
            if setting.is_off(value) or (value == self.settings[name]) is True:
                return
            if self.is_on(name):
                raise self.disagreement(key, name)
        self.settings[name], self.spelled[name] = value, key

    def disagreement(self, key: str, name: str) -> ParameterError:
        what = SETTINGS[name].what
        return ParameterError(key, f"{key} and {self.spelled[name]} both set {what}, and disagree; keep one")

    def __getitem__(self, field: str) -> Any:
        """The value that a field has so far."""
        return self.changes.get(field, getattr(self.base, field))

    def is_set(self, field: str) -> bool:
        return bool(self[field] != getattr(NEUTRAL, field))

    def is_on(self, name: str) -> bool:
        return name in self.settings and not SETTINGS[name].is_off(self.settings[name])

    def copy(self, *names: str) -> None:
        """Reads settings that are named and meant as our fields."""
        for name in names:
            self.rename(name, name)

    def rename(self, name: str, field: str) -> None:
        if name in self.settings:
            self.changes[field] = FIELD_CHECKS[field](name, self.settings[name])

    def clamp(self, name: str, low: float = -math.inf, high: float = math.inf) -> None:
        """Reads a number that the source holds within bounds, where we would refuse it."""
        if name in self.settings:
            number = min(max(values.real(name, self.settings[name]), low), high)
            self.changes[name] = FIELD_CHECKS[name](name, number)

    def truncate(self, *names: str) -> None:
        """For counts of which the source drops the fraction."""
        for name in names:
            if isinstance(number := self.settings.get(name), float) and math.isfinite(number):
                self.settings[name] = int(number)

    def flag(self, name: str) -> bool:
        return values.flag(name, self.settings.get(name, False))

    def refuse(self, name: str, what: str) -> ParameterError:
        return ParameterError(name, f"{name} asks for {what}, which gpusample cannot honour; leave it out")

    def pass_over(self, name: str, why: str) -> None:
        if self.is_on(name) and not SETTINGS[name].needs:
            self.idle[self.spelled[name]] = why

    def switch_off(self, fields: Iterable[str], why: str = "") -> None:
        for field in fields:
            if why and field in SETTINGS and self.is_set(field):
                self.pass_over(field, why)
            self.changes[field] = getattr(NEUTRAL, field)

    def ban(self, name: str, words: object) -> None:
        """Adds to the bans of the defaults, which may have come from another key than this one."""
        added = FIELD_CHECKS["bad_words_ids"](name, words)
        self.changes["bad_words_ids"] = tuple(dict.fromkeys((*self["bad_words_ids"], *added)))

    def set_biases(self, name: str, pairs: Iterable[tuple[object, object]]) -> None:
        """Reads (token id or text, bias) pairs. Text biases each of its tokens, and repeats add up.

        They replace the biases of the defaults, but for the bans among those.
        """
        biases: dict[int, float] = {}
        for target, value in pairs:
            bias = values.bias(name, value)
            is_text = isinstance(target, str)
            for token in self.text.encode(name, target) if is_text else [values.token_id(name, target)]:
                biases[token] = biases.get(token, 0.0) + bias
        if biases:
            self.changes["logit_bias"] = {**FIELD_CHECKS["logit_bias"](name, biases), **bias_bans(self.base)}

    def build(self, *, order: tuple[str, ...], penalize_prompt: str) -> Settings:
        """The parameters under the source's rules, which win over those of the defaults."""
        fields = {"order": order, "penalize_prompt": penalize_prompt, "repetition_compounds": False}
        greedy = GREEDY if self.changes.get("temperature") == 0 else {}
        return self.base.replace(**{**greedy, **self.changes, **fields})
