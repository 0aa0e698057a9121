"""OpenAI's chat and completion requests, with the keys that compatible servers such as vLLM add."""

from ..errors import ParameterError
from ..inputs import values
from ..rules.declared import FIELD_CHECKS
from ..rules.settings import Settings
from .request import Request, Tokenize, mapping

DEFAULTS: dict[str, object] = {}


def read(settings: object, defaults: Settings, tokenize: Tokenize | None) -> Settings:
    request = Request(settings, defaults, tokenize)
    request.copy("temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")
    request.copy("top_k", "min_p", "repetition_penalty", "min_tokens", "allowed_token_ids")
    request.copy("typical_p", "epsilon_cutoff", "eta_cutoff", "xtc_probability", "xtc_threshold")
    request.copy("dynatemp_range", "dynatemp_exponent", "no_repeat_ngram_size")
    request.clamp("top_n_sigma", low=0)
    biases = mapping("logit_bias", request.settings.get("logit_bias", {}))
    request.set_biases("logit_bias", [(values.spelled_id(key), bias) for key, bias in biases.items()])
    _read_stop_ids(request)
    _read_bad_words(request)
    read_logprobs(request, top_by_default=0)
    _refuse_the_rest(request)
    return request.build(order=(), penalize_prompt="repetition")


def read_logprobs(request: Request, *, top_by_default: int) -> None:
    """`logprobs` is a switch in chat, where `top_logprobs` counts, and is the count in completions."""
    settings = request.settings
    logprobs = settings.get("logprobs")
    if logprobs is True:
        top = settings.get("top_logprobs", top_by_default)
        request.changes["logprobs"] = FIELD_CHECKS["logprobs"]("top_logprobs", top)
    elif settings.get("top_logprobs", 0) != 0:
        raise ParameterError("top_logprobs", "top_logprobs needs logprobs to be true")
    elif logprobs is False:
        request.changes["logprobs"] = None
    else:
        request.copy("logprobs")


def _read_stop_ids(request: Request) -> None:
    own = values.token_ids("stop_token_ids", request.settings.get("stop_token_ids", ()))
    inherited = () if request.flag("ignore_eos") else request.base.stop_token_ids
    request.changes["stop_token_ids"] = tuple(dict.fromkeys((*own, *inherited)))


def _read_bad_words(request: Request) -> None:
    key = "bad_words"
    words = []
    for text in values.items(key, request.settings.get(key, ()), "strings"):
        word = text.lstrip() if isinstance(text, str) else text
        bare, spaced = request.tokenize(key, word), request.tokenize(key, f" {word}")
        words.append(bare)
        # Inside a sentence a word may start with another token. vLLM bans that form if it is no longer.
        if len(spaced) == len(bare) and spaced[:1] != bare[:1]:
            words.append(spaced)
    request.ban(key, words)


def _refuse_the_rest(request: Request) -> None:
    request.refuse("use_beam_search", "beam search", False)
    request.refuse("watermarking", "a watermark", False)
    request.refuse("logits_processors", "code of the server's", [])
    request.refuse("logprob_token_ids", "the logprobs of chosen tokens", [])
    request.refuse("guidance_scale", "a second pass of the model", 1)
    request.refuse("mirostat", "mirostat", 0)
    if values.real("adaptive_target", request.settings.get("adaptive_target", -1)) >= 0:
        request.refuse("adaptive_target", "adaptive-p")
    for key, neutral in (("repeat_penalty", 1), ("dry_multiplier", 0)):
        if request.settings.get(key, neutral) != neutral:
            raise ParameterError(
                key, f"{key} is llama.cpp's key, not OpenAI's; leave it out, or use from_llama_cpp"
            )
