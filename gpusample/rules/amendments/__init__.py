"""Rules that act on a draw's outcome: they put another token in its place, or flag it."""

from ..row import Row
from . import forcing, loops, thinking

AMENDMENTS = (forcing.RULE, thinking.RULE, loops.RULE)


def forced_token(row: Row) -> tuple[str, int] | None:
    """The field that leaves the row a single token, and that token."""
    for rule, token in ((forcing.RULE, forcing.due(row)), (thinking.RULE, thinking.due(row))):
        if token is not None:
            return (rule.name, token) if row.mask is None or row.mask[token - row.vocab_start] else None
    return None
