"""The settings of one request."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal, Protocol

from . import checks
from .errors import ParameterError
from .limits import MAX_LOGPROBS, MAX_MATCH

STAGES = (
    "temperature",
    "top_n_sigma",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "xtc",
)

Tokenize = Callable[[str], Sequence[int]]
_Check = Callable[[str, Any], Any]


class _HasToDict(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


def _optional(check: _Check) -> _Check:
    return lambda name, value: None if value is None else check(name, value)


def _order(name: str, value: object) -> tuple[str, ...]:
    stages = tuple(checks.choice(name, stage, STAGES) for stage in checks.items(name, value, "stage names"))
    if len(set(stages)) < len(stages):
        raise checks.refusal(name, "a list that names each stage at most once", stages)
    return stages


def _logit_bias(name: str, value: object) -> checks.LogitBias | None:
    if not isinstance(value, Mapping):
        raise checks.refusal(name, "a mapping from token id to bias", value)
    biases = {checks.token_id(name, token): checks.bias(name, bias) for token, bias in value.items()}
    return checks.LogitBias(biases) if biases else None


def _allowed_ids(name: str, value: object) -> tuple[int, ...]:
    ids = checks.token_ids(name, value)
    if not ids:
        raise ParameterError(name, f"{name} is empty, which allows nothing; pass None to allow every token")
    return ids


def _bad_words(name: str, value: object) -> tuple[tuple[int, ...], ...]:
    words = tuple(checks.token_ids(name, word) for word in checks.items(name, value, "lists of token ids"))
    for word in words:
        if not 1 <= len(word) <= MAX_MATCH:
            raise ParameterError(name, f"{name} takes words of 1 to {MAX_MATCH} tokens, not {len(word)}")
    return words


def _seed(name: str, value: object) -> int | None:
    seed = checks.integer(name, value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed % 2**64


_not_negative = partial(checks.real, low=0)
_fraction = partial(checks.real, low=0, high=1)
_count = partial(checks.integer, low=0)

# Each takes the name to refuse a value under, so the presets can use another program's spelling.
FIELD_CHECKS: dict[str, _Check] = {
    "temperature": _not_negative,
    "dynatemp_range": _not_negative,
    "dynatemp_exponent": _not_negative,
    "top_n_sigma": _not_negative,
    "top_k": partial(checks.integer, low=-1),
    "top_p": _fraction,
    "min_p": _fraction,
    "typical_p": _fraction,
    "epsilon_cutoff": _fraction,
    "eta_cutoff": _fraction,
    "xtc_probability": _fraction,
    "xtc_threshold": _fraction,
    "min_keep": lambda name, value: max(1, _count(name, value)),
    "order": _order,
    "guidance_scale": checks.real,
    "round_bf16": checks.flag,
    "logit_bias": _optional(_logit_bias),
    "repetition_penalty": checks.positive,
    "repetition_compounds": checks.flag,
    "frequency_penalty": checks.real,
    "presence_penalty": checks.real,
    "penalty_window": _optional(_count),
    "penalize_prompt": partial(checks.choice, options=("repetition", "all", "none")),
    "dry_multiplier": _not_negative,
    "dry_base": partial(checks.real, low=1),
    "dry_allowed_length": partial(checks.integer, low=1),
    "dry_window": _optional(_count),
    "dry_breaker_ids": checks.token_ids,
    "allowed_token_ids": _optional(_allowed_ids),
    "bad_words_ids": _bad_words,
    "no_repeat_ngram_size": partial(checks.integer, low=0, high=MAX_MATCH),
    "stop_token_ids": checks.token_ids,
    "min_tokens": _count,
    "seed": _optional(_seed),
    "logprobs": _optional(partial(checks.integer, low=0, high=MAX_LOGPROBS)),
    "logprobs_mode": partial(checks.choice, options=("raw", "processed")),
}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class SamplingParams:
    """How one request's tokens are drawn. Every default is neutral.

    A bad value raises `ParameterError`. Lists are stored as tuples, and `logit_bias` as an immutable mapping.
    """

    # Filters, in their default order.
    temperature: float = 1.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    top_n_sigma: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    min_keep: int = 1
    order: Sequence[str] = ()

    # Changes to the scores, which come before every filter.
    guidance_scale: float = 1.0
    round_bf16: bool = False
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float = 1.0
    repetition_compounds: bool = False
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    penalty_window: int | None = None
    penalize_prompt: Literal["repetition", "all", "none"] = "repetition"
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_window: int | None = None
    dry_breaker_ids: Sequence[int] = ()

    # Bans.
    allowed_token_ids: Sequence[int] | None = None
    bad_words_ids: Sequence[Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    stop_token_ids: Sequence[int] = ()
    min_tokens: int = 0

    # The draw, and what it reports.
    seed: int | None = None
    logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            value = getattr(self, name)
            if value is not default:
                object.__setattr__(self, name, FIELD_CHECKS[name](name, value))

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self._fields().values()))

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return self._fields()  # without the hash, which differs between processes

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in self._fields().items() if value != _DEFAULTS[name])
        return f"SamplingParams({', '.join(changed)})"

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def replace(self, **changes: Any) -> SamplingParams:
        """A copy with some fields changed."""
        _check_names(changes)
        return dataclasses.replace(self, **changes)

    def for_choice(self, index: int) -> SamplingParams:
        """The parameters of a request's `index`-th completion: the same, with an unrelated seed.

        Index 0 changes nothing, and a random seed stays random. The derivation is fixed for all releases.
        """
        index = checks.integer("index", index, 0, 2**64 - 1)
        if index == 0 or self.seed is None:
            return self
        digest = hashlib.sha256(b"gpusample choice" + struct.pack("<QQ", self.seed, index)).digest()
        return self.replace(seed=int.from_bytes(digest[:8], "little"))

    def to_dict(self) -> dict[str, Any]:
        """Every field in strict JSON: the keys of `logit_bias` are strings, and a ban is "-inf"."""
        return {name: _to_json(value) for name, value in self._fields().items()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> SamplingParams:
        """The inverse of `to_dict`. A missing field takes its default; an unknown one is refused."""
        if not isinstance(fields, Mapping):
            raise checks.refusal("params", "a mapping from parameter name to value", fields)
        _check_names(fields)
        fields = dict(fields)
        if isinstance(biases := fields.get("logit_bias"), Mapping):
            fields["logit_bias"] = {
                checks.spelled_id(token): -math.inf if isinstance(bias, str) and bias == "-inf" else bias
                for token, bias in biases.items()
            }
        return cls(**fields)

    # The presets build on this module, so each is imported when it is called. What `settings` leaves out
    # comes from `defaults`, else from the source program. `tokenize` turns text into ids.

    @staticmethod
    def from_hf(
        settings: Mapping[str, Any] | _HasToDict,
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
    ) -> SamplingParams:
        """Reads a transformers `GenerationConfig`, or its JSON. Without `do_sample` it is greedy."""
        from .presets import hf

        return hf.read(settings, defaults, tokenize)

    @staticmethod
    def from_openai(
        settings: Mapping[str, Any],
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
    ) -> SamplingParams:
        """Reads the body of an OpenAI chat or completion request, with vLLM's extra keys."""
        from .presets import openai

        return openai.read(settings, defaults, tokenize)

    @staticmethod
    def from_llama_cpp(
        settings: Mapping[str, Any],
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
    ) -> SamplingParams:
        """Reads the body of a request to llama.cpp's server."""
        from .presets import llama_cpp

        return llama_cpp.read(settings, defaults, tokenize)

    @staticmethod
    def from_ollama(
        settings: Mapping[str, Any],
        *,
        defaults: SamplingParams | None = None,
        tokenize: Tokenize | None = None,
    ) -> SamplingParams:
        """Reads the body of an Ollama chat or generate request, whose settings are under `options`."""
        from .presets import ollama

        return ollama.read(settings, defaults, tokenize)


_DEFAULTS = {field.name: field.default for field in dataclasses.fields(SamplingParams)}


def _check_names(names: Collection[object]) -> None:
    for name in names:
        if name not in _DEFAULTS:
            raise ParameterError(str(name), f"{checks.brief(name)} is not a field of SamplingParams")


def _to_json(value: object) -> object:
    if isinstance(value, tuple):
        return [_to_json(member) for member in value]
    if isinstance(value, Mapping):
        return {str(token): "-inf" if bias == -math.inf else bias for token, bias in value.items()}
    return value


def stage_order(params: SamplingParams) -> tuple[str, ...]:
    """Every stage, in the order it runs: those that `order` names, then the rest in default order."""
    return (*params.order, *(stage for stage in STAGES if stage not in params.order))


def check_vocabulary(params: SamplingParams, vocab_start: int, vocab_size: int) -> None:
    """Refuses a biased or allowed id outside the vocabulary. Other ids there are legal and match nothing."""
    end = vocab_start + vocab_size
    for name, ids in (("logit_bias", params.logit_bias), ("allowed_token_ids", params.allowed_token_ids)):
        for token in (min(ids), max(ids)) if ids else ():
            if not vocab_start <= token < end:
                raise ParameterError(
                    name, f"{name} names token {token}, but the vocabulary has ids {vocab_start} to {end - 1}"
                )
