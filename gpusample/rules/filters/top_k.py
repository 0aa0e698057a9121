"""Top-k keeps the scores as high as the k-th, ties included. 1 keeps only the first in rank."""

from functools import partial

import numpy as np

from ...inputs import values
from ..fields import Field, as_count
from ..row import Row
from ..stages import FIRST, Ask, Filter, Stage, Step
from ..survivors import Survivors


def _keep(survivors: Survivors, row: Row) -> Survivors:
    kth = survivors.scores[min(row["top_k"], len(survivors)) - 1]
    return survivors.keep(int(np.count_nonzero(survivors.scores >= kth)))


STAGE = Stage("top_k", _keep, (Step("top_k_cut", Ask.CUT),), at_most=lambda operands: operands["top_k"])
FILTER = Filter(
    place=30,
    fields=(Field("top_k", int, 0, partial(values.integer, low=-1)),),
    operands={"top_k": as_count(lambda settings: settings.top_k)},
    stages=(STAGE, FIRST),
    choose=lambda settings: {-1: None, 0: None, 1: FIRST}.get(settings.top_k, STAGE),
)
