"""Settings that several programs write in one way."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ParameterError
from ..inputs import values
from ..rules.declared import FIELD_CHECKS
from .request import Request, mapping
from .text import Text

DEFAULT_BREAKERS = ("\n", ":", '"', "*")
NEEDS_END_TOKENS = "name them as stop_token_ids in defaults="
_THINKING_TAGS = {"thinking_start_ids": "<think>", "thinking_end_ids": "</think>"}
_LOOP_FIELDS = {
    "max_pattern_size": "loop_max_period",
    "min_pattern_size": "loop_min_period",
    "min_count": "loop_count",
}


def read_filters(request: Request) -> None:
    """With llama.cpp's bounds, which the programs built on it share."""
    request.truncate("top_k")
    request.clamp("temperature", low=0)
    request.clamp("top_k", low=0)
    for name in ("top_p", "min_p", "typical_p"):
        request.clamp(name, 0, 1)


def read_later_filters(request: Request) -> None:
    request.clamp("top_n_sigma", low=0)
    request.clamp("xtc_probability", 0, 1)
    request.clamp("xtc_threshold", 0, 1)


def read_window(request: Request, name: str, field: str, *, everything: int = -1) -> None:
    """A window of -1 is the whole history, and in some programs one of 0 is too."""
    request.truncate(name)
    if name in request.settings:
        window = values.integer(name, request.settings[name], -1)
        request.changes[field] = None if window <= everything else window


def read_penalty_window(request: Request) -> None:
    """In either form. Front ends send both with one number, which then has llama.cpp's meaning."""
    last_n, span = "repeat_last_n", "repetition_penalty_range"
    if last_n not in request.settings:
        read_window(request, span, "penalty_window", everything=0)
        return
    read_window(request, last_n, "penalty_window")
    if request.is_on(span) and values.integer(span, request.settings[span]) != request["penalty_window"]:
        raise request.disagreement(span, last_n)


def read_dynamic_temperature(request: Request, bounds: tuple[float, float] | None = None) -> None:
    """A range around the temperature, or two bounds. Default `bounds` mean that a switch is needed."""
    settings, names = request.settings, ("dynatemp_low", "dynatemp_high")
    request.clamp("dynatemp_range", low=0)
    request.copy("dynatemp_exponent")
    given = [name for name in names if name in settings]
    if "dynamic_temperature" in settings:
        if not request.flag("dynamic_temperature"):
            request.changes.setdefault("dynatemp_range", 0)
            return
    elif bounds or not given:
        return
    if not bounds and len(given) < 2:
        if request.changes.get("dynatemp_range") and not given:
            return
        name = given[0] if given else "dynamic_temperature"
        raise ParameterError(name, f"{name} needs both bounds of the temperature: {' and '.join(names)}")
    low, high = (
        values.real(name, settings.get(name, bound), 0)
        for name, bound in zip(names, bounds or (0, 0), strict=True)
    )
    if low > high:
        raise ParameterError(given[0], f"{given[0]} puts the lowest temperature above the highest")
    if low == high and "dynamic_temperature" not in settings:
        return
    middle, spread = low / 2 + high / 2, high / 2 - low / 2
    if request.is_on("dynatemp_range") and not math.isclose(request["dynatemp_range"], spread, abs_tol=1e-6):
        raise request.disagreement("dynatemp_range", given[0] if given else "dynamic_temperature")
    # Rounded, so that 0.6 to 1.4 is a range of 0.4.
    request.changes.update(temperature=round(middle, 12), dynatemp_range=round(spread, 12))


def read_mirostat(request: Request) -> bool:
    """Returns whether the request turns it on."""
    if "mirostat" in request.settings:
        version = values.integer("mirostat", request.settings["mirostat"], 0, 2)
        if version == 1:
            raise ParameterError("mirostat", "mirostat asks for Mirostat 1, and gpusample has only version 2")
        tau = request.base.mirostat_tau
        request.changes["mirostat_tau"] = (5.0 if tau is None else tau) if version else None
    if request.is_set("mirostat_tau"):
        request.copy("mirostat_tau", "mirostat_eta")
    if request.is_on("mirostat"):
        request.changes["adaptive_target"] = None
    return request.is_on("mirostat")


def read_adaptive_p(request: Request, *, zero_is_off: bool = True) -> None:
    """After `read_mirostat`. A request for one of the two displaces the other from the defaults."""
    if "adaptive_target" in request.settings:
        target = min(values.real("adaptive_target", request.settings["adaptive_target"]), 1)
        request.changes["adaptive_target"] = None if target < 0 or (zero_is_off and not target) else target
        if request.is_set("adaptive_target"):
            request.changes.setdefault("mirostat_tau", None)
    if request.is_set("adaptive_target"):
        request.clamp("adaptive_decay", 0, 0.99)


def dry_is_on(request: Request) -> bool:
    return bool(request["dry_multiplier"] and request["dry_window"] != 0)


def breakers(request: Request, default: tuple[str, ...] = DEFAULT_BREAKERS) -> tuple[Any, ...]:
    """A list, or its JSON inside a string, with or without the brackets."""
    name = "dry_sequence_breakers"
    given = request.settings.get(name, default)
    if isinstance(given, str):
        try:
            given = json.loads(given if given.lstrip().startswith("[") else f"[{given}]")
        except (ValueError, RecursionError):
            raise values.refusal(name, "a list of strings, or its JSON", given) from None
    return values.items(name, given, "strings")


def read_dry_shape(request: Request) -> None:
    request.truncate("dry_allowed_length")
    request.copy("dry_allowed_length")
    if values.real("dry_base", request.settings.get("dry_base", 0)) >= 1:  # less means the default
        request.copy("dry_base")


def read_dry(request: Request, default: tuple[str, ...] = DEFAULT_BREAKERS) -> None:
    """All but the multiplier and the window, which say whether it is on."""
    if not dry_is_on(request):
        return  # clients send their breakers with every request, and those should need no tokenizer
    read_dry_shape(request)
    name, base, given = "dry_sequence_breakers", request.base, breakers(request, default)
    if given == default and (base.dry_breaker_ids or base.dry_breaker_sequences or base.dry_multiplier):
        return  # the defaults say which ids the usual breakers are
    for field, ids in request.text.dry_breakers(name, given).items():
        request.changes[field] = FIELD_CHECKS[field](name, ids)


def bias_pairs(request: Request) -> list[tuple[Any, Any]]:
    """From an object, or a list of pairs. `false` is a ban."""
    name = "logit_bias"
    value = request.settings[name] if request.is_on(name) else ()
    if isinstance(value, Mapping):
        value = [(values.spelled_id(target), bias) for target, bias in mapping(name, value).items()]
    pairs = []
    for pair in values.items(name, value, "[token, bias] pairs"):
        if isinstance(pair, Mapping) and set(pair) == {"token", "bias"}:  # as llama.cpp reports them
            pair = pair["token"], False if pair["bias"] is None else pair["bias"]
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise values.refusal(name, "an object, or a list of [token, bias] pairs", value)
        pairs.append((pair[0], -math.inf if pair[1] is False else pair[1]))
    return pairs


def read_bad_words(request: Request) -> None:
    if request.is_on("bad_words"):
        request.ban("bad_words", request.text.bad_words("bad_words", request.settings["bad_words"]))


def read_token_bans(request: Request) -> None:
    """Ids with commas between them."""
    name = "custom_token_bans"
    if request.is_on(name):
        ids = request.settings[name]
        if isinstance(ids, str):
            ids = [values.spelled_id(each) for each in ids.replace(",", " ").split()]
        request.ban(name, [[token] for token in one_or_more_ids(name, ids)])


def one_or_more_ids(name: str, ids: object) -> tuple[int, ...]:
    return values.token_ids(name, ids if isinstance(ids, Iterable) else [ids])


def ban_end_tokens(request: Request, name: str) -> None:
    if request.flag(name):
        if not request.base.stop_token_ids:
            raise ParameterError(name, f"{name} bans the model's end tokens; {NEEDS_END_TOKENS}")
        request.ban(name, [[token] for token in request.base.stop_token_ids])


def read_stop_ids(request: Request) -> None:
    """With `ignore_eos`, the model's end tokens no longer end the text."""
    name = "stop_token_ids"
    own = values.token_ids(name, request.settings[name]) if request.is_on(name) else ()
    inherited = request.base.stop_token_ids
    if request.flag("ignore_eos"):
        if request["min_tokens"]:
            request.changes["min_tokens_ids"] = tuple(dict.fromkeys((*request["min_tokens_ids"], *inherited)))
        inherited = ()
    request.changes[name] = tuple(dict.fromkeys((*own, *inherited)))


def read_logprobs(request: Request, *, top_by_default: int) -> None:
    """`logprobs` is a switch in chat, where `top_logprobs` counts, and is the count in completions."""
    settings = request.settings
    logprobs = settings.get("logprobs")
    if logprobs is True:
        top = settings.get("top_logprobs", top_by_default)
        request.changes["logprobs"] = FIELD_CHECKS["logprobs"]("top_logprobs", top)
    elif request.is_on("top_logprobs"):
        raise ParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
    elif logprobs is False:
        request.changes["logprobs"] = None
    else:
        request.copy("logprobs")
    if "post_sampling_probs" in settings:
        request.changes["logprobs_mode"] = "processed" if request.flag("post_sampling_probs") else "raw"


def read_loops(request: Request) -> None:
    name = "repetition_detection"
    if not request.is_on(name):
        return
    given = mapping(name, request.settings[name])
    if not set(given) <= set(_LOOP_FIELDS):
        raise values.refusal(name, f"an object of {', '.join(_LOOP_FIELDS)}", given)
    try:
        sizes = {key: values.integer(key, given.get(key, 0), 0) for key in _LOOP_FIELDS}
        sizes["min_pattern_size"] = sizes["min_pattern_size"] or 1
        if not sizes["max_pattern_size"]:
            request.switch_off(["loop_max_period"])
            return
        values.integer("min_pattern_size", sizes["min_pattern_size"], 0, sizes["max_pattern_size"])
        for key, field in _LOOP_FIELDS.items():
            request.changes[field] = FIELD_CHECKS[field](key, sizes[key])
    except ParameterError as error:
        raise ParameterError(name, f"{name}: {error}") from None


def usual_marker(text: Text, field: str) -> tuple[int, ...]:
    """Only a token of its own: text of several tokens merges with its neighbours, and would be missed."""
    name, tag = "thinking_budget", _THINKING_TAGS[field]
    ids = text.encode_within(name, tag)
    if len(ids) != 1:
        raise ParameterError(
            name,
            f"{name} needs the markers of the model's thinking, and {tag} is not one of its tokens; give "
            "reasoning_budget_start_tag and reasoning_budget_end_tags, or thinking_start_ids and "
            "thinking_end_ids among the defaults",
        )
    return ids


def read_thinking(request: Request) -> None:
    """The markers are the request's, else those of the defaults, else the usual ones."""
    if "thinking_budget" in request.settings:
        budget = values.integer("thinking_budget", request.settings["thinking_budget"], -1)
        request.changes["thinking_budget"] = None if budget == -1 else budget
    if not request.is_set("thinking_budget"):
        return
    start, end, message = (f"reasoning_budget_{part}" for part in ("start_tag", "end_tags", "message"))
    for name, field in ((start, "thinking_start_ids"), (end, "thinking_end_ids")):
        if request.is_on(name):
            tags = request.settings[name]
            if name == end and isinstance(tags, list | tuple):
                tags, *others = tags
                if any(other not in ("", tags) for other in others):
                    raise ParameterError(name, f"{name} holds several tags, and gpusample watches for one")
            request.changes[field] = FIELD_CHECKS[field](name, request.text.encode_within(name, tags))
        elif not request.is_set(field):
            request.changes[field] = usual_marker(request.text, field)
    if message in request.settings:
        words = request.is_on(message) and request.text.encode_within(message, request.settings[message])
        closing = (*words, *request["thinking_end_ids"]) if words else None
        request.changes["thinking_closing_ids"] = FIELD_CHECKS["thinking_closing_ids"](message, closing)
    elif request["thinking_end_ids"] != request.base.thinking_end_ids:
        request.changes["thinking_closing_ids"] = None
