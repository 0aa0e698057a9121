"""Top-p keeps a token if the mass ranked ahead of it is below `top_p`."""

from ..fields import Field, as_share, fraction
from ..row import Row
from ..stages import KEEP_MIN, Ask, Filter, Stage, Step
from ..survivors import Survivors, count_to_reach


def _keep(survivors: Survivors, row: Row) -> Survivors:
    return survivors.keep(max(count_to_reach(survivors.masses, row["top_p"]), row["min_keep"]))


STAGE = Stage("top_p", _keep, (Step(asks=Ask.MASS), Step("top_p_cut", Ask.CUT), KEEP_MIN))
FILTER = Filter(
    place=40,
    fields=(Field("top_p", float, 1.0, fraction),),
    operands={"top_p": as_share(lambda settings: settings.top_p)},
    stages=(STAGE,),
    choose=lambda settings: STAGE if settings.top_p < 1 else None,
)
