"""transformers' generation settings."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import ParameterError
from ..inputs import values
from ..rules.settings import Settings
from .request import Request, Tokenize

DEFAULTS = {"temperature": 0, "top_k": 50}
_SAMPLING_ONLY = ("top_h", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


def read(settings: Any, defaults: Settings, tokenize: Tokenize | None) -> Settings:
    if hasattr(settings, "to_dict"):  # a GenerationConfig
        settings = settings.to_dict()
    request = Request(settings, defaults, tokenize)
    _read_filters(request)
    _read_stopping(request)
    _read_sequence_bias(request)
    _read_bans(request)
    request.copy("repetition_penalty", "no_repeat_ngram_size", "guidance_scale")
    if request["repetition_penalty"] != 1:
        # transformers guides log-probabilities, not logits. Only this penalty can tell the difference.
        request.refuse("guidance_scale", "a repetition penalty on guided log-probabilities", 1)
    _refuse_the_rest(request)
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
    if samples:
        request.copy("top_h")
        if request.changes.get("top_h") == 0:
            raise ParameterError(
                "top_h", "top_h must be above 0 in transformers; leave it out to turn it off"
            )
        request.changes.setdefault("temperature", request.base.temperature or 1)
    else:
        if request["top_k"] > 1:
            request.refuse("penalty_alpha", "contrastive search", 0)
        request.switch_off(_SAMPLING_ONLY)
        request.changes["temperature"] = 0


def _read_stopping(request: Request) -> None:
    if "eos_token_id" in request.settings:
        eos = request.settings["eos_token_id"]
        ids = eos if isinstance(eos, Iterable) else [eos]
        request.changes["stop_token_ids"] = values.token_ids("eos_token_id", ids)
    if "min_new_tokens" in request.settings:
        request.rename("min_new_tokens", "min_tokens")
    elif values.integer("min_length", request.settings.get("min_length", 0)) > 1:  # any prompt reaches 1
        raise ParameterError(
            "min_length", "min_length counts the prompt, whose length is not known here; use min_new_tokens"
        )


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
    if any(bias != -math.inf for bias in longer.values()):
        raise ParameterError(
            key, f"{key} can bias one token, or ban a longer sequence with -inf, not bias it"
        )
    request.ban(key, list(longer))


def _read_bans(request: Request) -> None:
    settings = request.settings
    words = values.items("bad_words_ids", settings.get("bad_words_ids", ()), "lists of token ids")
    ids = (values.token_ids("bad_words_ids", word) for word in words)
    stops = {(token,) for token in request["stop_token_ids"]}  # transformers never lets these be bad words
    request.ban("bad_words_ids", [word for word in ids if word not in stops])

    # Bans, not biases: transformers lets these ids lie outside the vocabulary.
    suppressed = values.token_ids("suppress_tokens", settings.get("suppress_tokens", ()))
    request.ban("suppress_tokens", [[token] for token in suppressed])


def _refuse_the_rest(request: Request) -> None:
    request.refuse("num_beams", "beam search", 1)
    request.refuse("constraints", "constrained beam search", [])
    request.refuse("force_words_ids", "constrained beam search", [])
    request.refuse("dola_layers", "DoLa decoding")
    request.refuse("watermarking_config", "a watermark")
    request.refuse("encoder_repetition_penalty", "a penalty on the encoder's input", 1)
    request.refuse("encoder_no_repeat_ngram_size", "a ban on the encoder's n-grams", 0)
    request.refuse("exponential_decay_length_penalty", "a bias that grows with the length")
    request.refuse("begin_suppress_tokens", "a ban at the first position only", [], ())
    request.refuse("forced_bos_token_id", "a forced first token")
    request.refuse("forced_eos_token_id", "a forced last token")
    request.refuse("forced_decoder_ids", "forced tokens", [])
