"""Requests to Ollama's chat and generate endpoints, and Modelfiles. It hands the sampling to llama.cpp."""

import re
from typing import Any, NamedTuple

from ..inputs import values
from ..rules.declared import FIELD_CHECKS
from ..rules.settings import Settings
from .keys import setting_of
from .llama_cpp import ORDER, read_basics
from .request import Request, mapping, member
from .source import Source

_INSTRUCTIONS = "from|template|system|adapter|license|message|requires|renderer|parser|draft"
_START = re.compile(rf"^[ \t]*(?:parameter|{_INSTRUCTIONS})[ \t]", re.IGNORECASE | re.MULTILINE)
# A comment, or an instruction whose value is in three quotes, in one, or the rest of the line.
_ENTRY = re.compile(
    rf"""\#[^\n]* | (?: (?:parameter[ \t]+(?P<key>\S+) | message[ \t]+\S+ | {_INSTRUCTIONS}) [ \t]+ )
    (?: "{{3}}(?P<long>.*?)"{{3}}[ \t]*$ | (?!"{{3}})"(?P<quoted>.*?)"[ \t]*$ | (?P<bare>[^"\s][^\n]*) )""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL | re.MULTILINE,
)
_NOT_SPACE = re.compile(r"\S")


class _Outside(NamedTuple):
    """A key beside `options`, where Ollama does not look for sampling keys. The table does not know it."""

    key: Any


def is_modelfile(name: str, text: str) -> bool:
    """Where JSON is the other possibility."""
    return not text.lstrip().startswith(("{", "[")) and (
        "modelfile" in name.lower() or bool(_START.search(text))
    )


class Modelfile(dict[str, Any]):
    """Its parameters as a request's options, still as text."""

    def __init__(self, text: str) -> None:
        if not _START.search(text):
            raise ValueError("it has no instruction")
        options, at = {}, 0
        while start := _NOT_SPACE.search(text, at):
            if not (entry := _ENTRY.match(text, start.start())):
                line, number = (
                    text[start.start() :].partition("\n")[0],
                    text.count("\n", 0, start.start()) + 1,
                )
                raise ValueError(f"line {number} is not a whole instruction: {values.brief(line)}")
            if entry["key"]:
                value = entry["long"] or entry["quoted"] or entry["bare"] or ""
                options[entry["key"].lower()] = value.strip()
            at = entry.end()
        super().__init__(options=options)


def _unwrap(document: object) -> dict[Any, Any]:
    body = mapping("settings", document)
    options = member(body, "options")
    settings = mapping("options", {} if options is None else options)
    for key in ("logprobs", "top_logprobs"):
        settings[key] = body.pop(key, settings.get(key))
    return settings | {_Outside(key): value for key, value in body.items() if value is not options}


def _read(request: Request) -> Settings:
    read_basics(request)
    if request.changes.get("typical_p") == 0:  # Ollama does not pass a 0 on
        request.changes["typical_p"] = 1
    if "logprobs" in request.settings:
        top = FIELD_CHECKS["logprobs"]("top_logprobs", request.settings.get("top_logprobs", 0))
        request.changes["logprobs"] = top if request.flag("logprobs") else None
    _sort_out_the_rest(request)
    return request.build(order=ORDER, penalize_prompt="all")


def _sort_out_the_rest(request: Request) -> None:
    rest, request.unknown = request.unknown, {}
    for each, value in rest.items():
        if not isinstance(each, _Outside):
            request.unknown[each] = value
        elif not (setting := setting_of(each.key)):
            request.unknown[each.key] = value
        elif not setting.is_off(value):
            request.idle[each.key] = "Ollama reads it only inside options"


SOURCE = Source(
    name="ollama",
    program="Ollama",
    defaults={"temperature": 0.8, "top_k": 40, "top_p": 0.9, "penalty_window": 64},
    read=_read,
    keys="""temperature top_k top_p min_p typical_p repeat_penalty repeat_last_n frequency_penalty
        presence_penalty seed logprobs top_logprobs""",
    borrowed="repetition_penalty_range",
    ignored="mirostat mirostat_tau mirostat_eta tfs_z",
    others="""model messages prompt suffix system template context images tools format think raw stream
        keep_alive truncate shift stop num_predict num_keep num_ctx num_batch num_gpu num_thread main_gpu
        use_mmap use_mlock numa low_vram f16_kv vocab_only logits_all penalize_newline""",
    marks="options keep_alive",
    nests="options",
    unwrap=_unwrap,
)
