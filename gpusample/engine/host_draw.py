"""The reference, run over a call's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.results import Output
from ..inputs.calls import Call, Expansion, TokenRange
from ..inputs.matrices import Matrix
from ..layout.blocks import stop_token
from ..layout.results import Fields, Status
from ..rules import draw, logprobs, pruning, reference
from ..rules.amendments.loops import closes_a_loop
from ..rules.exact import HUGE
from ..rules.history import History
from ..rules.recipe import recipe_of
from ..rules.row import Row
from ..rules.survivors import Survivors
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


class HostDraw:
    """One call's `output`, and the `histories` that appending its tokens would give. Changes nothing."""

    def __init__(self, vocabulary: TokenRange, call: Call, group: Group, *, prunes: bool) -> None:
        self.call, self.vocabulary, self.prunes = call, vocabulary, prunes
        self.histories: dict[Entry, History] = {}
        fields = Fields.of(len(group.entries), call.positions, group.needs.top_n, group.needs.id_n)
        words = np.full(fields.words, -1, np.int32)
        floats = words.view(np.float32)
        self.tokens, self.status = words[: fields.status], words[fields.status : fields.counts]
        self.counts, self.logprobs = (
            words[fields.counts : fields.logprobs],
            floats[fields.logprobs : fields.ranks],
        )
        self.ranks, self.top_ids = (
            words[fields.ranks : fields.top_ids],
            words[fields.top_ids : fields.top_logprobs],
        )
        self.top_logprobs = floats[fields.top_logprobs : fields.id_logprobs]
        self.id_logprobs = floats[fields.id_logprobs :]
        self.status[:] = self.counts[:] = 0
        self.logprobs[:] = self.top_logprobs[:] = self.id_logprobs[:] = -np.inf
        dropped = -np.inf if call.expansion == Expansion.SCORES else 0
        expanded = (
            np.full((fields.rows, self.vocabulary.size), dropped, np.float32) if call.expansion else None
        )
        self.output = Output(fields, call.inputs["logits"].library, words, expanded)
        rows = [(row, entry) for row, entry in enumerate(group.entries) if entry]
        together = max(1, _TOKENS_AT_ONCE // vocabulary.size)
        with np.errstate(all="ignore"):
            for first in range(0, len(rows), together):
                self._draw(rows[first : first + together])

    def _draw(self, rows: list[tuple[int, Entry]]) -> None:
        rows = [(row, entry) for row, entry in rows if not self._repeat_stop(row, entry)]
        for position in range(self.call.positions):
            open_rows = [
                (row, entry, *opened) for row, entry in rows if (opened := self._open(row, entry, position))
            ]
            lots = [self._lot(row, position, inputs, survivors) for row, _, inputs, survivors in open_rows]
            tokens = (pruning if self.prunes else draw).winners([lot for lot, _ in lots])
            rows = []
            for (row, entry, inputs, survivors), (_, passed), token in zip(
                open_rows, lots, tokens, strict=True
            ):
                self._record(row, position, inputs, survivors, token)
                self._append(entry, inputs, survivors, token)
                ends = Status.STOP * (token in entry.settings.stop_token_ids) | Status.LOOP * closes_a_loop(
                    inputs, token
                )
                self.status[row] |= ends
                if passed and not ends and token == self._draft(row, position):
                    rows.append((row, entry))

    def _append(self, entry: Entry, inputs: Row, survivors: Survivors, token: int) -> None:
        values = None
        if rule := recipe_of(entry.settings).running:
            drawn = int(np.argmax(survivors.columns == token - self.vocabulary.start))
            values = [rule.advance(inputs, survivors, drawn)]
        self.histories[entry] = self.histories.get(entry, entry.history).extended([token], values)

    def _repeat_stop(self, row: int, entry: Entry) -> bool:
        token = stop_token(entry.settings, entry.history.tokens, entry.prompt_length)
        if token is None:
            return False
        self.tokens[row * self.call.positions], self.status[row], self.counts[row] = token, Status.STOP, 1
        if (
            self.call.expansion == Expansion.PROBS
            and 0 <= token - self.vocabulary.start < self.vocabulary.size
        ):
            self.output.expanded[row, token - self.vocabulary.start] = 1
        return True

    def _open(self, row: int, entry: Entry, position: int) -> tuple[Row, Survivors] | None:
        """A position's inputs and survivors, unless it has no token to draw."""
        history = self.histories.get(entry, entry.history)
        if len(history) >= entry.longest:
            self.status[row] |= Status.FULL
            return None
        inputs = row_of(self.call, row * self.call.positions + position, self.vocabulary, entry, history)
        if np.isnan(inputs.logits.max()):
            self.status[row] |= Status.NAN
        survivors = self._survivors(inputs)
        if not survivors:
            self.status[row] |= Status.EMPTY
            return None
        return inputs, survivors

    def _survivors(self, inputs: Row) -> Survivors:
        """Unless the call reads more of them than the plain draw's token, only its contenders may be here."""
        if not self.prunes:
            return reference.survivors_of(inputs)
        reads_more = (
            self.call.expansion
            or "draft_probs" in self.call.inputs
            or inputs.settings.logprobs_mode == "processed"
        )
        return pruning.survivors_of(inputs, token_only=not reads_more)

    def _draft(self, row: int, position: int) -> int | None:
        if position == self.call.positions - 1:
            return None
        token = int(self.call.inputs["tokens"].data[row, position])
        return token if 0 <= token - self.vocabulary.start < self.vocabulary.size else None

    def _lot(self, row: int, position: int, inputs: Row, survivors: Survivors) -> tuple[draw.Lot, bool]:
        draft, probabilities = self._draft(row, position), self.call.inputs.get("draft_probs")
        if draft is None or probabilities is None or survivors.forced:
            return draw.plain_lot(inputs, survivors), True
        q = probabilities.float32_row(row * (self.call.positions - 1) + position, self.vocabulary.size)
        return draw.draft_lot(inputs, survivors, draft, q)

    def _record(self, row: int, position: int, inputs: Row, survivors: Survivors, token: int) -> None:
        index = row * self.call.positions + position
        self.tokens[index] = token
        self.counts[row] += 1
        count = inputs.settings.logprobs
        if count is not None or inputs.settings.logprob_token_ids:
            report = logprobs.report(inputs, survivors, token, count or 0)
            first = index * self.output.fields.id_n
            self.id_logprobs[first : first + len(report.id_logprobs)] = report.id_logprobs
        if count is not None:
            self.logprobs[index], self.ranks[index] = report.logprob, report.rank
            first = index * self.output.fields.top_n
            self.top_ids[first : first + len(report.top_ids)] = report.top_ids
            self.top_logprobs[first : first + len(report.top_ids)] = report.top_logprobs
        if self.call.expansion == Expansion.PROBS:
            self.output.expanded[row, survivors.columns] = survivors.probabilities
        elif self.call.expansion == Expansion.SCORES:
            self.output.expanded[row, survivors.columns] = np.where(
                survivors.scores == HUGE, np.inf, survivors.scores
            )
