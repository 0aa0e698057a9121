"""Requests to Ollama's chat and generate endpoints. Ollama hands the sampling to llama.cpp."""

from ..inputs import values
from ..rules.declared import FIELD_CHECKS
from ..rules.settings import Settings
from .llama_cpp import ORDER, read_basics
from .request import Request, Tokenize, mapping

DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "penalty_window": 64}


def read(settings: object, defaults: Settings, tokenize: Tokenize | None) -> Settings:
    body = mapping("settings", settings)
    options = mapping("options", body.get("options", {}))
    request = Request(options, defaults, tokenize)
    read_basics(request)
    if "logprobs" in body:
        wanted = values.flag("logprobs", body["logprobs"])
        top = FIELD_CHECKS["logprobs"]("top_logprobs", body.get("top_logprobs", 0))
        request.changes["logprobs"] = top if wanted else None
    return request.build(order=ORDER, penalize_prompt="all")
