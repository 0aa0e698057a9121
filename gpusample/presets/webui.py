"""text-generation-webui's presets, with the meaning that its transformers loader gives them."""

from ..inputs import values
from ..rules.settings import Settings
from . import orders, topics
from .hf import SAMPLING_ONLY
from .request import Request
from .source import Source


def read_numbers(request: Request, bounds: tuple[float, float]) -> None:
    """What SillyTavern's presets have in common with these."""
    topics.read_filters(request)
    topics.read_later_filters(request)
    topics.read_dynamic_temperature(request, bounds)
    for name in ("epsilon_cutoff", "eta_cutoff"):
        if name in request.settings:
            request.changes[name] = values.real(name, request.settings[name], 0, 9999) / 10_000
    request.copy("repetition_penalty", "frequency_penalty", "presence_penalty", "no_repeat_ngram_size")
    request.copy("dry_multiplier", "seed")
    topics.read_window(request, "repetition_penalty_range", "penalty_window", everything=0)
    topics.read_mirostat(request)
    topics.read_adaptive_p(request)
    topics.ban_end_tokens(request, "ban_eos_token")
    if "do_sample" not in request.settings or request.flag("do_sample"):
        request.settled.add("penalty_alpha")  # transformers does no contrastive search then
    else:
        others = ("top_n_sigma", "xtc_probability", "dynatemp_range", *orders.DRAWS)
        request.switch_off((*SAMPLING_ONLY, *others), "do_sample is false")
        request.changes["temperature"] = 0


def _read(request: Request) -> Settings:
    read_numbers(request, bounds=(1, 1))
    topics.read_token_bans(request)
    steps = orders.from_priority(request)
    _stop_at_the_draw(request, steps)
    _read_dry(request)
    if request.is_set("xtc_probability"):
        newline = request.text.encode("xtc_probability", "\n")[-1:]
        request.changes["xtc_protected_ids"] = (*newline, *request.base.stop_token_ids)
    return request.build(order=orders.follow(request, "sampler_priority", steps), penalize_prompt="all")


def _stop_at_the_draw(request: Request, steps: list[str]) -> None:
    """Its Mirostat and adaptive-p leave one token, so that later steps do nothing."""
    for draw in orders.active(request, steps):
        if draw in orders.DRAWS:
            later = orders.fields_of(steps[steps.index(draw) + 1 :])
            request.switch_off(later, "it comes after the sampler that draws the token")
            return


def _read_dry(request: Request) -> None:
    if not request["dry_multiplier"]:
        return
    request.changes.update(dry_window=request["penalty_window"], dry_breaker_sequences=())
    topics.read_dry_shape(request)
    name, ids = "dry_sequence_breakers", []
    for breaker in topics.breakers(request):
        request.text.encode(name, breaker)  # refuses it in its own words
        ids.append(
            request.text.encode(name, f"a{breaker}")[-1]
        )  # its last token in a text is all that counts
    request.changes["dry_breaker_ids"] = ids


SOURCE = Source(
    name="webui",
    program="text-generation-webui",
    defaults={"penalty_window": 1024},
    read=_read,
    keys="""temperature do_sample dynamic_temperature dynatemp_low dynatemp_high dynatemp_exponent top_k top_p
        min_p typical_p top_n_sigma epsilon_cutoff eta_cutoff xtc_probability xtc_threshold sampler_priority
        temperature_last mirostat_mode mirostat_tau mirostat_eta adaptive_target adaptive_decay
        repetition_penalty frequency_penalty presence_penalty repetition_penalty_range no_repeat_ngram_size
        dry_multiplier dry_base dry_allowed_length dry_sequence_breakers custom_token_bans ban_eos_token
        seed""",
    borrowed="dynatemp_range",
    refused="tfs top_a smoothing_factor guidance_scale penalty_alpha encoder_repetition_penalty",
    others="smoothing_curve negative_prompt max_new_tokens truncation_length add_bos_token grammar_string",
    marks="dynamic_temperature repetition_penalty_range sampler_priority temperature_last",
)
