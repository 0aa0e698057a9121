"""XTC sometimes drops the tokens whose p reaches a threshold, all but the last of them in rank."""

from .. import noise
from ..fields import Field, as_float, fraction
from ..row import Row
from ..stages import Ask, Filter, Stage, Step
from ..survivors import Survivors


def _keep(survivors: Survivors, row: Row) -> Survivors:
    if not noise.coin(row.seed, row.position, noise.Stream.XTC) < row["xtc_probability"]:
        return survivors
    dropped = survivors.count_weighing(row["xtc_threshold"] * survivors.total) - 1
    if dropped < 1 or len(survivors) - dropped < row["min_keep"]:
        return survivors
    return survivors.keep(len(survivors), start=dropped)


STAGE = Stage(
    "xtc",
    _keep,
    (
        Step("xtc_toss", Ask.COUNT | Ask.MASS),
        Step("xtc_count_leaders", Ask.COUNT | Ask.PROPOSED),
        Step("xtc_find_last_leader", Ask.CUT),
        Step("xtc_drop_leaders"),
    ),
    may_drop_best=True,
)
FILTER = Filter(
    place=90,
    fields=(Field("xtc_probability", float, 0.0, fraction), Field("xtc_threshold", float, 0.1, fraction)),
    operands={
        "xtc_probability": as_float(lambda settings: settings.xtc_probability),
        "xtc_threshold": as_float(lambda settings: settings.xtc_threshold),
    },
    stages=(STAGE,),
    choose=lambda settings: STAGE if settings.xtc_probability > 0 else None,
)
