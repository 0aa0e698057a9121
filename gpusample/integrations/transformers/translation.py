"""From transformers' logits processors to `SamplingParams` that do the same."""

from __future__ import annotations

from typing import Any, NamedTuple

from transformers import LogitsProcessor

from ...errors import ParameterError
from ...limits import MAX_POSITION
from ...params import SamplingParams
from ...rules.declared import FIELDS

# The processors that `from_hf` can stand in for, and the setting that each comes from.
SETTING_OF = {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "TemperatureLogitsWarper": "temperature",
    "TopHLogitsWarper": "top_h",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
}
_JOINED = ("stop_token_ids", "bad_words_ids", "sequence_bias", "begin_suppress_ids")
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


def _placed(processor: Any, prompt_width: int, later: SamplingParams) -> SamplingParams | None:
    """`later`, after a processor that acts at one position or bans for good, if the sampler can do its work.

    These are read from the processor, because Whisper makes its own.
    """
    name = _own_name(processor)
    if name == "SuppressTokensLogitsProcessor":
        ids = processor.suppress_tokens.tolist()
        return later.replace(bad_words_ids=(*later.bad_words_ids, *([each] for each in ids if each >= 0)))
    if name == "SuppressTokensAtBeginLogitsProcessor" and processor.begin_index == prompt_width:
        ids = processor.begin_suppress_tokens.tolist()
        return later.replace(
            begin_suppress_ids=(*later.begin_suppress_ids, *(each for each in ids if each >= 0))
        )
    if name == "ForcedBOSTokenLogitsProcessor":
        return _forced(1 - prompt_width, [processor.bos_token_id], later)
    if name == "ForcedEOSTokenLogitsProcessor":
        return _forced(
            processor.max_length - 1 - prompt_width, processor.eos_token_id.reshape(-1).tolist(), later
        )
    return None


def _forced(position: int, ids: list[int], later: SamplingParams) -> SamplingParams | None:
    forced = later.forced_ids or {}
    if not 0 <= position <= MAX_POSITION or position in forced:
        return later
    # transformers draws among several ids; and there, a later ban beats the forcing.
    banned = (ids[0],) in later.bad_words_ids or (position == 0 and ids[0] in later.begin_suppress_ids)
    return None if len(set(ids)) > 1 or banned else later.replace(forced_ids={**forced, position: ids[0]})


def _overlaid(params: SamplingParams, extra: SamplingParams) -> SamplingParams:
    changes = {
        name: value for name, field in FIELDS.items() if (value := getattr(extra, name)) != field.default
    }
    changes |= {name: (*getattr(params, name), *getattr(extra, name)) for name in _JOINED}
    changes["forced_ids"] = {**(params.forced_ids or {}), **(extra.forced_ids or {})}
    changes["logit_bias"] = biases = dict(params.logit_bias or {})
    for token, bias in (extra.logit_bias or {}).items():
        biases[token] = biases.get(token, 0) + bias
    return params.replace(**changes)


def translate(
    extra: SamplingParams | None, callers: list[Any], processors: list[Any], config: Any, prompt_width: int
) -> Translation:
    """Takes processors off the end of the list for as long as it can, so that their order holds."""
    left = list(processors)
    normalises = bool(left) and _own_name(left[-1]) == "LogitNormalization"
    del left[len(left) - normalises :]
    settings = {"do_sample": bool(config.do_sample), "eos_token_id": config.eos_token_id}
    placed = _NEUTRAL
    while left and left[-1] not in callers:
        if with_it := _placed(left[-1], prompt_width, placed):
            placed = with_it
        elif setting := _setting(left[-1], config, prompt_width):
            settings |= setting
        else:
            break
        left.pop()
    # The end tokens only tell which bad words to spare. A row ends where the stopping criteria say.
    params = _overlaid(_read(settings).replace(stop_token_ids=()), placed)
    return Translation(_overlaid(params, extra) if extra else params, left, normalises)
