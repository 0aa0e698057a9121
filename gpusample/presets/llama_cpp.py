"""Requests to llama.cpp's server, on its own endpoints and its OpenAI-style ones, and its reply to /props."""

from typing import Any

from ..rules.settings import Settings
from . import orders, topics
from .request import Request, inside, mapping, member
from .source import Source
from .topics import DEFAULT_BREAKERS

__all__ = ["DEFAULT_BREAKERS", "ORDER", "SOURCE", "leave_only_temperature", "read_basics"]

ORDER = orders.LLAMA_CPP
_RANDOM_SEED = 2**32 - 1
_NESTS = "default_generation_settings generation_settings"


def _unwrap(document: object) -> dict[Any, Any]:
    body = mapping("settings", document)
    for key in _NESTS.split():
        if (nested := member(body, key)) is not None:
            inner = mapping(key, nested)
            return inside(key, inner.get("params", inner), body)
    return body


def _read(request: Request) -> Settings:
    read_basics(request)
    request.truncate("min_keep", "n_probs", "mirostat")
    topics.read_later_filters(request)
    topics.read_dynamic_temperature(request)
    request.copy("min_keep", "dry_multiplier", "min_tokens")
    topics.read_window(request, "dry_penalty_last_n", "dry_window")
    order = _read_chain(request)
    topics.read_dry(request)
    _read_biases(request)
    topics.read_bad_words(request)
    topics.read_token_bans(request)
    topics.ban_end_tokens(request, "ignore_eos")
    topics.ban_end_tokens(request, "ban_eos_token")
    topics.read_thinking(request)
    topics.read_loops(request)
    _read_probs(request)
    return request.build(order=order, penalize_prompt="all")


def read_basics(request: Request) -> None:
    """The keys that Ollama and LM Studio pass on to llama.cpp."""
    request.truncate("seed")
    topics.read_filters(request)
    request.copy("repetition_penalty", "frequency_penalty", "presence_penalty", "seed")
    topics.read_penalty_window(request)
    if request.changes.get("seed") == _RANDOM_SEED:
        request.changes["seed"] = None


def leave_only_temperature(request: Request) -> None:
    """Mirostat replaces the whole chain but the biases and a fixed temperature."""
    fields = orders.fields_of(orders.SWITCHABLE)
    fields.remove("temperature")
    request.switch_off(fields, "Mirostat replaces it")


def _read_chain(request: Request) -> tuple[str, ...]:
    if topics.read_mirostat(request):
        leave_only_temperature(request)
        return ORDER
    if "samplers" in request.settings or request.is_set("adaptive_target"):
        topics.read_adaptive_p(request, zero_is_off=False)
    else:
        request.pass_over("adaptive_target", "it runs only if samplers names adaptive_p")
    return orders.read_samplers(request, ORDER)


def _read_biases(request: Request) -> None:
    pairs = topics.bias_pairs(request)
    if (vocabulary := request.text.vocabulary) is not None:  # llama.cpp skips ids that its model lacks
        pairs = [pair for pair in pairs if type(pair[0]) is not int or 0 <= pair[0] < len(vocabulary)]
    request.set_biases("logit_bias", pairs)


def _read_probs(request: Request) -> None:
    topics.read_logprobs(request, top_by_default=20)
    if request.settings.get("logprobs") is not True:
        request.rename("n_probs", "logprobs")
        if request.changes.get("logprobs") == 0:  # off, where for OpenAI it is the drawn token alone
            request.changes["logprobs"] = None


SOURCE = Source(
    name="llama-cpp",
    program="llama.cpp",
    defaults={
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "min_p": 0.05,
        "penalty_window": 64,
        "dry_window": 64,
    },
    read=_read,
    keys="""temperature dynatemp_range dynatemp_exponent top_k top_p min_p typical_p top_n_sigma min_keep
        xtc_probability xtc_threshold samplers mirostat mirostat_tau mirostat_eta adaptive_target
        adaptive_decay repeat_penalty frequency_penalty presence_penalty repeat_last_n dry_multiplier dry_base
        dry_allowed_length dry_penalty_last_n dry_sequence_breakers logit_bias ignore_eos seed n_probs
        logprobs top_logprobs post_sampling_probs reasoning_budget_tokens thinking_budget_tokens
        reasoning_budget_start_tag reasoning_budget_end_tags reasoning_budget_message""",
    borrowed="""dynamic_temperature dynatemp_low dynatemp_high repetition_penalty_range bad_words
        custom_token_bans ban_eos_token min_tokens repetition_detection""",
    refused="tfs_z",
    others="""prompt stream stop n_predict n_keep n_discard n_indent n_cmpl n_ctx n_cache_reuse cache_prompt
        grammar grammar_lazy grammar_triggers json_schema preserved_tokens lora id_slot return_tokens
        return_progress timings_per_token t_max_predict_ms response_fields backend_sampling chat_format
        reasoning_format reasoning_in_content reasoning_control generation_prompt thinking_forced_open
        penalize_nl speculative.n_max speculative.n_min speculative.p_min speculative.type""",
    nests=_NESTS,
    unwrap=_unwrap,
)
