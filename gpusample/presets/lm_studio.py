"""LM Studio's presets, with the meaning that its llama.cpp engine gives them."""

import math
from collections.abc import Mapping
from typing import Any

from ..inputs import values
from ..rules.settings import Settings
from . import llama_cpp, topics
from .keys import plain, setting_of
from .request import NEUTRAL, Request, inside, mapping, member
from .source import Source

_PREFIX = "llm.prediction."


def _unwrap(document: object) -> dict[Any, Any]:
    preset = mapping("settings", document)
    if (older := member(preset, "inference_params")) is not None:
        return inside("inference_params", older, preset)
    fields = member(mapping("operation", member(preset, "operation")), "fields")
    settings: dict[str, Any] = {}
    for field in values.items("fields", fields, "objects with a key and a value"):
        if not isinstance(field, Mapping) or not isinstance(key := member(field, "key"), str):
            raise values.refusal("fields", "a list of objects with a key and a value", field)
        key = key.strip()
        key = key[len(_PREFIX) :] if key.lower().startswith(_PREFIX) else key
        settings |= _spread(key, member(field, "value"))
    return inside("fields", settings, preset)


def _spread(key: str, value: Any) -> dict[str, Any]:
    """A field as flat settings."""
    if not (isinstance(value, Mapping) and (setting := setting_of(key))):
        return {key: value}
    parts = {plain(str(part)): each for part, each in value.items()}
    if setting.name == "mirostat" and "version" in parts:
        tau, eta = parts.get("targetentropy"), parts.get("learningrate")
        return {key: parts["version"], "mirostat_tau": tau, "mirostat_eta": eta}
    if "checked" not in parts:
        return {key: value}
    if values.flag(key, parts["checked"]):
        return {key: parts.get("value")}
    return {key: getattr(NEUTRAL, setting.name, None)}


def _read(request: Request) -> Settings:
    llama_cpp.read_basics(request)
    topics.read_later_filters(request)
    if topics.read_mirostat(request):
        llama_cpp.leave_only_temperature(request)
    pairs = topics.bias_pairs(request)
    request.set_biases(
        "logit_bias", [(token, -math.inf if bias == "-inf" else bias) for token, bias in pairs]
    )
    return request.build(order=llama_cpp.ORDER, penalize_prompt="all")


SOURCE = Source(
    name="lm-studio",
    program="LM Studio",
    defaults={
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "repetition_penalty": 1.1,
        "penalty_window": 64,
    },
    read=_read,
    keys="""temperature topKSampling topPSampling minPSampling repeatPenalty seed llama.locallyTypicalSampling
        llama.presencePenalty llama.frequencyPenalty llama.xtcProbability llama.xtcThreshold
        llama.mirostatSampling llama.logitBias""",
    borrowed="mirostat_tau mirostat_eta repeat_last_n repetition_penalty_range top_n_sigma",
    refused="llama.tailFreeSampling",
    others="""systemPrompt promptTemplate stopStrings toolCallStopStrings maxPredictedTokens structured tools
        contextOverflowPolicy contextPrefill reasoning.parsing llama.cpuThreads speculativeDecoding.draftModel
        input_prefix input_suffix antiprompt pre_prompt pre_prompt_prefix pre_prompt_suffix n_threads
        memory_f16 multiline_input""",
    marks="operation inference_params",
    nests="operation inference_params",
    unwrap=_unwrap,
)
