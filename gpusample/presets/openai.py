"""OpenAI's chat and completion requests, with the keys that front ends add for vLLM and llama.cpp."""

from ..rules.settings import Settings
from . import orders, topics
from .request import Request
from .source import Source


def _read(request: Request) -> Settings:
    request.copy("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")
    request.copy("top_k", "min_p", "repetition_penalty", "min_tokens", "allowed_token_ids")
    request.copy("typical_p", "top_h", "epsilon_cutoff", "eta_cutoff", "min_keep", "no_repeat_ngram_size")
    request.copy("xtc_probability", "xtc_threshold", "dry_multiplier", "logprob_token_ids")
    request.clamp("top_n_sigma", low=0)
    topics.read_dynamic_temperature(request)
    topics.read_penalty_window(request)
    topics.read_window(request, "dry_penalty_last_n", "dry_window")
    topics.read_mirostat(request)
    topics.read_adaptive_p(request)
    order = orders.read_samplers(request, ())
    topics.read_dry(request)
    request.set_biases("logit_bias", topics.bias_pairs(request))
    topics.read_bad_words(request)
    topics.read_token_bans(request)
    topics.ban_end_tokens(request, "ban_eos_token")
    topics.read_stop_ids(request)
    topics.read_thinking(request)
    topics.read_loops(request)
    topics.read_logprobs(request, top_by_default=0)
    if request.is_on("n_probs") and request.changes.get("logprobs") is None:
        request.rename("n_probs", "logprobs")
    return request.build(order=order, penalize_prompt="repetition")


SOURCE = Source(
    name="openai",
    program="OpenAI",
    defaults={},
    read=_read,
    keys="""temperature top_p frequency_penalty presence_penalty seed logit_bias logprobs top_logprobs top_k
        min_p repetition_penalty min_tokens allowed_token_ids stop_token_ids ignore_eos bad_words
        thinking_token_budget repetition_detection logprob_token_ids""",
    borrowed="""typical_p top_n_sigma top_h epsilon_cutoff eta_cutoff xtc_probability xtc_threshold min_keep
        dynatemp_range dynatemp_exponent dynamic_temperature dynatemp_low dynatemp_high no_repeat_ngram_size
        repeat_last_n repetition_penalty_range dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
        dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay samplers
        ban_eos_token n_probs post_sampling_probs reasoning_budget_start_tag reasoning_budget_end_tags
        reasoning_budget_message custom_token_bans""",
    refused="use_beam_search watermarking logits_processors",
    others="""model messages prompt suffix n best_of echo stop stream stream_options max_tokens
        max_completion_tokens response_format tools tool_choice parallel_tool_calls functions function_call
        user metadata store service_tier reasoning_effort verbosity modalities audio prediction
        prompt_cache_key safety_identifier web_search_options chat_template chat_template_kwargs
        add_generation_prompt continue_final_message add_special_tokens skip_special_tokens
        spaces_between_special_tokens include_stop_str_in_output include_reasoning truncate_prompt_tokens
        prompt_logprobs return_token_ids structured_outputs length_penalty priority request_id""",
)
