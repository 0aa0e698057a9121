"""Every field and operand, gathered from the rules."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

from ..inputs import values
from ..limits import MAX_LOGPROBS
from .fields import Field, Operand, as_count, count, optional
from .filters import FILTERS
from .scoring import SCORE_RULES


def _order(name: str, value: object) -> tuple[str, ...]:
    given = values.items(name, value, "stage names")
    stages = tuple(values.choice(name, stage, tuple(FILTERS)) for stage in given)
    if len(set(stages)) < len(stages):
        raise values.refusal(name, "a list that names each stage at most once", stages)
    return stages


def _seed(name: str, value: object) -> int | None:
    seed = values.integer(name, value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed % 2**64


FIELDS: dict[str, Field] = {
    field.name: field
    for field in (
        *(field for each in FILTERS.values() for field in each.fields),
        Field("min_keep", int, 1, lambda name, value: max(1, count(name, value))),
        Field("order", Sequence[str], (), _order),
        *(field for rule in SCORE_RULES for field in rule.fields),
        Field("seed", int | None, None, optional(_seed)),
        Field("logprobs", int | None, None, optional(partial(values.integer, low=0, high=MAX_LOGPROBS))),
        Field(
            "logprobs_mode",
            Literal["raw", "processed"],
            "raw",
            partial(values.choice, options=("raw", "processed")),
        ),
    )
}
FIELD_CHECKS = {name: field.check for name, field in FIELDS.items()}

OPERANDS: dict[str, Operand] = {
    "min_keep": as_count(lambda settings: settings.min_keep),
    **{name: operand for each in FILTERS.values() for name, operand in each.operands.items()},
    **{name: operand for rule in SCORE_RULES for name, operand in rule.operands.items()},
}
