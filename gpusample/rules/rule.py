"""How a rule is declared that is no filter, and leaves the scores alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .fields import Field, Operand


@dataclass(frozen=True, eq=False, kw_only=True)
class Rule:
    fields: tuple[Field, ...]  # the first switches it on
    in_use: Callable[[Any], object]
    operands: Mapping[str, Operand] = field(default_factory=dict)
    check: Callable[[Any], None] | None = None  # refuses fields that contradict each other

    @property
    def name(self) -> str:
        return self.fields[0].name
