"""One request's checked settings. Users know them as `SamplingParams`, which adds the readers."""

import dataclasses
import weakref
from collections.abc import Iterable
from functools import cached_property
from operator import attrgetter
from typing import Any, Self

from ..errors import ParameterError
from ..inputs import values
from .all_fields import AllFields
from .declared import CHECKS_ACROSS_FIELDS, FIELDS
from .derivation import derived
from .filters import FILTERS

_ALL_BUT_THE_SEED = attrgetter(*(name for name in FIELDS if name != "seed"))


class _Kept(dict[object, Any]):
    """A dict that can be referred to weakly."""


_KEPT: weakref.WeakValueDictionary[object, _Kept] = weakref.WeakValueDictionary()


class Settings(AllFields):
    @cached_property
    def _hash(self) -> int:
        return hash(tuple(self._fields().values()))

    @cached_property
    def _derived(self) -> dict[object, Any]:
        """Requests mostly differ in their seeds alone, on which nothing derived depends."""
        return _KEPT.setdefault(_ALL_BUT_THE_SEED(self), _Kept())

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        return self._fields()  # without what is derived from them: a hash differs between processes

    def __setattr__(self, name: str, value: object) -> None:
        if name in FIELDS or _is_ours(type(self)):
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        object.__setattr__(self, name, value)  # a user's subclass may have attributes of its own

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS}

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        check_names(changes)
        if not _is_ours(type(self)):
            return dataclasses.replace(self, **changes)
        copy = object.__new__(type(self))  # the other fields were checked already
        fields = vars(copy)
        fields.update(vars(self))
        fields.pop("_hash", None)
        fields.pop("_derived", None)
        for name, value in changes.items():
            fields[name] = value if value is FIELDS[name].default else FIELDS[name].check(name, value)
        for check in CHECKS_ACROSS_FIELDS:
            check(copy)
        return copy


def _is_ours(kind: type) -> bool:
    """False for a user's subclass."""
    return Settings in (kind, kind.__base__)


def check_names(names: Iterable[object]) -> None:
    for name in names:
        if name not in FIELDS:
            raise ParameterError(str(name), f"{values.brief(name)} is not a field of SamplingParams")


def stage_order(settings: Settings) -> tuple[str, ...]:
    """Every stage, in the order it runs: those that `order` names, the other filters, and the user's own."""
    return tuple(dict.fromkeys((*settings.order, *FILTERS, *[own.name for own in settings.stages])))


def _ids_in_demand(settings: Settings) -> list[tuple[str, tuple[int, int]]]:
    """The lowest and the highest of each field."""
    closing = "thinking_closing_ids" if settings.thinking_closing_ids else "thinking_end_ids"
    by_field = {
        "logit_bias": settings.logit_bias,
        "allowed_token_ids": settings.allowed_token_ids,
        "sequence_bias": [ids[-1] for ids, _ in settings.sequence_bias],
        "forced_ids": settings.forced_ids and settings.forced_ids.values(),
        closing: () if settings.thinking_budget is None else getattr(settings, closing),
        "logprob_token_ids": settings.logprob_token_ids,
    }
    return [(name, (min(ids), max(ids))) for name, ids in by_field.items() if ids]


def check_vocabulary(settings: Settings, vocab_start: int, vocab_size: int) -> None:
    """Refuses an id outside the vocabulary that asks for something. Others there just match nothing."""
    end = vocab_start + vocab_size
    for name, ids in derived(settings, _ids_in_demand):
        for token in ids:
            if not vocab_start <= token < end:
                raise ParameterError(
                    name, f"{name} names token {token}, but the vocabulary has ids {vocab_start} to {end - 1}"
                )
