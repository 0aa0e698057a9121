"""Keeps a token if the mass of those whose -ln p is strictly nearer the entropy is below `typical_p`."""

import numpy as np

from ..exact import saturate
from ..fields import Field, as_share, fraction
from ..row import Row
from ..stages import Ask, Filter, Stage, Step
from ..survivors import Survivors, count_to_reach


def _keep(survivors: Survivors, row: Row) -> Survivors:
    distances = np.abs(saturate(survivors.z + survivors.mean_depth))
    nearest = np.argsort(distances)
    count = max(count_to_reach(survivors.masses[nearest], row["typical_p"]), row["min_keep"])
    kept = np.flatnonzero(distances <= distances[nearest[min(count, len(survivors)) - 1]])
    return survivors.keep(kept[-1] + 1, start=kept[0])


STAGE = Stage(
    "typical_p",
    _keep,
    (
        Step(asks=Ask.MASS | Ask.DEPTH),
        Step("typical_p_cut", Ask.CUT),
        Step("typical_p_keep_enough", Ask.CUT | Ask.WIDEN, only_for_min_keep=True),
        Step(asks=Ask.ENDS | Ask.NEAR),
        Step("keep_measured"),
    ),
    may_drop_best=True,
)
FILTER = Filter(
    place=60,
    fields=(Field("typical_p", float, 1.0, fraction),),
    operands={"typical_p": as_share(lambda settings: settings.typical_p)},
    stages=(STAGE,),
    choose=lambda settings: STAGE if settings.typical_p < 1 else None,
)
