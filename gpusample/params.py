"""The settings of one request."""

from __future__ import annotations

import hashlib
import math
import struct
from collections.abc import Mapping
from typing import Any, Protocol

from .inputs import values
from .presets import source as readers
from .presets.sources import SOURCES, doubts
from .presets.text import Text, Tokenize
from .rules.declared import FIELDS
from .rules.own_stages.programs import OwnStage
from .rules.settings import Settings, check_names
from .vocabulary import Vocabulary


class _HasToDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


class SamplingParams(Settings):
    """How one request's tokens are drawn. Every default is neutral; docs/stages.md describes the fields.

    A bad value raises `ParameterError`. Lists are stored as tuples, and mappings as immutable ones.
    """

    def __repr__(self) -> str:
        changed = (
            f"{name}={value!r}" for name, value in self._fields().items() if value != FIELDS[name].default
        )
        return f"SamplingParams({', '.join(changed)})"

    def for_choice(self, index: int) -> SamplingParams:
        """The parameters of a request's `index`-th completion: the same, with an unrelated seed.

        Index 0 changes nothing, and a random seed stays random. The derivation is fixed for all releases.
        """
        index = values.integer("index", index, 0, 2**64 - 1)
        if index == 0 or self.seed is None:
            return self
        digest = hashlib.sha256(b"gpusample choice" + struct.pack("<QQ", self.seed, index)).digest()
        return self.replace(seed=int.from_bytes(digest[:8], "little"))

    def to_dict(self) -> dict[str, Any]:
        """Every field in strict JSON: a mapping's keys are strings, and a ban is "-inf"."""
        return {name: _to_json(value) for name, value in self._fields().items()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> SamplingParams:
        """The inverse of `to_dict`. A missing field takes its default; an unknown one is refused."""
        if not isinstance(fields, Mapping):
            raise values.refusal("params", "a mapping from parameter name to value", fields)
        check_names(fields)
        fields = dict(fields)
        if isinstance(biases := fields.get("logit_bias"), Mapping):
            values.check_length("logit_bias", biases, "biases")
            fields["logit_bias"] = {
                values.spelled_id(token): _spelled_bias(bias) for token, bias in biases.items()
            }
        if isinstance(forced := fields.get("forced_ids"), Mapping):
            values.check_length("forced_ids", forced, "positions")
            fields["forced_ids"] = {values.spelled_id(position): token for position, token in forced.items()}
        if isinstance(pairs := fields.get("sequence_bias"), list):
            fields["sequence_bias"] = [
                [pair[0], _spelled_bias(pair[1])] if isinstance(pair, list) and len(pair) == 2 else pair
                for pair in pairs
            ]
        return cls(**fields)

    # What `settings` leaves out comes from `defaults`, else from the source program. `vocabulary` turns text
    # into ids, or else `tokenize`. `strict` refuses keys that are unknown or have no effect.

    @staticmethod
    def from_hf(
        settings: Mapping[str, Any] | _HasToDict,
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
        vocabulary: Vocabulary | None = None,
        strict: bool = False,
    ) -> SamplingParams:
        """Reads a transformers `GenerationConfig`, or its JSON. Without `do_sample` it is greedy."""
        return _checked(_read("hf", settings, defaults, Text(vocabulary, tokenize)), strict)

    @staticmethod
    def from_openai(
        settings: Mapping[str, Any],
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
        vocabulary: Vocabulary | None = None,
        strict: bool = False,
    ) -> SamplingParams:
        """Reads the body of an OpenAI chat or completion request, with vLLM's extra keys."""
        return _checked(_read("openai", settings, defaults, Text(vocabulary, tokenize)), strict)

    @staticmethod
    def from_llama_cpp(
        settings: Mapping[str, Any],
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
        vocabulary: Vocabulary | None = None,
        strict: bool = False,
    ) -> SamplingParams:
        """Reads the body of a request to llama.cpp's server."""
        return _checked(_read("llama-cpp", settings, defaults, Text(vocabulary, tokenize)), strict)

    @staticmethod
    def from_ollama(
        settings: Mapping[str, Any],
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
        vocabulary: Vocabulary | None = None,
        strict: bool = False,
    ) -> SamplingParams:
        """Reads the body of an Ollama chat or generate request, whose settings are under `options`."""
        return _checked(_read("ollama", settings, defaults, Text(vocabulary, tokenize)), strict)


def _read(source: str, settings: object, defaults: object, text: Text) -> readers.Reading:
    base = SamplingParams(**SOURCES[source].defaults) if defaults is None else defaults
    if not isinstance(base, SamplingParams):
        raise values.refusal("defaults", "a SamplingParams", base)
    return readers.read(SOURCES[source], settings, base, text)


def _checked(reading: readers.Reading, strict: object) -> SamplingParams:
    if values.switch("strict", strict) and (found := doubts(reading)):
        raise found[0]
    params: SamplingParams = reading.params
    return params


def _spelled_bias(bias: object) -> object:
    return -math.inf if isinstance(bias, str) and bias == "-inf" else bias


def _to_json(value: object) -> object:
    if isinstance(value, tuple):
        return [_to_json(member) for member in value]
    if isinstance(value, Mapping):
        return {str(key): _to_json(member) for key, member in value.items()}
    if isinstance(value, OwnStage):
        return value.to_dict()
    return "-inf" if value == -math.inf else value
