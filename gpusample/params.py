"""The settings of one request."""

from __future__ import annotations

import hashlib
import math
import os
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from .errors import ParameterError
from .inputs import values
from .presets import files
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

    @staticmethod
    def from_file(
        path: str | os.PathLike[str],
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
        vocabulary: Vocabulary | None = None,
        source: str | None = None,
        strict: bool = False,
    ) -> SamplingParams:
        """Reads a preset, a Modelfile, a generation config, a request body, or `to_dict`'s output.

        `source` names the program. Without it the file's keys decide; docs/settings.md says how.
        """
        file, text = files.checked_path(path), Text(vocabulary, tokenize)
        if source is not None:
            values.choice("source", source, files.NAMES)
        document = files.load(file, source)
        with files.naming(file):
            return _checked(read_document(file, document, source, lambda _: defaults, text), strict)


def read_document(
    path: Path,
    document: Mapping[Any, Any],
    source: str | None,
    defaults_for: Callable[[str], SamplingParams | None],
    text: Text,
) -> readers.Reading:
    """A loaded file as its `source` reads it, or as every program that it could be from does."""
    names = [source] if source else files.candidates(path, document)
    outcomes: list[readers.Reading | ParameterError] = []
    for name in names:
        try:
            outcomes.append(_read(name, document, defaults_for(name), text, unquote=True))
        except ParameterError as error:
            outcomes.append(error)
    if len({each.name if isinstance(each, ParameterError) else each.params for each in outcomes}) > 1:
        listed = f"{', '.join(names[:-1])} and {names[-1]}"
        raise ParameterError("source", f"{listed} would read it differently; {files.PASS_SOURCE}")
    if isinstance(outcomes[0], ParameterError):
        raise outcomes[0]
    return outcomes[0]


def _read(source: str, settings: Any, defaults: object, text: Text, unquote: bool = False) -> readers.Reading:
    if not isinstance(defaults, SamplingParams | None):
        raise values.refusal("defaults", "a SamplingParams", defaults)
    if source == files.OWN:
        fields = (defaults or SamplingParams()).to_dict() | settings
        return readers.Reading(SamplingParams.from_dict(fields), {}, {})
    base = defaults or SamplingParams(**SOURCES[source].defaults)
    return readers.read(SOURCES[source], settings, base, text, unquote=unquote)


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
