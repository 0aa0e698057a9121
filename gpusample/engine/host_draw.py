"""The reference, run over a call's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..inputs.calls import Action, Call, TokenRange
from ..inputs.matrices import Matrix
from ..layout.blocks import stop_token
from ..layout.results import Status
from ..limits import MAX_DRAFT
from ..rules import block, draw, measures, pruning, reference
from ..rules.amendments.loops import closes_a_loop
from ..rules.exact import F
from ..rules.history import History
from ..rules.recipe import recipe_of
from ..rules.row import Row
from ..rules.survivors import Survivors
from .host_results import HostResults
from .ledger import Entry, Group

_TOKENS_AT_ONCE = 1 << 16  # rows are drawn together up to this many logits


def _allowed(mask: Matrix, index: int) -> Any:
    values = np.ascontiguousarray(mask.data[index if mask.rows > 1 else 0])
    return (
        values if mask.dtype == "bool" else np.unpackbits(values.view(np.uint8), bitorder="little").view(bool)
    )


def row_of(call: Call, index: int, vocabulary: TokenRange, entry: Entry, history: History) -> Row:
    """For one row of a call's logits, which must be on the host."""
    given, size = call.inputs, vocabulary.size
    return Row(
        settings=entry.settings,
        operands=recipe_of(entry.settings).operands,
        seed=entry.seed,
        position=len(history) - entry.prompt_length,
        history=history.tokens,
        prompt_length=entry.prompt_length,
        vocab_start=vocabulary.start,
        logits=given["logits"].float32_row(index, size),
        unconditional=given["unconditional"].float32_row(index, size) if "unconditional" in given else None,
        mask=_allowed(given["mask"], index)[:size] if "mask" in given else None,
        running=history.latest_value,
    )


def _index_of(survivors: Survivors, column: int) -> int | None:
    """The token's place among the survivors, if it could be drawn."""
    if not survivors:
        return None
    found = np.flatnonzero(measures.drawable(survivors) == column)
    return int(found[0]) if len(found) else None


def _extended(history: History, inputs: Row, survivors: Survivors, token: int) -> History:
    """A token that could not have been drawn leaves the running value as it is."""
    rule = recipe_of(inputs.settings).running
    if not rule or (index := _index_of(survivors, token - inputs.vocab_start)) is None:
        return history.extended([token])
    return history.extended([token], [rule.advance(inputs, survivors, index)])


class HostDraw:
    """One call's `output`, and the `histories` that appending its tokens would give. Changes nothing."""

    def __init__(self, vocabulary: TokenRange, call: Call, group: Group, *, prunes: bool) -> None:
        self.call, self.vocabulary, self.prunes = call, vocabulary, prunes
        self.histories: dict[Entry, History] = {}
        library, needs = call.inputs["logits"].library, group.needs
        self._results = HostResults(call, len(group.entries), vocabulary, library, needs.top_n, needs.id_n)
        self._block_ends: dict[int, tuple[int, draw.Lot | None]] = {}
        self.output = self._results.output
        rows = [(row, entry) for row, entry in enumerate(group.entries) if entry]
        together = max(1, _TOKENS_AT_ONCE // vocabulary.size)
        with np.errstate(all="ignore"):
            for first in range(0, len(rows), together):
                (self._score if call.action == Action.SCORE else self._draw)(rows[first : first + together])

    def _draw(self, rows: list[tuple[int, Entry]]) -> None:
        walking = [(row, entry, 0) for row, entry in rows if not self._repeat_stop(row, entry)]
        if self.call.action == Action.VERIFY_BLOCK:
            self._block_ends = {row: self._block_end(row, entry) for row, entry, _ in walking}
        while walking:
            open_rows = [(*place, *opened) for place in walking if (opened := self._open(*place))]
            lots = [self._lot(row, position, inputs, kept) for row, _, position, inputs, kept in open_rows]
            tokens = (pruning if self.prunes else draw).winners([lot for lot, _ in lots])
            walking = []
            for (row, entry, position, inputs, survivors), (_, passed), token in zip(
                open_rows, lots, tokens, strict=True
            ):
                self._results.add_drawn(row, inputs, survivors, token)
                self.histories[entry] = _extended(self._history(entry), inputs, survivors, token)
                stops, loops = token in entry.settings.stop_token_ids, closes_a_loop(inputs, token)
                if stops or loops:
                    self._results.status[row] |= Status.STOP * stops | Status.LOOP * loops
                elif passed and (following := self._follow(row, position, token)):
                    walking.append((row, entry, following))

    def _score(self, rows: list[tuple[int, Entry]]) -> None:
        for row, entry in rows:
            given = self.call.inputs["tokens"].data[row]
            depth = int(given[MAX_DRAFT]) if len(given) > 1 else 0
            if (token := int(given[depth])) < 0:
                continue
            history = self._history(entry).extended(given[:depth])
            inputs = row_of(self.call, row, self.vocabulary, entry, history)
            survivors = self._survivors(inputs)
            self._flag(row, inputs, survivors)
            self._results.add_scored(row, survivors, token, _index_of(survivors, token - inputs.vocab_start))
            if self.call.append:
                self.histories[entry] = _extended(history, inputs, survivors, token)

    def _history(self, entry: Entry) -> History:
        return self.histories.get(entry, entry.history)

    def _repeat_stop(self, row: int, entry: Entry) -> bool:
        token = stop_token(entry.settings, entry.history.tokens, entry.prompt_length)
        if token is not None:
            self._results.add_repeated_stop(row, token)
            self._results.status[row] = Status.STOP
        return token is not None

    def _open(self, row: int, entry: Entry, position: int) -> tuple[Row, Survivors] | None:
        """A position's inputs and survivors, unless it has no token to draw."""
        history = self._history(entry)
        if len(history) >= entry.longest:
            self._results.status[row] |= Status.FULL
            return None
        inputs = row_of(self.call, row * self.call.positions + position, self.vocabulary, entry, history)
        survivors = self._survivors(inputs)
        self._flag(row, inputs, survivors)
        return (inputs, survivors) if survivors else None

    def _flag(self, row: int, inputs: Row, survivors: Survivors) -> None:
        if np.isnan(inputs.logits.max()):
            self._results.status[row] |= Status.NAN
        if not survivors:
            self._results.status[row] |= Status.EMPTY

    def _survivors(self, inputs: Row) -> Survivors:
        """Unless the call reads more of them than the plain draw's token, only its contenders may be here."""
        if not self.prunes:
            return reference.survivors_of(inputs)
        reads_more = (
            self.call.expansion
            or self.call.keeps
            or self.call.action == Action.SCORE
            or "draft_probs" in self.call.inputs
            or inputs.settings.logprobs_mode == "processed"
        )
        return pruning.survivors_of(inputs, token_only=not reads_more)

    def _draft(self, row: int, position: int) -> int | None:
        if position == self.call.positions - 1:
            return None
        token = int(self.call.inputs["tokens"].data[row, position])
        return token if 0 <= token - self.vocabulary.start < self.vocabulary.size else None

    def _draft_probs(self, row: int, position: int) -> Any:
        index = row * (self.call.positions - 1) + position
        return self.call.inputs["draft_probs"].float32_row(index, self.vocabulary.size)

    def _follow(self, row: int, position: int, token: int) -> int | None:
        """The position after the first draft that holds this token and is a child of this position."""
        parents = self.call.inputs.get("parents")
        if parents is None:
            return position + 1 if token == self._draft(row, position) else None
        own = parents.data[row if parents.rows > 1 else 0]
        for child in range(position, self.call.positions - 1):
            if own[child] == position - 1 and token == self._draft(row, child):
                self._results.add_to_path(row, child)
                return child + 1
        return None

    def _lot(self, row: int, position: int, inputs: Row, survivors: Survivors) -> tuple[draw.Lot, bool]:
        """What to draw from, and whether the row may go on after that."""
        draft = self._draft(row, position) if "draft_probs" in self.call.inputs else None
        if draft is not None and self._block_ends:
            last, lot = self._block_ends[row]
            return (lot, False) if lot and position == last else (draw.certain_lot(inputs, draft), True)
        if draft is None or survivors.forced:
            return draw.plain_lot(inputs, survivors), True
        return draw.draft_lot(inputs, survivors, draft, self._draft_probs(row, position))

    def _block_end(self, row: int, entry: Entry) -> tuple[int, draw.Lot | None]:
        """The position at which the row ends, and what takes the place of a draft there."""
        history, weight = entry.history, F(1)
        end: tuple[int, draw.Lot | None] = 0, None
        for position in range(self.call.positions):
            inputs = row_of(self.call, row * self.call.positions + position, self.vocabulary, entry, history)
            draft, coin = self._draft(row, position), block.chance(inputs, position)
            if draft is None or len(history) >= entry.longest or not (survivors := self._survivors(inputs)):
                return (position, None) if coin <= weight else end
            q = self._draft_probs(row, position)
            if lot := block.ending(inputs, survivors, weight, q, coin):
                end = position, lot
            weight = block.weight_after(weight, survivors, draft - self.vocabulary.start, q)
            if weight == 0:
                break
            history = _extended(history, inputs, survivors, draft)
        return end
