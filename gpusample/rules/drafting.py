"""Drafts from the history: what followed the latest earlier occurrence of its longest suffix."""

from typing import Any

import numpy as np

from ..limits import MAX_MATCH


def continuation(history: Any, count: int, min_match: int) -> Any:
    """At most `count` tokens. A suffix counts up to MAX_MATCH tokens."""
    places, length = np.arange(1, len(history)), 0  # those that follow a match of this length
    while length < min(MAX_MATCH, len(history)):
        longer = places[places > length]
        longer = longer[history[longer - 1 - length] == history[-1 - length]]
        if not len(longer):
            break
        places, length = longer, length + 1
    return history[places[-1] :][:count] if length >= min_match else history[:0]
