"""The record: the head of a sequence's block, most of which a workgroup copies to shared memory."""

import struct
from enum import IntFlag, auto

from ..rules import declared
from ..rules.filters import min_p, temperature, top_p
from ..rules.recipe import recipe_of
from ..rules.scoring.dry import breakers_of
from ..rules.settings import Settings
from .lists import LISTS
from .needs import BOUNDED, SEARCHES, Route, needs_of
from .sizes import round_up
from .steps import FINDING_THE_BEST, MOST_STEPS, step_words, usual_stages


class Flag(IntFlag):
    LIVE = auto()  # an idle row's record is all zeros
    GUIDED = auto()
    ROUNDED = auto()
    COMPOUNDS = auto()
    REPETITION_SEES_PROMPT = auto()
    FREQUENCY_SEES_PROMPT = auto()
    SEARCHES = auto()
    RACES = auto()
    NUCLEUS = auto()
    BOUNDED = auto()
    MIN_P_BOUNDS = auto()  # no stage before min-p changes where it cuts, but for the temperature
    MIN_P_AFTER_TEMPERATURE = auto()
    RAW_LOGPROBS = auto()
    PROCESSED_LOGPROBS = auto()
    ONLY_ID_LOGPROBS = auto()
    MIROSTAT = auto()
    ADAPTIVE_P = auto()


PROGRESS = ("length", "stopped", "rewound", "counted")  # kernels change these; stopped is the token plus 1
OPERANDS = declared.OPERANDS
# Places count from the block's start; 0 is none.
OF_THE_BLOCK = (
    *("prompt_length", "capacity", "seed_low", "seed_high"),
    *("counted_list_at", "counted_bitmap_at", "counts_at", "count_bits", "running_at"),
)
OF_THE_LISTS = (*(f"{name}_at" for name in LISTS), "fixed_entries", "history_at")
_OF_THE_SETTINGS = (
    *("flags", "logprobs", "first_count", "usual_stages", "mass_scale"),
    *("stop_count", "breaker_count", "word_count"),
    *OPERANDS,
)
FIELDS = {
    name: index for index, name in enumerate((*PROGRESS, *OF_THE_BLOCK, *OF_THE_LISTS, *_OF_THE_SETTINGS))
}
FLOAT_FIELDS = {"mass_scale", *(name for name, operand in OPERANDS.items() if operand.is_float)}
STEPS_AT = len(FIELDS) + len(FINDING_THE_BEST)
RECORD_WORDS = round_up(STEPS_AT + MOST_STEPS, 32)
SHARED_WORDS = 96  # the smallest devices have no room for the steps of the longest chains
_SETTINGS_WORDS = struct.Struct(
    "".join("f" if name in FLOAT_FIELDS else "I" for name in _OF_THE_SETTINGS)
    + "I" * (RECORD_WORDS - len(FIELDS))
)


def _flags(settings: Settings) -> int:
    needs, recipe = needs_of(settings), recipe_of(settings)
    stages, races = recipe.stages, Route.RACE in needs.routes
    bounded = bool(needs.routes & BOUNDED)
    min_p_bounds = min_p.STAGE in stages and (races or (bounded and not recipe.first_count))
    conditions = (
        (Flag.LIVE, True),
        (Flag.GUIDED, settings.guidance_scale != 1),
        (Flag.ROUNDED, settings.round_bf16),
        (Flag.COMPOUNDS, settings.repetition_compounds),
        (Flag.REPETITION_SEES_PROMPT, settings.penalize_prompt != "none"),
        (Flag.FREQUENCY_SEES_PROMPT, settings.penalize_prompt == "all"),
        (Flag.SEARCHES, needs.scoring & SEARCHES),
        (Flag.RACES, races),
        (Flag.NUCLEUS, top_p.STAGE in stages),
        (Flag.BOUNDED, bounded),
        (Flag.MIN_P_BOUNDS, min_p_bounds),
        (
            Flag.MIN_P_AFTER_TEMPERATURE,
            min_p_bounds and temperature.FIXED in stages[: stages.index(min_p.STAGE)],
        ),
        (Flag.RAW_LOGPROBS, "raw" in needs.logprob_modes),
        (Flag.PROCESSED_LOGPROBS, "processed" in needs.logprob_modes),
        (Flag.ONLY_ID_LOGPROBS, needs.id_n and needs.top_n < 0),
        (Flag.MIROSTAT, "mirostat_tau" in needs.rare),
        (Flag.ADAPTIVE_P, "adaptive_target" in needs.rare),
    )
    return sum(flag for flag, holds in conditions if holds)


def settings_words(settings: Settings) -> bytes:
    """The end of the record, which follows from the settings alone, wherever the block's parts lie."""
    recipe = recipe_of(settings)
    steps = [*FINDING_THE_BEST, *step_words(recipe)]
    return _SETTINGS_WORDS.pack(
        _flags(settings),
        settings.logprobs or 0,
        recipe.first_count,
        usual_stages(recipe),
        recipe.operands["scale"] if recipe.stages[:1] == (temperature.FIXED,) else 1,
        len(settings.stop_token_ids),
        len(breakers_of(settings)[0]) if settings.dry_multiplier else 0,
        len(settings.bad_words_ids),
        *map(recipe.operands.__getitem__, OPERANDS),
        *steps,
        *[0] * (RECORD_WORDS - len(FIELDS) - len(steps)),
    )
