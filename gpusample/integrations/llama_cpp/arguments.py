"""The arguments of llama-cpp-python's calls, with the meaning that it gives them."""

import inspect
from collections.abc import Mapping
from functools import cache
from typing import Any

from ...errors import ParameterError
from ...inputs import values
from ...params import SamplingParams
from ...presets.keys import PENALTIES, SETTINGS, setting_of
from ...presets.llama_cpp import ORDER
from ...presets.request import Request, mapping
from ...presets.text import Text
from ...rules.declared import FIELD_CHECKS
from ...vocabulary import Vocabulary

__all__ = ["arguments_of", "check_extra", "check_logprobs", "check_single_draw", "params_of", "read_extra"]

_NEUTRAL = SamplingParams()
# Our fields, and the arguments of `Llama.generate` that set them.
_ARGUMENTS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repeat_penalty",
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
}
_MIROSTAT = ("mirostat_tau", "mirostat_eta")
# The fields that `extra` cannot set, and what to do instead.
_NOT_EXTRA = {
    **dict.fromkeys((*_ARGUMENTS, "seed"), "each call has an argument for it"),
    **dict.fromkeys(_MIROSTAT, "pass it to each call, with mirostat_mode=2"),
    "penalty_window": "pass last_n_tokens_size to Llama",
    "stop_token_ids": "pass stop= to each call",
    **dict.fromkeys(("logprobs", "logprob_token_ids"), "pass logprobs= to each call"),
    "guidance_scale": "there are no unconditional logits here",
}
_NOT_EXTRA_KEYS = _NOT_EXTRA | {
    "mirostat": "pass mirostat_mode to each call",
    **dict.fromkeys(("dynatemp_low", "dynatemp_high"), "set dynatemp_range, around each call's temperature"),
    **dict.fromkeys(("repeat_last_n", "repetition_penalty_range"), _NOT_EXTRA["penalty_window"]),
    "banned_strings": "pass banned_strings to Llama",
}
_RAW_LOGPROBS = "llama-cpp-python works out the logprobs itself, from the raw logits"
# Fields that tune a call's penalties. llama.cpp's server has no keys for them.
_PENALTY_RULES = ("penalize_prompt", "repetition_compounds")
# What each argument asks for, and the values that do not.
_REFUSED = {
    "mirostat_mode": ("a Mirostat other than 2", (0, 2)),
    "tfs_z": ("tail-free sampling", (1,)),
    "penalize_nl": ("penalties that spare newlines", (True,)),
}


def _refuse_unhonoured(arguments: Mapping[str, Any]) -> None:
    for name, (what, honoured) in _REFUSED.items():
        if name in arguments and arguments[name] not in honoured:
            raise ParameterError(name, f"{name} asks for {what}, which gpusample cannot honour; leave it out")


@cache
def _signature(method: Any) -> tuple[inspect.Signature, dict[str, Any]]:
    """Without `self`; and the defaults."""
    _, *parameters = inspect.signature(method).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    return inspect.Signature(parameters), defaults


def arguments_of(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by name, with llama-cpp-python's defaults. Refuses what cannot be honoured."""
    signature, defaults = _signature(method.__func__)
    if args or not kwargs.keys() <= defaults.keys():  # not so for `sample`, which runs for each token
        kwargs = signature.bind(*args, **kwargs).arguments
    _refuse_unhonoured(kwargs)
    return defaults | kwargs


def check_extra(extra: SamplingParams) -> None:
    for name, remedy in _NOT_EXTRA.items():
        if getattr(extra, name) != getattr(_NEUTRAL, name):
            raise ParameterError(name, f"extra cannot set {name}; {remedy}")


def check_logprobs(arguments: Mapping[str, Any], extra: SamplingParams) -> None:
    if arguments["logprobs"] is not None and extra.logprobs_mode != "raw":
        raise ParameterError("logprobs_mode", f"extra's logprobs_mode cannot be honoured; {_RAW_LOGPROBS}")


def _penalty_rules(request: Request) -> dict[str, Any]:
    """The reader sees no call's penalties, so it would take what tunes them for idle."""
    rules = {}
    for name, value in request.settings.items():
        key = request.spelled[name]
        if name in _PENALTY_RULES:
            rules[name] = FIELD_CHECKS[name](key, value)
            if rules[name] == "repetition":  # the field's default, which stands for "none" here
                raise values.refusal(key, '"all" or "none" in extra', value)
        elif request.is_on(name) and set(SETTINGS[name].needs) & set(PENALTIES):
            raise request.refuse(key, SETTINGS[name].what)
    return rules


def read_extra(given: Mapping[str, Any], vocabulary: Vocabulary, ends: Any) -> SamplingParams:
    """From the keys of llama.cpp's server."""
    keys = mapping("extra", given)
    for key in keys:  # also at a neutral value, which a call's default would displace
        if (setting := setting_of(key)) and (remedy := _NOT_EXTRA_KEYS.get(setting.name)):
            raise ParameterError(key, f"extra cannot set {key}; {remedy}")
    request = Request(keys, _NEUTRAL, Text())
    rules = {"penalize_prompt": _NEUTRAL.penalize_prompt} | _penalty_rules(request)
    for name, raw in (("logprobs_mode", "raw"), ("post_sampling_probs", False)):
        if request.settings.get(name, raw) != raw:
            key = request.spelled[name]
            raise ParameterError(key, f"extra cannot set {key}; {_RAW_LOGPROBS}")
    defaults = SamplingParams(dry_window=SamplingParams.from_llama_cpp({}).dry_window, stop_token_ids=ends)
    extra = SamplingParams.from_llama_cpp(keys, defaults=defaults, vocabulary=vocabulary, strict=True)
    for key in request.unknown:  # even a strict reader leaves lengths, grammars and the like to its caller
        raise ParameterError(key, f"extra cannot set {key}; it holds only sampling settings")
    return extra.replace(stop_token_ids=(), **rules)


def check_single_draw(arguments: Mapping[str, Any], params: SamplingParams, banned_strings: object) -> None:
    """Refuses what needs to know of earlier draws, or where the prompt ends."""
    if arguments["grammar"] is not None:
        raise ParameterError("grammar", "sample keeps no place in a grammar; pass grammar to generate")
    asked = {
        "mirostat_mode": params.mirostat_tau is not None,
        "adaptive_target": params.adaptive_target is not None,
        "banned_strings": banned_strings,
        **{name: getattr(params, name) for name in ("loop_max_period", "forced_ids", "begin_suppress_ids")},
        "min_tokens_ids": params.min_tokens_ids,
    }
    for name in filter(asked.get, asked):
        raise ParameterError(name, f"{name} follows a whole text, and sample draws one token; use generate")


def params_of(
    arguments: Mapping[str, Any], extra: SamplingParams, window: int, seed: int | None
) -> SamplingParams:
    arguments = {**arguments, "top_k": max(values.integer("top_k", arguments["top_k"]), 0)}
    temperature = values.real("temp", arguments["temp"])
    mirostat = _MIROSTAT if arguments["mirostat_mode"] and temperature > 0 else ()
    # Greedy, the raw distribution and Mirostat all skip the filters, and the last two the temperature.
    if temperature <= 0 or mirostat:
        arguments |= {"temp": int(temperature != 0), "top_k": 0, "top_p": 1, "min_p": 0, "typical_p": 1}
    fields = {field: FIELD_CHECKS[field](name, arguments[name]) for field, name in _ARGUMENTS.items()}
    fields |= {name: values.real(name, arguments[name]) for name in mirostat}
    if temperature == 0:
        fields |= {"dynatemp_range": 0, "xtc_probability": 0}
    return extra.replace(
        **fields,
        order=extra.order or ORDER,
        penalty_window=max(window, 0),
        penalize_prompt="all" if extra.penalize_prompt == "all" else "none",
        seed=seed,
    )
