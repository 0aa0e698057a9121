"""Min-p keeps the tokens whose p is at least `min_p` times the best p."""

import math

from ..fields import Field, as_float, fraction
from ..row import Row
from ..stages import KEEP_MIN, Filter, Stage, Step
from ..survivors import Survivors


def _keep(survivors: Survivors, row: Row) -> Survivors:
    return survivors.keep(max(survivors.count_above(row["log_min_p"]), row["min_keep"]))


STAGE = Stage("min_p", _keep, (Step("min_p_end"), KEEP_MIN))
FILTER = Filter(
    place=50,
    fields=(Field("min_p", float, 0.0, fraction),),
    operands={"log_min_p": as_float(lambda settings: math.log(settings.min_p or 1.0))},
    stages=(STAGE,),
    choose=lambda settings: STAGE if settings.min_p > 0 else None,
)
