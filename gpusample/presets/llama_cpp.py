"""Requests to llama.cpp's server, on its own endpoints and its OpenAI-style ones."""

import math
from collections.abc import Mapping

from ..errors import ParameterError
from ..inputs import values
from ..rules.settings import Settings
from .openai import read_logprobs
from .request import NEUTRAL, Request, Tokenize

ORDER = ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature")

DEFAULTS = {
    "temperature": 0.8,
    "top_k": 40,
    "top_p": 0.95,
    "min_p": 0.05,
    "penalty_window": 64,
    "dry_window": 64,
}
DEFAULT_BREAKERS = ("\n", ":", '"', "*")
_RANDOM_SEED = 2**32 - 1

# Each sampler's letter, its names without "_" or "-", and the fields that switch it on.
_SAMPLERS = {
    "penalties": ("e", ("penalties",), ("repetition_penalty", "frequency_penalty", "presence_penalty")),
    "dry": ("d", ("dry",), ("dry_multiplier",)),
    "top_n_sigma": ("s", ("topnsigma",), ("top_n_sigma",)),
    "top_k": ("k", ("topk",), ("top_k",)),
    "typical_p": ("y", ("typp", "typ"), ("typical_p",)),
    "top_p": ("p", ("topp", "nucleus"), ("top_p",)),
    "min_p": ("m", ("minp",), ("min_p",)),
    "xtc": ("x", ("xtc",), ("xtc_probability",)),
    "temperature": ("t", ("temperature", "temp"), ("temperature", "dynatemp_range")),
    "infill": ("i", ("infill",), ()),
    "adaptive_p": ("a", ("adaptivep",), ()),
}
_BY_LETTER = {letter: sampler for sampler, (letter, _, _) in _SAMPLERS.items()}
_BY_NAME = {name: sampler for sampler, (_, names, _) in _SAMPLERS.items() for name in names}
_SWITCHES = {sampler: fields for sampler, (_, _, fields) in _SAMPLERS.items()}


def read(settings: object, defaults: Settings, tokenize: Tokenize | None) -> Settings:
    request = Request(settings, defaults, tokenize)
    request.refuse("mirostat", "mirostat", 0)
    read_basics(request)
    request.clamp("top_n_sigma", low=0)
    request.clamp("dynatemp_range", low=0)
    request.clamp("xtc_probability", 0, 1)
    request.clamp("xtc_threshold", 0, 1)
    request.copy("dynatemp_exponent", "min_keep", "dry_multiplier")
    _read_window(request, "dry_penalty_last_n", "dry_window")
    order = _read_samplers(request)
    _read_dry(request)
    _read_biases(request)
    _read_probs(request)
    return request.build(order=order, penalize_prompt="all")


def read_basics(request: Request) -> None:
    """The keys that Ollama passes on to llama.cpp."""
    request.clamp("temperature", low=0)
    request.clamp("top_k", low=0)
    for key in ("top_p", "min_p", "typical_p"):
        request.clamp(key, 0, 1)
    request.rename("repeat_penalty", "repetition_penalty")
    request.copy("frequency_penalty", "presence_penalty", "seed")
    _read_window(request, "repeat_last_n", "penalty_window")
    if request.changes.get("seed") == _RANDOM_SEED:
        request.changes["seed"] = None


def _read_window(request: Request, key: str, field: str) -> None:
    if key in request.settings:
        window = values.integer(key, request.settings[key], -1)
        request.changes[field] = None if window == -1 else window


def _is_on(request: Request, sampler: str) -> bool:
    window = {"penalties": "penalty_window", "dry": "dry_window"}.get(sampler)
    if window and request[window] == 0:
        return False
    return any(request[field] != getattr(NEUTRAL, field) for field in _SWITCHES[sampler])


def _parse_samplers(value: object) -> list[str]:
    """A string of letters or a list of names. llama.cpp passes over those that it does not know."""
    if isinstance(value, str):
        return [_BY_LETTER[letter] for letter in value if letter in _BY_LETTER]
    names = values.items("samplers", value, "sampler names")
    if not all(isinstance(name, str) for name in names):
        raise values.refusal("samplers", "a list of sampler names", value)
    plain = (name.lower().replace("_", "").replace("-", "") for name in names)
    return [_BY_NAME[name] for name in plain if name in _BY_NAME]


def _read_samplers(request: Request) -> tuple[str, ...]:
    """Switches off what `samplers` leaves out, and returns the order of the filters."""
    listed = _parse_samplers(request.settings["samplers"]) if "samplers" in request.settings else None
    adaptive = values.real("adaptive_target", request.settings.get("adaptive_target", -1)) >= 0
    if adaptive and (listed is None or "adaptive_p" in listed):
        request.refuse("adaptive_target", "adaptive-p")
    if listed is None:
        return ORDER
    if "infill" in listed:
        request.refuse("samplers", "the infill sampler")
    request.switch_off(field for name, fields in _SWITCHES.items() if name not in listed for field in fields)

    active = {sampler for sampler in _SAMPLERS if _is_on(request, sampler)}
    on = [sampler for sampler in listed if sampler in active]
    filters = [sampler for sampler in on if sampler in ORDER]
    if len(set(on)) < len(on):
        request.refuse("samplers", "a sampler to run twice")
    if on[len(on) - len(filters) :] != filters:
        request.refuse("samplers", "penalties or DRY after a filter or the temperature")
    # DRY commutes with the additive penalties, but not with the one that divides.
    if on[:2] == ["dry", "penalties"] and request["repetition_penalty"] != 1:
        request.refuse("samplers", "DRY before repeat_penalty")
    # An idle sampler may be listed twice.
    return tuple(dict.fromkeys(sampler for sampler in listed if sampler in ORDER))


def _read_dry(request: Request) -> None:
    if not _is_on(request, "dry"):
        return  # clients send their breakers with every request, and those should need no tokenizer
    request.copy("dry_allowed_length")
    if values.real("dry_base", request.settings.get("dry_base", 0)) >= 1:  # less means the default
        request.copy("dry_base")

    key = "dry_sequence_breakers"
    base = request.base
    breakers = values.items(key, request.settings.get(key, DEFAULT_BREAKERS), "strings")
    if breakers == DEFAULT_BREAKERS and (base.dry_breaker_ids or base.dry_multiplier):
        return  # the defaults say which ids the usual breakers are
    request.changes["dry_breaker_ids"] = [_breaker_id(request, key, item) for item in breakers if item != ""]


def _breaker_id(request: Request, key: str, breaker: object) -> int:
    if not isinstance(breaker, str):
        return values.token_id(key, breaker)
    ids = request.tokenize(key, breaker)
    # SentencePiece may put a space token before a lone character.
    if len(ids) == 1 or (len(ids) == 2 and len(breaker.encode()) == 1):
        return ids[-1]
    raise ParameterError(key, f"{key} must be one token each, but {values.brief(breaker)} is {len(ids)}")


def _read_biases(request: Request) -> None:
    key = "logit_bias"
    value = request.settings.get(key, ())
    if isinstance(value, Mapping):
        value = [(values.spelled_id(target), bias) for target, bias in value.items()]
    pairs = values.items(key, value, "[token, bias] pairs")
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise values.refusal(key, "a list of [token, bias] pairs", value)
    request.set_biases(key, [(target, -math.inf if bias is False else bias) for target, bias in pairs])

    if request.flag("ignore_eos"):
        if not request.base.stop_token_ids:
            raise ParameterError(
                "ignore_eos",
                "ignore_eos bans the model's end tokens; name them as stop_token_ids in defaults=",
            )
        request.ban("ignore_eos", [[token] for token in request.base.stop_token_ids])


def _read_probs(request: Request) -> None:
    read_logprobs(request, top_by_default=20)
    if request.settings.get("logprobs") is not True:
        request.rename("n_probs", "logprobs")
        if request.changes.get("logprobs") == 0:  # off, where for OpenAI it is the drawn token alone
            request.changes["logprobs"] = None
    if "post_sampling_probs" in request.settings:
        request.changes["logprobs_mode"] = "processed" if request.flag("post_sampling_probs") else "raw"
