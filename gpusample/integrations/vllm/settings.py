"""Reads vLLM's `SamplingParams`, with vLLM's meaning."""

import difflib
import json
from collections.abc import Mapping
from typing import Any

from ...errors import ParameterError
from ...limits import MAX_LOGPROBS
from ...params import SamplingParams

_SAME_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "logit_bias"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)
_SWITCHES = ("repetition_compounds", "round_bf16")
_NESTED = ("sequence_bias", "forced_ids", "dry_breaker_sequences", "stages")
_XARGS = (
    *("top_h", "top_n_sigma", "typical_p", "epsilon_cutoff", "eta_cutoff", "min_keep", "order"),
    *("xtc_probability", "xtc_threshold", "dynatemp_range", "dynatemp_exponent"),
    *("dry_multiplier", "dry_base", "dry_allowed_length", "dry_window", "dry_breaker_ids"),
    *("no_repeat_ngram_size", "penalty_window", "penalize_prompt", *_SWITCHES),
    *("mirostat_tau", "mirostat_eta", "adaptive_target", "adaptive_decay"),
    *("xtc_protected_ids", "begin_suppress_ids", *_NESTED),
)
# Only vLLM's scheduler can end a request, and only its own budget heeds a grammar.
_VLLMS_FIELDS = {"loop": "repetition_detection", "thinking": "thinking_token_budget"}
_NOT_XARGS = frozenset(SamplingParams().to_dict()).difference(_XARGS)
# How other programs' sampling keys begin.
_OTHER_SAMPLERS = (
    *("adaptive_", "banned_", "dry_", "dynatemp", "mirostat", "rep_pen"),
    *("repeat_", "smoothing_", "tfs", "top_a", "xtc_"),
)
# The default order, but vLLM runs min-p ahead of top-p. It commutes with top-k, which is the faster start.
_ORDER = ("temperature", "top_h", "top_n_sigma", "top_k", "min_p")
_MOST_KEYS, _MOST_ITEMS = 256, 1 << 16  # the whole engine waits while a request is read


def read_request(request: Any, seed: int | None = None) -> SamplingParams:
    """Everything but the thinking budget, and `min_tokens` if it `outlives_stop_tokens`."""
    fields = {name: getattr(request, name) for name in _SAME_FIELDS}
    if request.min_tokens and not outlives_stop_tokens(request):
        fields.update(min_tokens=request.min_tokens, stop_token_ids=sorted(request.all_stop_token_ids))
    if request.logprobs is not None and 0 <= request.logprobs <= MAX_LOGPROBS:
        fields.update(logprobs=request.logprobs)
    fields.update(
        allowed_token_ids=request.allowed_token_ids or None,
        bad_words_ids=request.bad_words_token_ids or (),
        seed=seed,
    )
    params = SamplingParams.from_dict({"order": _ORDER, **fields, **read_xargs(request)})
    if params.forced_ids and request.structured_outputs is not None:
        raise ParameterError("forced_ids", "forced_ids could break the grammar of structured_outputs")
    return params


def outlives_stop_tokens(request: Any) -> bool:
    """Whether `min_tokens` holds back a token that does not end the request. It would end a sequence."""
    return bool(request.min_tokens and request.ignore_eos)


def read_xargs(request: Any) -> dict[str, Any]:
    """Keys that look like no sampling setting are left to the other parts of vLLM that read them."""
    given: Mapping[Any, Any] = request.extra_args or {}
    if len(given) > _MOST_KEYS:
        raise ParameterError("vllm_xargs", f"vllm_xargs has {len(given)} keys; the limit is {_MOST_KEYS}")
    for key, value in given.items():
        if key in _XARGS and isinstance(value, list | dict | str) and len(value) > _MOST_ITEMS:
            unit = "characters" if isinstance(value, str) else "items"
            raise ParameterError(key, f"{key} has {len(value)} {unit}; the limit is {_MOST_ITEMS}")
        if key not in _XARGS and isinstance(key, str):
            _refuse_lookalike(key)
    xargs = {key: given[key] for key in _XARGS if key in given}
    # The server's schema takes nothing nested here, and turns booleans into numbers.
    xargs |= {key: _parsed(key, xargs[key]) for key in _NESTED if isinstance(xargs.get(key), str)}
    return xargs | {key: bool(xargs[key]) for key in _SWITCHES if xargs.get(key) in (0, 1)}


def _parsed(key: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ParameterError(key, f"{key} is text, but not valid JSON: {error}") from None


def _refuse_lookalike(key: str) -> None:
    if key in _NOT_XARGS:
        field = _VLLMS_FIELDS.get(key.partition("_")[0], "if it has one")
        raise ParameterError(key, f"{key} cannot be set in vllm_xargs; use vLLM's own field, {field}")
    near = difflib.get_close_matches(key[:64], _XARGS, 1, 0.85)
    if near or key.startswith(_OTHER_SAMPLERS):
        hint = f"; did you mean {near[0]}?" if near else ""
        raise ParameterError(key, f"{key[:64]!r} in vllm_xargs is not a setting of gpusample{hint}")
