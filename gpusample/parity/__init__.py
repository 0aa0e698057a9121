"""One list of cases that every backend and plan must answer with the same bits.

The tests and `gpusample check` both run it.
"""

from . import (
    filters,
    histories,
    known,
    near_ties,
    own_stages,
    scores,
    shapes,
    speculation,
    splitting,
    steering,
    training,
    variants,
)
from .compare import Difference, first_difference, golden_difference
from .trial import Case, Record, run, run_reference

_MODULES = (
    known,
    filters,
    scores,
    shapes,
    histories,
    near_ties,
    variants,
    steering,
    own_stages,
    speculation,
    training,
    splitting,
)
CASES: dict[str, Case] = {
    f"{module.__name__.rpartition('.')[2]}/{name}": case
    for module in _MODULES
    for name, case in module.CASES.items()
}

__all__ = [
    "CASES",
    "Case",
    "Difference",
    "Record",
    "first_difference",
    "golden_difference",
    "run",
    "run_reference",
]
