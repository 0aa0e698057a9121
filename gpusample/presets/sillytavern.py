"""SillyTavern's text completion presets."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import ParameterError
from ..inputs import values
from ..rules.settings import Settings
from . import orders, topics
from .banned_strings import is_quoted
from .keys import SETTINGS
from .request import Request, inside, mapping, member
from .source import Source
from .webui import read_numbers

_ADDITIVE = ("frequency_penalty", "presence_penalty", "dry_multiplier")  # their order makes no difference
# Its three lists as nobody has changed them.
_UNCHANGED = {
    "samplers": orders.SWITCHABLE,
    "sampler_priority": (*(step for step in orders.WEBUI if step != "temperature"), "temperature"),
    "sampler_order": tuple(orders.from_numbers()),
}


def _unwrap(document: object) -> dict[Any, Any]:
    """An export of all its templates holds the preset under a key."""
    body = mapping("settings", document)
    nested = member(body, "preset")
    return inside("preset", nested, body) if isinstance(nested, Mapping) else body


def _read(request: Request) -> Settings:
    read_numbers(request, bounds=(0, 2))
    request.copy("min_keep")
    topics.read_window(request, "dry_penalty_last_n", "dry_window", everything=0)
    topics.read_dry(request)
    topics.read_stop_ids(request)
    _read_biases(request)
    _read_bans(request)
    request.settled.add("samplers_priorities")  # every preset has this list, for Aphrodite alone
    return request.build(order=_read_order(request), penalize_prompt="all")


def _read_order(request: Request) -> tuple[str, ...]:
    """A preset has a list for each kind of server, and the one that was changed is the one in use."""
    lists = {}
    if request.is_on("samplers"):
        lists["samplers"] = orders.from_samplers(request)
    if request.is_on("sampler_priority") or "temperature_last" in request.settings:
        lists["sampler_priority"] = orders.from_priority(request)
    if request.is_on("sampler_order"):
        lists["sampler_order"] = orders.from_numbers(request.settings["sampler_order"])

    def running(steps: Sequence[str]) -> list[str]:
        on = (step for step in orders.active(request, steps) if step not in orders.DRAWS)
        return list(dict.fromkeys("additive" if step in _ADDITIVE else step for step in on))

    def agree(first: Sequence[str], second: Sequence[str]) -> bool:
        one, other = running(first), running(second)
        return [step for step in one if step in other] == [step for step in other if step in one]

    changed = [name for name, steps in lists.items() if not agree(steps, _UNCHANGED[name])]
    name = next(iter([*changed, *lists]), "samplers")
    for other in changed[1:]:
        if not agree(lists[name], lists[other]):
            keys = [key if request.is_on(key) else "temperature_last" for key in (name, other)]
            raise ParameterError(
                keys[0], f"{keys[0]} and {keys[1]} give different orders; keep the one that your server reads"
            )
    # A sampler that an older list lacks still runs, after the others.
    steps = list(dict.fromkeys(lists.get(name, _UNCHANGED[name])))
    return orders.follow(request, name, steps)


def _ids(request: Request, name: str, text: str) -> tuple[int, ...]:
    if not (text.startswith("[") and text.endswith("]")):
        return request.text.encode(name, text)
    try:
        ids = json.loads(text)
    except (ValueError, RecursionError):
        raise values.refusal(name, "text, or a list of token ids", text) from None
    return values.token_ids(name, ids)


def _read_biases(request: Request) -> None:
    """Each entry's text is a list of ids, exact text in braces, or a word that follows a space."""
    name, pairs = "logit_bias", []
    for entry in values.items(name, request.settings[name], "entries") if request.is_on(name) else ():
        if not isinstance(entry, Mapping) or not isinstance(entry.get("text"), str):
            raise values.refusal(name, "a list of objects with a text and a value", entry)
        if not (text := entry["text"].strip()):
            continue
        if text.startswith("{") and text.endswith("}"):
            ids = request.text.encode(name, text[1:-1])
        else:
            ids = _ids(request, name, text if text.startswith("[") and text.endswith("]") else f" {text}")
        pairs += [(token, entry.get("value")) for token in ids]
    request.set_biases(name, dict(pairs).items())


def _read_bans(request: Request) -> None:
    """Each line is a list of ids, a string in quotes, or text whose every token is banned."""
    for name in filter(request.is_on, ("banned_tokens", "global_banned_tokens")):
        if member(request.given, "send_banned_tokens") is False:
            request.pass_over(name, "send_banned_tokens is false")
            continue
        if not isinstance(lines := request.settings[name], str):
            raise values.refusal(name, "text with an entry on each line", lines)
        for line in filter(None, lines.splitlines()):
            if is_quoted(line):
                raise ParameterError(
                    name, f"{name} bans the string {values.brief(line)}; {SETTINGS[name].remedy}"
                )
        ids = (token for line in lines.splitlines() if line for token in _ids(request, name, line))
        request.ban(name, [[token] for token in ids])


SOURCE = Source(
    name="sillytavern",
    program="SillyTavern",
    defaults={},
    read=_read,
    keys="""temp do_sample dynatemp min_temp max_temp dynatemp_exponent top_k top_p min_p typical_p typical
        nsigma epsilon_cutoff eta_cutoff xtc_probability xtc_threshold min_keep samplers sampler_priority
        sampler_order temperature_last mirostat_mode mirostat mirostat_tau mirostat_eta adaptive_target
        adaptive_decay rep_pen rep_pen_range freq_pen presence_pen no_repeat_ngram_size dry_multiplier
        dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers logit_bias banned_tokens
        global_banned_tokens ban_eos_token ignore_eos_token seed""",
    borrowed="dynatemp_range stop_token_ids",
    refused="""tfs top_a smoothing_factor skew rep_pen_slope rep_pen_decay encoder_rep_pen penalty_alpha
        num_beams min_length guidance_scale samplers_priorities""",
    others="""name preset genamt genlength max_length truncation_length max_tokens_second streaming n
        rep_pen_size length_penalty early_stopping smoothing_curve add_bos_token skip_special_tokens
        spaces_between_special_tokens speculative_ngram include_reasoning negative_prompt grammar_string
        json_schema json_schema_allow_empty stopping_strings send_banned_tokens extensions
        ignore_eos_token_aphrodite spaces_between_special_tokens_aphrodite""",
    marks="temp",
    nests="preset",
    unwrap=_unwrap,
)
