"""Forces a token at some positions."""

from collections.abc import Mapping

from ...inputs import values
from ...limits import MAX_FORCED, MAX_POSITION
from ..fields import Field, optional
from ..row import Row
from ..rule import Rule


def _check(name: str, value: object) -> values.ForcedIds | None:
    if not isinstance(value, Mapping):
        raise values.refusal(name, "a mapping from position to token id", value)
    values.check_length(name, value, "positions", MAX_FORCED)
    forced = {}
    for position, token in value.items():
        forced[values.position(name, position, MAX_POSITION)] = values.token_id(name, token)
    return values.ForcedIds(forced) if forced else None


def due(row: Row) -> int | None:
    token: int | None = (row.settings.forced_ids or {}).get(row.position)
    return token


RULE = Rule(
    fields=(Field("forced_ids", Mapping[int, int] | None, None, optional(_check)),),
    in_use=lambda settings: settings.forced_ids,
)
