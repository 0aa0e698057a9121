"""A call's results, as the host writes them."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backends.results import Output
from ..inputs.array_libraries import Library
from ..inputs.calls import Call, Expansion, TokenRange
from ..layout.results import Fields
from ..rules import logprobs, measures
from ..rules.exact import HUGE
from ..rules.row import Row
from ..rules.survivors import Survivors


class HostResults:
    """Each field is a view of `output`, and starts as padding. Most are indexed by row and step."""

    def __init__(
        self, call: Call, rows: int, vocabulary: TokenRange, library: Library, top_n: int = -1, id_n: int = 0
    ) -> None:
        self._call, self._vocabulary = call, vocabulary
        self._fields = fields = Fields.of(call, rows, vocabulary.size, top_n, id_n)
        self._words = words = np.full(fields.words, -1, np.int32)
        self.tokens = words[: fields.status].reshape(rows, call.positions)
        self.status, self.counts = words[fields.status : fields.counts], words[fields.counts : fields.head]
        words[fields.status : fields.head] = 0
        if fields.words > fields.head:
            floats = words.view(np.float32)
            floats[fields.logprobs : fields.ranks] = floats[
                fields.top_logprobs : fields.kept_counts
            ] = -np.inf
            words[fields.kept_counts : fields.path] = 0
        self._expanded = np.zeros((rows, fields.width), np.int32)
        self._whole_rows = self._expanded[:, : fields.kept].view(np.float32)
        if call.expansion == Expansion.SCORES:
            self._whole_rows[:] = -np.inf
        self.output = Output(fields, library, words, self._expanded if fields.width else None)

    def add_drawn(self, row: int, inputs: Row, survivors: Survivors, token: int) -> None:
        fields, draw, count = self._fields, self._add(row, token), inputs.settings.logprobs
        if count is not None or inputs.settings.logprob_token_ids:
            report = logprobs.report(inputs, survivors, token, count or 0)
            self._put(fields.id_logprobs + draw * fields.id_n, report.id_logprobs)
        if count is not None:
            self._put(fields.logprobs + draw, report.logprob)
            self._put(fields.ranks + draw, report.rank)
            self._put(fields.top_ids + draw * fields.top_n, report.top_ids)
            self._put(fields.top_logprobs + draw * fields.top_n, report.top_logprobs)
        if self._call.expansion == Expansion.PROBS:
            self._whole_rows[row, survivors.columns] = survivors.probabilities
        elif self._call.expansion == Expansion.SCORES:
            self._whole_rows[row, survivors.columns] = np.where(
                survivors.scores == HUGE, np.inf, survivors.scores
            )
        if self._call.keeps:
            self._keep(draw, measures.drawable(survivors))

    def add_repeated_stop(self, row: int, token: int) -> None:
        draw, column = self._add(row, token), token - self._vocabulary.start
        columns = [column] * (0 <= column < self._vocabulary.size)
        if self._call.expansion == Expansion.PROBS:
            self._whole_rows[row, columns] = 1
        if self._call.keeps:
            self._keep(draw, columns)

    def add_scored(self, row: int, survivors: Survivors, token: int, index: int | None) -> None:
        """`index` is the token's among the survivors, if it could have been drawn."""
        fields, draw = self._fields, self._add(row, token)
        if index is not None:
            self._put(fields.logprobs + draw, logprobs.logprobs_of(survivors.z[index], survivors.total))
            self._put(fields.ranks + draw, index + 1)
        if survivors:
            self._put(fields.entropy + draw, measures.entropy(survivors))
            self._keep(draw, measures.drawable(survivors))

    def add_to_path(self, row: int, draft: int) -> None:
        """After the token that the draft holds."""
        self._put(self._fields.path + row * (self._call.positions - 1) + self.counts[row] - 1, draft)

    def _add(self, row: int, token: int) -> int:
        """Returns its place among all draws."""
        step = int(self.counts[row])
        self.tokens[row, step], self.counts[row] = token, step + 1
        return row * self._call.positions + step

    def _put(self, at: int, values: Any) -> None:
        values = np.atleast_1d(values)
        self._words[at : at + len(values)] = values.view(np.int32) if values.dtype == np.float32 else values

    def _keep(self, draw: int, columns: Any) -> None:
        self._put(self._fields.kept_counts + draw, len(columns))
        if self._call.keeps:
            (row, step), words = divmod(draw, self._call.positions), -(-self._vocabulary.size // 32)
            first = self._fields.kept + step * words
            self._expanded[row, first : first + words] = measures.mask_words(columns, words)
