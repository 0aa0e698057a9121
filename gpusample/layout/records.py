"""The record: the words at the head of a sequence's block, which every workgroup copies to shared memory."""

from enum import IntFlag, auto
from typing import Any

import numpy as np

from ..rules import declared
from ..rules.filters import min_p, temperature, top_p
from ..rules.recipe import recipe_of
from ..rules.settings import Settings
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


PROGRESS = ("length", "stopped", "rewound", "counted")  # kernels change these; stopped is the token plus 1
OPERANDS = declared.OPERANDS
_NAMES = (
    *PROGRESS,
    *("prompt_length", "capacity", "seed_low", "seed_high", "flags", "logprobs"),
    *("first_count", "usual_stages", "mass_scale"),
    # Places count from the block's start; 0 is none.
    *("stops_at", "stop_count", "breakers_at", "breaker_count", "words_at", "word_count", "allowed_at"),
    *("counted_bitmap_at", "counts_at", "count_bits", "fixed_entries", "counted_list_at", "history_at"),
    *OPERANDS,
)
FIELDS = {name: index for index, name in enumerate(_NAMES)}
FLOAT_FIELDS = {"mass_scale", *(name for name, operand in OPERANDS.items() if operand.is_float)}
STEPS_AT = len(FIELDS) + len(FINDING_THE_BEST)
RECORD_WORDS = round_up(STEPS_AT + MOST_STEPS, 32)
HASH_MULTIPLIER = 0x9E3779B1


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
    )
    return sum(flag for flag, holds in conditions if holds)


def fill(record: Any, fields: dict[str, Any]) -> None:
    floats = record.view(np.float32)
    for name, value in fields.items():
        (floats if name in FLOAT_FIELDS else record)[FIELDS[name]] = value


def fill_from_settings(record: Any, settings: Settings) -> None:
    """The words that follow from the settings alone, wherever the block's parts lie."""
    recipe = recipe_of(settings)
    fields = {
        "flags": _flags(settings),
        "logprobs": settings.logprobs or 0,
        "first_count": recipe.first_count,
        "usual_stages": usual_stages(recipe),
        "mass_scale": recipe.operands["scale"] if recipe.stages[:1] == (temperature.FIXED,) else 1,
        "stop_count": len(settings.stop_token_ids),
        "breaker_count": len(settings.dry_breaker_ids),
        "word_count": len(settings.bad_words_ids),
    }
    fill(record, recipe.operands | fields)
    steps = [*FINDING_THE_BEST, *step_words(recipe)]
    record[len(FIELDS) : len(FIELDS) + len(steps)] = steps
