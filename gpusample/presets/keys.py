"""The table of every program's sampling keys. A reader takes a row, or refuses its keys while they are on."""

import numbers
import re
from collections.abc import Callable
from typing import NamedTuple

Off = Callable[[float], bool]


def _never(_: float) -> bool:
    return False


def _zero(number: float) -> bool:
    return number == 0


def _one(number: float) -> bool:
    return number == 1


def _negative(number: float) -> bool:
    return number < 0


def _up_to_0(number: float) -> bool:
    return number <= 0


def _up_to_1(number: float) -> bool:
    return number <= 1


def _from_1(number: float) -> bool:
    return number >= 1


def _no_fraction(number: float) -> bool:
    return not 0 < number < 1


class Setting(NamedTuple):
    """Keys with one meaning and form. Rows that say one thing in other forms or units share their `what`."""

    what: str
    spellings: str  # readers know the row by the first
    off: Off = _never  # for numbers and switches; an empty text or list is always off
    needs: tuple[str, ...] = ()  # it is idle unless one of these fields is set
    text: bool = False  # "7" is not the number 7 here
    remedy: str = ""

    @property
    def keys(self) -> list[str]:
        return self.spellings.split()

    @property
    def name(self) -> str:
        return self.spellings.partition(" ")[0]

    def is_off(self, value: object) -> bool:
        if isinstance(value, str | list | tuple | dict):
            return not value
        return isinstance(value, numbers.Real) and self.off(value)  # type: ignore[arg-type]


PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_DRY, _XTC, _THINKING = ("dry_multiplier",), ("xtc_probability",), ("thinking_budget",)
_REWINDS = "move the strings to the engine's banned_strings= or --banned-strings"

TABLE = (
    Setting("a temperature", "temperature temp", _one),
    Setting("a temperature", "do_sample", _one),
    Setting("a dynamic temperature", "dynatemp_range", _up_to_0),
    Setting("a dynamic temperature", "dynamic_temperature dynatemp", _zero),
    Setting("a dynamic temperature", "dynatemp_low min_temp dynatemp_min"),
    Setting("a dynamic temperature", "dynatemp_high max_temp dynatemp_max"),
    Setting("a dynamic temperature's exponent", "dynatemp_exponent", _one, ("dynatemp_range",)),
    Setting("top-k", "top_k topKSampling", _up_to_0),
    Setting("top-p", "top_p topPSampling", _from_1),
    Setting("min-p", "min_p minPSampling", _up_to_0),
    Setting("typical-p", "typical_p typical typ_p llama.locallyTypicalSampling", _from_1),
    Setting("top-n-sigma", "top_n_sigma nsigma", _up_to_0),
    Setting("top-h", "top_h"),
    Setting("an epsilon cutoff", "epsilon_cutoff", _up_to_0),
    Setting("an eta cutoff", "eta_cutoff", _up_to_0),
    Setting("XTC", "xtc_probability llama.xtcProbability", _up_to_0),
    Setting("XTC's threshold", "xtc_threshold llama.xtcThreshold", needs=_XTC),
    Setting("tokens that XTC spares", "xtc_protected_ids xtc_special_tokens", needs=_XTC),
    Setting("a least number of survivors", "min_keep", _up_to_1),
    Setting("an order of samplers", "samplers", text=True),
    Setting("an order of samplers", "sampler_priority", text=True),
    Setting("an order of samplers", "sampler_order"),
    Setting("an order of samplers", "samplers_priorities"),
    Setting("an order of samplers", "temperature_last", _zero),
    Setting("an order of samplers", "order"),
    Setting("stages of your own", "stages"),
    Setting("Mirostat", "mirostat mirostat_mode llama.mirostatSampling", _zero),
    Setting("Mirostat's target", "mirostat_tau", needs=("mirostat_tau",)),
    Setting("Mirostat's rate", "mirostat_eta", needs=("mirostat_tau",)),
    Setting("adaptive-p", "adaptive_target", _up_to_0),
    Setting("adaptive-p's decay", "adaptive_decay", needs=("adaptive_target",)),
    # Penalties
    Setting("a repetition penalty", "repetition_penalty repeat_penalty rep_pen", _one),
    Setting("a frequency penalty", "frequency_penalty freq_pen llama.frequencyPenalty", _zero),
    Setting("a presence penalty", "presence_penalty presence_pen llama.presencePenalty", _zero),
    Setting("a window for penalties", "repeat_last_n penalty_window", _negative, PENALTIES),
    Setting("a window for penalties", "repetition_penalty_range rep_pen_range", _up_to_0, PENALTIES),
    Setting("a rule for the prompt", "penalize_prompt", needs=PENALTIES),
    Setting("a penalty that compounds", "repetition_compounds", _zero, ("repetition_penalty",)),
    Setting("DRY", "dry_multiplier", _zero),
    Setting("DRY's base", "dry_base", needs=_DRY),
    Setting("DRY's allowed length", "dry_allowed_length", needs=_DRY),
    Setting("a window for DRY", "dry_penalty_last_n dry_window", _negative, _DRY),
    Setting("DRY's breakers", "dry_sequence_breakers", needs=_DRY, text=True),
    Setting("DRY's breakers", "dry_breaker_ids", needs=_DRY),
    Setting("DRY's breakers", "dry_breaker_sequences", needs=_DRY),
    Setting("a ban on repeated n-grams", "no_repeat_ngram_size", _zero),
    # Biases, bans and forced tokens
    Setting("biases", "logit_bias llama.logitBias"),
    Setting("biases", "sequence_bias"),
    Setting("bans", "bad_words", text=True),
    Setting("bans", "bad_words_ids"),
    Setting("bans", "suppress_tokens"),
    Setting("bans", "custom_token_bans", text=True),
    Setting("banned strings", "banned_strings", text=True, remedy=_REWINDS),
    Setting("banned strings", "banned_tokens", text=True, remedy=_REWINDS),
    Setting("banned strings", "global_banned_tokens", text=True, remedy=_REWINDS),
    Setting("a list of allowed tokens", "allowed_token_ids"),
    Setting("a ban at the first position", "begin_suppress_tokens begin_suppress_ids"),
    Setting("forced tokens", "forced_decoder_ids"),
    Setting("forced tokens", "forced_bos_token_id"),
    Setting("forced tokens", "forced_eos_token_id"),
    Setting("forced tokens", "forced_ids"),
    # Endings
    Setting("stop tokens", "stop_token_ids"),
    Setting("stop tokens", "eos_token_id"),
    Setting("text past the end token", "ignore_eos ignore_eos_token bypass_eos", _zero),
    Setting("text past the end token", "ban_eos_token use_default_badwordsids", _zero),
    Setting("a least length", "min_tokens min_new_tokens", _zero),
    Setting("a ban for a least length", "min_tokens_ids"),
    Setting("a least length", "min_length", _up_to_1),  # it counts the prompt, and any prompt reaches 1
    Setting(
        "a thinking budget",
        "thinking_budget thinking_token_budget reasoning_budget_tokens thinking_budget_tokens",
        _negative,
    ),
    Setting("a marker of thinking", "reasoning_budget_start_tag", needs=_THINKING, text=True),
    Setting(
        "a marker of thinking",
        "reasoning_budget_end_tags reasoning_budget_end_tag",
        needs=_THINKING,
        text=True,
    ),
    Setting("a marker of thinking", "thinking_start_ids", needs=_THINKING),
    Setting("a marker of thinking", "thinking_end_ids", needs=_THINKING),
    Setting("a message that closes the thinking", "reasoning_budget_message", needs=_THINKING, text=True),
    Setting("a message that closes the thinking", "thinking_closing_ids", needs=_THINKING),
    Setting("loop detection", "repetition_detection"),
    Setting("loop detection", "loop_max_period", _zero),
    Setting("loop detection", "loop_min_period", needs=("loop_max_period",)),
    Setting("loop detection", "loop_count", needs=("loop_max_period",)),
    # The draw and its report
    Setting("a seed", "seed sampler_seed", lambda seed: seed == -1),
    Setting("logprobs", "logprobs", lambda count: count is False),
    Setting("logprobs", "top_logprobs", _zero),
    Setting("logprobs", "n_probs", _zero),
    Setting("processed logprobs", "post_sampling_probs", _zero),
    Setting("processed logprobs", "logprobs_mode", needs=("logprobs", "logprob_token_ids")),
    Setting("the logprobs of chosen tokens", "logprob_token_ids"),
    Setting("guidance", "guidance_scale", _one),
    Setting("rounding to bfloat16", "round_bf16", _zero),
    # What gpusample does not have
    Setting("tail-free sampling", "tfs tfs_z llama.tailFreeSampling", _from_1),
    Setting("top-a", "top_a", _up_to_0, remedy="leave it out, or write it with gpusample.stage"),
    Setting("smoothing", "smoothing_factor", _up_to_0),
    Setting("a skewed draw", "skew", _zero),
    Setting("a penalty that fades", "rep_pen_slope", _no_fraction, ("repetition_penalty",)),
    Setting("a penalty that fades", "rep_pen_decay repetition_decay", _up_to_0, PENALTIES),
    Setting("beam search", "num_beams", _one),
    Setting("beam search", "use_beam_search", _zero),
    Setting("constrained beam search", "constraints"),
    Setting("constrained beam search", "force_words_ids"),
    Setting("contrastive search", "penalty_alpha", _zero),
    Setting("DoLa decoding", "dola_layers"),
    Setting("a watermark", "watermarking_config"),
    Setting("a watermark", "watermarking", _zero),
    Setting("a penalty on the encoder's input", "encoder_repetition_penalty encoder_rep_pen", _one),
    Setting("a ban on the encoder's n-grams", "encoder_no_repeat_ngram_size", _zero),
    Setting("a bias that grows with the length", "exponential_decay_length_penalty"),
    Setting("code of the server's", "logits_processors"),
)


def plain(key: str) -> str:
    """`topK`, `Top-K` and `top_k` are one key."""
    return re.sub(r"[\s_-]", "", key).lower()


SETTINGS = {setting.name: setting for setting in TABLE}
_BY_KEY = {plain(key): setting for setting in TABLE for key in setting.keys}


def setting_of(key: object) -> Setting | None:
    return _BY_KEY.get(plain(key)) if isinstance(key, str) else None
