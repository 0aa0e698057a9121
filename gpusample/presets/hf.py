"""transformers' generation settings."""

import math
from collections.abc import Mapping
from typing import Any

from ..errors import ParameterError
from ..inputs import values
from ..rules.declared import FIELD_CHECKS
from ..rules.settings import Settings
from . import topics
from .request import Request
from .source import Source

SAMPLING_ONLY = ("top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def _read(request: Request) -> Settings:
    _read_filters(request)
    _read_stopping(request)
    _read_sequence_bias(request)
    _read_bans(request)
    _read_forced(request)
    request.copy("repetition_penalty", "no_repeat_ngram_size", "guidance_scale")
    request.copy("presence_penalty", "frequency_penalty", "seed")  # models name them for other engines
    if request["repetition_penalty"] != 1 and request.is_on("guidance_scale"):
        # transformers guides log-probabilities, not logits. Only this penalty can tell the difference.
        raise request.refuse("guidance_scale", "a repetition penalty on guided log-probabilities")
    return request.build(order=(), penalize_prompt="repetition")


def _read_filters(request: Request) -> None:
    request.copy("temperature", "top_k", "min_p")
    request.clamp("top_p", high=1)
    request.clamp("typical_p", high=1)
    for key in ("epsilon_cutoff", "eta_cutoff"):
        if key in request.settings:
            cutoff = values.real(key, request.settings[key])
            request.changes[key] = cutoff if 0 < cutoff < 1 else 0

    # As in generate(), a call that leaves do_sample out takes it from the model.
    samples = request.flag("do_sample") if "do_sample" in request.settings else request.base.temperature > 0
    if samples or request["top_k"] <= 1:
        request.settled.add("penalty_alpha")  # transformers does no contrastive search then
    if samples:
        request.copy("top_h")
        if request.changes.get("top_h") == 0:
            raise ParameterError(
                "top_h", "top_h must be above 0 in transformers; leave it out to turn it off"
            )
        request.changes.setdefault("temperature", request.base.temperature or 1)
    else:
        for name in (*SAMPLING_ONLY, *["temperature"] * bool(request["temperature"])):
            request.pass_over(name, "do_sample is not true")
        request.switch_off(SAMPLING_ONLY)
        request.changes["temperature"] = 0


def _new_tokens(request: Request, name: str, length: object, instead: str) -> int:
    """A length that counts the prompt. Only a decoder's is known: its start token."""
    if "decoder_start_token_id" not in request.given:
        raise ParameterError(
            name, f"{name} counts on the prompt's length, which is not known here; give {instead}"
        )
    return values.integer(name, length, 1) - 1


def _read_stopping(request: Request) -> None:
    settings = request.settings
    if names := [name for name in ("eos_token_id", "stop_token_ids") if name in settings]:
        ids = (token for name in names for token in topics.one_or_more_ids(name, settings[name]))
        request.changes["stop_token_ids"] = tuple(ids if len(names) == 1 else dict.fromkeys(ids))
    if "min_tokens" in settings:
        request.copy("min_tokens")
    elif request.is_on("min_length"):
        least = _new_tokens(request, "min_length", settings["min_length"], "min_new_tokens")
        request.changes["min_tokens"] = least


def _read_sequence_bias(request: Request) -> None:
    key = "sequence_bias"
    value = request.settings.get(key, ())
    entries = value.items() if isinstance(value, Mapping) else values.items(key, value, "[ids, bias] pairs")
    biases = {}  # the last entry for a sequence wins
    for entry in entries:
        if not isinstance(entry, list | tuple) or len(entry) != 2:
            raise values.refusal(key, "a list of [ids, bias] pairs", value)
        biases[values.token_ids(key, entry[0])] = values.bias(key, entry[1])

    request.set_biases(key, [(ids[0], bias) for ids, bias in biases.items() if len(ids) == 1])
    longer = {ids: bias for ids, bias in biases.items() if len(ids) != 1 and bias != 0}
    request.ban(key, [ids for ids, bias in longer.items() if bias == -math.inf])
    if finite := [(ids, bias) for ids, bias in longer.items() if bias > -math.inf]:
        bans = [(ids, bias) for ids, bias in request.base.sequence_bias if bias == -math.inf]
        request.changes[key] = [*bans, *finite]


def _read_bans(request: Request) -> None:
    settings = request.settings
    words = values.items("bad_words_ids", settings.get("bad_words_ids", ()), "lists of token ids")
    ids = (values.token_ids("bad_words_ids", word) for word in words)
    stops = {(token,) for token in request["stop_token_ids"]}  # transformers never lets these be bad words
    request.ban("bad_words_ids", [word for word in ids if word not in stops])

    # Bans, not biases: transformers lets these ids lie outside the vocabulary.
    suppressed = values.token_ids("suppress_tokens", settings.get("suppress_tokens", ()))
    request.ban("suppress_tokens", [[token] for token in suppressed])
    request.rename("begin_suppress_tokens", "begin_suppress_ids")
    at_first = (*request.base.begin_suppress_ids, *request["begin_suppress_ids"])
    request.changes["begin_suppress_ids"] = tuple(dict.fromkeys(at_first))


def _forced_first(request: Request) -> dict[int, int]:
    """transformers counts from the decoder's start token, which is then the whole prompt."""
    name, forced = "forced_decoder_ids", {}
    for pair in values.items(name, request.settings.get(name, ()), "[index, token] pairs"):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise values.refusal(name, "a list of [index, token] pairs", request.settings[name])
        if pair[1] is not None:  # Whisper leaves the language to the model
            forced[values.integer(name, pair[0], 1) - 1] = pair[1]
    forced = dict(FIELD_CHECKS["forced_ids"](name, forced) or {})
    if (first := request.settings.get("forced_bos_token_id")) is not None:
        forced.setdefault(0, values.token_id("forced_bos_token_id", first))
    return forced


def _forced_last(request: Request) -> dict[int, int]:
    name, given = "forced_eos_token_id", request.given
    if not request.is_on(name):
        return {}
    ids = topics.one_or_more_ids(name, request.settings[name])
    if len(set(ids)) != 1:
        raise request.refuse(name, "a choice among several last tokens")
    if "max_new_tokens" in given:
        count = values.integer("max_new_tokens", given["max_new_tokens"], 1)
    elif "max_length" in given:
        values.integer("max_length", given["max_length"], 2)
        count = _new_tokens(request, name, given["max_length"], "max_new_tokens")
    else:
        raise ParameterError(name, f"{name} needs to know the last position; give max_new_tokens")
    return dict(FIELD_CHECKS["forced_ids"](name, {count - 1: ids[0]}))


def _read_forced(request: Request) -> None:
    first = _forced_first(request)
    if first and request.is_on("begin_suppress_tokens"):  # the text begins after the forced tokens
        last = first[max(first)]
        request.ban("begin_suppress_tokens", [(last, token) for token in request["begin_suppress_ids"]])
    if forced := first | _forced_last(request):
        request.changes["forced_ids"] = {**(request.base.forced_ids or {}), **forced}


def _unwrap(settings: Any) -> Any:
    return settings.to_dict() if hasattr(settings, "to_dict") else settings  # a GenerationConfig


SOURCE = Source(
    name="hf",
    program="transformers",
    defaults={"temperature": 0, "top_k": 50},
    read=_read,
    keys="""do_sample temperature top_h top_k top_p min_p typical_p epsilon_cutoff eta_cutoff
        repetition_penalty no_repeat_ngram_size guidance_scale eos_token_id min_new_tokens min_length
        sequence_bias bad_words_ids suppress_tokens begin_suppress_tokens forced_bos_token_id
        forced_eos_token_id forced_decoder_ids""",
    borrowed="presence_penalty frequency_penalty seed stop_token_ids",
    refused="""num_beams constraints force_words_ids penalty_alpha dola_layers watermarking_config
        encoder_repetition_penalty encoder_no_repeat_ngram_size exponential_decay_length_penalty""",
    others="""max_length max_new_tokens max_time stop_strings early_stopping length_penalty diversity_penalty
        num_beam_groups num_return_sequences renormalize_logits remove_invalid_values token_healing use_cache
        cache_implementation cache_config max_cache_len return_legacy_cache output_attentions
        output_hidden_states output_scores output_logits return_dict_in_generate pad_token_id bos_token_id
        decoder_start_token_id use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule
        assistant_confidence_threshold assistant_early_exit assistant_lookbehind assistant_ensemble_weight
        target_lookbehind speculation_type prompt_lookup_num_tokens max_matching_ngram_size compile_config
        disable_compile continuous_batching_config low_memory prefill_chunk_size _commit_hash
        _from_model_config transformers_version alignment_heads is_multilingual lang_to_id task_to_id language
        task max_initial_timestamp_index no_timestamps_token_id prev_sot_token_id return_timestamps""",
    unwrap=_unwrap,
)
