"""Epsilon keeps the tokens whose p is at least the cutoff."""

from ..fields import Field, as_float, fraction
from ..row import Row
from ..stages import KEEP_ONE_OR_MIN, Ask, Filter, Stage, Step
from ..survivors import Survivors


def _keep(survivors: Survivors, row: Row) -> Survivors:
    return survivors.keep(max(survivors.count_weighing(row["epsilon"] * survivors.total), row["min_keep"]))


STAGE = Stage("epsilon_cutoff", _keep, (Step(asks=Ask.MASS), Step("epsilon_cutoff_end"), KEEP_ONE_OR_MIN))
FILTER = Filter(
    place=70,
    fields=(Field("epsilon_cutoff", float, 0.0, fraction),),
    operands={"epsilon": as_float(lambda settings: settings.epsilon_cutoff)},
    stages=(STAGE,),
    choose=lambda settings: STAGE if settings.epsilon_cutoff > 0 else None,
)
