"""The CPU backend's engine. Under `plan="sort"` it takes no shortcut, and is the plain reference."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.results import Output
from ..inputs.array_libraries import Library
from ..inputs.calls import Action, Call, TokenRange
from ..limits import MAX_TOKEN_ID
from ..rules.drafting import continuation
from ..rules.history import History
from .base import Engine
from .host_draw import HostDraw
from .host_results import HostResults
from .ledger import Entry, Group

# glibc keeps twice as much free memory as the largest block that it has seen freed. Without this one,
# which is never touched, each draw would give its arrays back and fault their pages in again.
np.empty(8 << 20, np.uint8)


def edited(action: Action, entry: Entry, history: History, given: Any) -> History:
    """A history after one row of an accept or a rewind."""
    if action == Action.REWIND:
        return history.first(max(entry.prompt_length, len(history) - max(int(given[0]), 0)))
    return history.extended(given[(given >= 0) & (given <= MAX_TOKEN_ID)]).first(entry.longest)


def drafts_of(
    call: Call, group: Group, histories: dict[Entry, History], vocabulary: TokenRange, library: Library
) -> Output:
    results = HostResults(call, len(group.entries), vocabulary, library)
    for drafts, entry in zip(results.tokens, group.entries, strict=True):
        if entry:
            found = continuation(histories[entry].tokens, call.positions, call.min_match)
            drafts[: len(found)] = found
    return results.output


class HostEngine(Engine):
    def draft(self, call: Call, group: Group, library: Library) -> Output:
        histories = {entry: entry.history for entry in group.members}
        return drafts_of(call, group, histories, self.vocabulary, library)

    def draw(self, call: Call, group: Group) -> Output:
        _bring_to_host(call)
        draw = HostDraw(self.vocabulary, call, group, prunes=self.plan != "sort")
        if call.append:
            self._set_histories(draw.histories)
        return draw.output

    def edit(self, call: Call, group: Group) -> None:
        _bring_to_host(call)
        rows = zip(group.entries, call.inputs["tokens"].data, strict=True)
        self._set_histories(
            {entry: edited(call.action, entry, entry.history, given) for entry, given in rows if entry}
        )

    def _set_histories(self, histories: dict[Entry, History]) -> None:
        changes = self.ledger.changes()
        for entry, history in histories.items():
            changes.set(entry, history=history)
        changes.commit()


def _bring_to_host(call: Call) -> None:
    for matrix in call.inputs.values():
        if matrix.address is not None:
            matrix.move_to_host()
