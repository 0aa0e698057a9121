"""Requests to koboldcpp, and the defaults in its .kcpps launch files."""

import json
from typing import Any

from ..inputs import values
from ..rules.settings import Settings
from . import orders, topics
from .keys import PENALTIES
from .request import Request, inside, mapping, member
from .source import Source


def _unwrap(document: object) -> dict[Any, Any]:
    body = mapping("settings", document)
    nested = member(body, "gendefaults")
    if nested is None:  # a request, or launch options alone, which are the caller's job
        return inside("gendefaults", {}, body) if "model_param" in body else body
    if isinstance(nested, str):
        try:
            nested = json.loads(nested or "{}")
        except (ValueError, RecursionError):
            raise values.refusal("gendefaults", "an object, or its JSON", nested) from None
    return inside("gendefaults", nested, body)


def _read(request: Request) -> Settings:
    topics.read_filters(request)
    topics.read_later_filters(request)
    topics.read_dynamic_temperature(request)
    request.copy("repetition_penalty", "presence_penalty", "dry_multiplier", "seed")
    if (window := request.settings.get("repetition_penalty_range")) is not None:
        request.changes["penalty_window"] = max(values.integer("repetition_penalty_range", window), 1)
    topics.read_window(request, "dry_penalty_last_n", "dry_window", everything=0)
    topics.read_dry(request, default=())
    request.set_biases("logit_bias", topics.bias_pairs(request))
    topics.read_token_bans(request)
    topics.ban_end_tokens(request, "ban_eos_token")
    topics.read_stop_ids(request)
    return request.build(order=_read_chain(request), penalize_prompt="all")


def _read_chain(request: Request) -> tuple[str, ...]:
    usual = orders.from_numbers()
    if topics.read_mirostat(request):
        fields = orders.fields_of(step for step in (*usual, "xtc") if step not in PENALTIES)
        fields.remove("temperature")
        request.switch_off((*fields, "adaptive_target"), "Mirostat replaces it")
        request.pass_over("adaptive_target", "Mirostat replaces it")
        return orders.follow(request, "sampler_order", usual)
    topics.read_adaptive_p(request)
    if request.is_set("adaptive_target") and not (request.is_set("min_p") or request.is_set("top_p")):
        request.changes["min_p"] = 0.002
    steps = (
        orders.from_numbers(request.settings["sampler_order"]) if request.is_on("sampler_order") else usual
    )
    left_out = orders.fields_of(step for step in usual if step not in steps)
    request.switch_off(left_out, "sampler_order leaves it out")
    return orders.follow(request, "sampler_order", [*steps, "xtc"])


SOURCE = Source(
    name="koboldcpp",
    program="koboldcpp",
    defaults={
        "temperature": 0.75,
        "top_k": 100,
        "top_p": 0.92,
        "xtc_threshold": 0.2,
        "penalty_window": 320,
        "dry_window": 320,
    },
    read=_read,
    keys="""temperature dynatemp_range dynatemp_exponent top_k top_p min_p typical nsigma xtc_probability
        xtc_threshold sampler_order mirostat mirostat_tau mirostat_eta adaptive_target adaptive_decay rep_pen
        rep_pen_range presence_penalty dry_multiplier dry_base dry_allowed_length dry_penalty_last_n
        dry_sequence_breakers logit_bias custom_token_bans ban_eos_token bypass_eos sampler_seed
        use_default_badwordsids""",
    borrowed="dynamic_temperature dynatemp_low dynatemp_high stop_token_ids",
    refused="tfs top_a smoothing_factor rep_pen_slope banned_tokens banned_strings guidance_scale",
    others="""prompt memory negative_prompt images audio max_length max_context_length stop_sequence trim_stop
        grammar grammar_retain_state genkey render_special smoothing_curve quiet
        gendefaults model_param contextsize gpulayers""",
    nests="gendefaults",
    unwrap=_unwrap,
)
