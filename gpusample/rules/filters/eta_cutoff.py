"""Eta keeps the tokens whose p is at least min(eta, sqrt(eta) * exp(-entropy))."""

import math

import numpy as np

from .. import exact
from ..fields import Field, as_float, fraction
from ..row import Row
from ..stages import KEEP_ONE_OR_MIN, Ask, Filter, Stage, Step
from ..survivors import Survivors


def _keep(survivors: Survivors, row: Row) -> Survivors:
    weight = np.minimum(row["eta"] * survivors.total, row["sqrt_eta"] * exact.exp(-survivors.mean_depth))
    return survivors.keep(max(survivors.count_weighing(weight), row["min_keep"]))


STAGE = Stage("eta_cutoff", _keep, (Step(asks=Ask.MASS | Ask.DEPTH), Step("eta_cutoff_end"), KEEP_ONE_OR_MIN))
FILTER = Filter(
    place=80,
    fields=(Field("eta_cutoff", float, 0.0, fraction),),
    operands={
        "eta": as_float(lambda settings: settings.eta_cutoff),
        "sqrt_eta": as_float(lambda settings: math.sqrt(settings.eta_cutoff)),
    },
    stages=(STAGE,),
    choose=lambda settings: STAGE if settings.eta_cutoff > 0 else None,
)
