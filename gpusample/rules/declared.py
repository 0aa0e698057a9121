"""Every field and operand, gathered from the rules."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from ..inputs import values
from ..limits import MAX_LOGPROBS
from .amendments import AMENDMENTS
from .fields import Field, Operand, as_count, count, optional
from .filters import FILTERS
from .own_stages.programs import OwnStage, check_stages
from .running import RUNNING_RULES
from .scoring import SCORE_RULES


def _order(name: str, value: object) -> tuple[str, ...]:
    stages = values.items(name, value, "stage names")
    if not all(isinstance(stage, str) for stage in stages) or len(set(stages)) < len(stages):
        raise values.refusal(name, "a list that names each stage at most once", stages)
    return tuple(map(str, stages))


def _check_order(settings: Any) -> None:
    for stage in settings.order:
        if stage not in FILTERS:
            values.choice("order", stage, (*FILTERS, *(own.name for own in settings.stages)))


def _stages(name: str, value: object) -> tuple[OwnStage, ...]:
    return check_stages(name, value, taken={*FILTERS, *FIELDS})


def _seed(name: str, value: object) -> int | None:
    seed = values.integer(name, value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed % 2**64


RULES = (*AMENDMENTS, *RUNNING_RULES)
FIELDS: dict[str, Field] = {
    field.name: field
    for field in (
        *(field for each in FILTERS.values() for field in each.fields),
        Field("min_keep", int, 1, lambda name, value: max(1, count(name, value))),
        Field("order", Sequence[str], (), _order),
        Field("stages", Sequence[OwnStage], (), _stages),
        *(field for rule in SCORE_RULES for field in rule.fields),
        *(field for rule in RULES for field in rule.fields),
        Field("seed", int | None, None, optional(_seed)),
        Field("logprobs", int | None, None, optional(partial(values.integer, low=0, high=MAX_LOGPROBS))),
        Field(
            "logprobs_mode",
            Literal["raw", "processed"],
            "raw",
            partial(values.choice, options=("raw", "processed")),
        ),
        Field("logprob_token_ids", Sequence[int], (), partial(values.ordered_ids, most=MAX_LOGPROBS)),
    )
}
FIELD_CHECKS = {name: field.check for name, field in FIELDS.items()}
CHECKS_ACROSS_FIELDS = (_check_order, *(rule.check for rule in RULES if rule.check))

OPERANDS: dict[str, Operand] = {
    "min_keep": as_count(lambda settings: settings.min_keep),
    **{name: operand for each in FILTERS.values() for name, operand in each.operands.items()},
    **{name: operand for rule in SCORE_RULES for name, operand in rule.operands.items()},
    **{name: operand for rule in RULES for name, operand in rule.operands.items()},
}
