"""How a rule with a running value is declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..exact import Floats
from ..fields import Operand, as_float
from ..row import Row
from ..rule import Rule
from ..stages import Stage
from ..survivors import Survivors

Value = tuple[Floats, Floats]  # the second is never 0, which stands for "as at the start"


@dataclass(frozen=True, eq=False, kw_only=True)
class RunningRule(Rule):
    stage: Stage  # runs after all others
    advance: Callable[[Row, Survivors, int], Value]  # the value after drawing the survivor at this index


def operands(**computations: Callable[[Any], float]) -> dict[str, Operand]:
    """The rules share these words: the initial value's `first` and `second` part, a `goal` and a `rate`."""
    return {f"running_{name}": as_float(compute) for name, compute in computations.items()}


def value_of(row: Row) -> Value:
    if row.running is None or row.running[1] == 0:
        return row["running_first"], row["running_second"]
    return row.running[0], row.running[1]
