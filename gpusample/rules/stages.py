"""How a filter is declared. CONTRIBUTING.md walks through adding one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import Any, NamedTuple

from .fields import Field, Operand
from .row import Row
from .survivors import Survivors

SPREAD_BITS = 20  # Ask.SPREAD counts distances from the best in this many bits


class Ask(IntFlag):
    """What a kernel finds out after a step's function. CUT, or at most one of MASS, SPREAD and ENDS."""

    NOTHING = 0
    COUNT = 1 << 8  # of the survivors
    MASS = auto()  # the sum of their weights, exp(z)
    DEPTH = auto()  # with MASS: the sum of weight * (centre - z)
    SPREAD = auto()  # the sums of their distances from the best, and of the squares
    ENDS = auto()  # their highest and lowest score
    NEAR = auto()  # the totals cover only the tokens that a cut by nearness took
    PROPOSED = auto()  # the totals reach only down to the proposed end
    CUT = auto()  # the function's cut, if it sets one, becomes the proposed end
    WIDEN = auto()  # with CUT: only if that keeps more
    PROTECTED = auto()  # with COUNT alone: only of xtc_protected_ids


class Step(NamedTuple):
    function: str = ""  # in the filter's template, or one of those that templates/lib/queries/stage shares
    asks: Ask = Ask.NOTHING
    only_for_min_keep: bool = False  # left out where min_keep is 1


# Moves a proposed end back, until min_keep tokens stay. The first is for an end that always keeps the best.
KEEP_MIN = Step("keep_enough", Ask.CUT | Ask.WIDEN, only_for_min_keep=True)
KEEP_ONE_OR_MIN = Step("keep_enough", Ask.CUT | Ask.WIDEN)


@dataclass(frozen=True, eq=False)
class Stage:
    """One way in which a filter acts: in NumPy, and as the kernels' steps. Both give the same bits."""

    name: str
    reference: Callable[[Survivors, Row], Survivors]
    steps: tuple[Step, ...]
    may_drop_best: bool = False
    keeps_most: bool = False  # what follows it may still read the whole row
    rare: bool = False  # only variants with RARE_STAGES have its steps
    # From the operands: how many of the best it may keep, ties aside. A first filter reads only those.
    at_most: Callable[[Mapping[str, Any]], int] | None = None


def steps_for(steps: tuple[Step, ...], min_keep: int) -> list[Step]:
    return [step for step in steps if min_keep > 1 or not step.only_for_min_keep]


FIRST = Stage(
    "first", lambda survivors, _: survivors.keep(1), (Step("keep_first", Ask.CUT),), at_most=lambda _: 1
)


@dataclass(frozen=True, eq=False)
class Filter:
    """Its name in `order` is its module's, which is also its template's."""

    place: int  # in the default order
    fields: tuple[Field, ...]
    operands: Mapping[str, Operand]
    stages: tuple[Stage, ...]
    choose: Callable[[Any], Stage | None]  # the stage that some settings ask for, if any
    examples: tuple[Mapping[str, Any], ...] = ()  # settings for its case in `gpusample check`
