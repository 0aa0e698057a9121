"""From transformers' logits processors to `SamplingParams` that do the same."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformers import LogitsProcessor

from ...errors import ParameterError
from ...params import SamplingParams
from ...rules.declared import FIELDS

# The processors that gpusample can stand in for, and the setting that each comes from.
SETTING_OF = {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "TemperatureLogitsWarper": "temperature",
    "TopHLogitsWarper": "top_h",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
}
_NEUTRAL = SamplingParams()


class Translation(NamedTuple):
    params: SamplingParams | list[SamplingParams]  # for all prompts, or for each
    processors: list[Any]  # that run ahead of the draw
    normalises: bool = False  # the scores that are returned


def _own_name(processor: object) -> str | None:
    kind = type(processor)
    return kind.__name__ if kind.__module__ == LogitsProcessor.__module__ else None


def _read(settings: dict[str, Any]) -> SamplingParams:
    return SamplingParams.from_hf(settings, defaults=_NEUTRAL)


def _setting(processor: object, config: Any, prompt_width: int) -> dict[str, Any] | None:
    """What makes the sampler do this processor's work, if anything does."""
    name = SETTING_OF.get(_own_name(processor) or "")
    if name is None or (value := getattr(config, name)) is None:
        return None
    if name in ("min_length", "min_new_tokens"):
        return {"min_new_tokens": max((config.min_length or 0) - prompt_width, config.min_new_tokens or 0)}
    try:
        _read({"do_sample": True, name: value})
    except ParameterError:
        return None
    return {name: value}


def _overlaid(params: SamplingParams, extra: SamplingParams) -> SamplingParams:
    changes = {
        name: value for name, field in FIELDS.items() if (value := getattr(extra, name)) != field.default
    }
    return params.replace(
        **changes
        | {
            "stop_token_ids": (*params.stop_token_ids, *extra.stop_token_ids),
            "bad_words_ids": (*params.bad_words_ids, *extra.bad_words_ids),
            "logit_bias": {**(params.logit_bias or {}), **(extra.logit_bias or {})},
        }
    )


def translate(
    extra: SamplingParams | None, callers: list[Any], processors: list[Any], config: Any, prompt_width: int
) -> Translation:
    """Takes processors off the end of the list for as long as it can, so that their order holds."""
    left = list(processors)
    normalises = bool(left) and _own_name(left[-1]) == "LogitNormalization"
    del left[len(left) - normalises :]
    settings = {"do_sample": bool(config.do_sample), "eos_token_id": config.eos_token_id}
    while left and left[-1] not in callers and (setting := _setting(left[-1], config, prompt_width)):
        settings |= setting
        left.pop()
    # The end tokens only tell which bad words to spare. A row ends where the stopping criteria say.
    params = _read(settings).replace(stop_token_ids=())
    return Translation(_overlaid(params, extra) if extra else params, left, normalises)
