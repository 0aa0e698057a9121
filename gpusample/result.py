"""What a step answers with."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from .backends.results import Output
from .errors import NoTokenError
from .inputs import values
from .layout.results import Status

__all__ = ["Result", "Scores", "Status", "Verified"]

_FAILED = int(Status.EMPTY | Status.FULL)


class _Answer:
    """Fields are built when first read, as arrays of the logits' kind on the logits' device."""

    def __init__(self, output: Output) -> None:
        self._output = output

    def _shape(self) -> tuple[int, ...]:
        return (self._output.fields.rows,)

    def _logprob_field(self, start: int, *tail: int, floats: bool) -> Any:
        if self._output.fields.top_n < 0:
            return None
        return self._output.field(start, self._shape() + tail, floats)

    @cached_property
    def logprobs(self) -> Any:
        """float32 logprob of each token, or None if no row asked."""
        return self._logprob_field(self._output.fields.logprobs, floats=True)

    @cached_property
    def ranks(self) -> Any:
        """int32 rank of each token, from 1."""
        return self._logprob_field(self._output.fields.ranks, floats=False)

    @cached_property
    def kept(self) -> Any:
        """The tokens that could have been drawn, as the words that `mask=` takes; None unless asked for."""
        fields, shape = self._output.fields, self._shape()
        if fields.width == fields.kept:
            return None
        words = (fields.width - fields.kept) // fields.positions
        return self._output.columns(fields.kept, fields.width).reshape(*shape, words)

    @cached_property
    def kept_counts(self) -> Any:
        """int32 number of those tokens."""
        fields = self._output.fields
        return self._output.field(fields.kept_counts, self._shape()) if fields.width > fields.kept else None

    def numpy(self) -> Self:
        """Waits, and returns this result with NumPy fields. They are quicker to read than a device's."""
        return type(self)(self._output.on_host())

    def ready(self) -> bool:
        """Whether reading it on the host would not wait."""
        return self._output.ready()


class _Drawn(_Answer):
    @cached_property
    def tokens(self) -> Any:
        """int32 token ids; -1 where there is none."""
        return self._output.field(0, self._shape())

    @cached_property
    def status(self) -> Any:
        """int32 `Status` flags, one per row."""
        fields = self._output.fields
        return self._output.field(fields.status, (fields.rows,))

    @cached_property
    def top_ids(self) -> Any:
        """The first tokens in rank, padded with -1."""
        fields = self._output.fields
        return self._logprob_field(fields.top_ids, fields.top_n, floats=False)

    @cached_property
    def top_logprobs(self) -> Any:
        """Their logprobs, padded with -inf."""
        fields = self._output.fields
        return self._logprob_field(fields.top_logprobs, fields.top_n, floats=True)

    @cached_property
    def id_logprobs(self) -> Any:
        """The logprobs of each row's `logprob_token_ids`, padded with -inf; None if no row has any."""
        fields = self._output.fields
        shape = *self._shape(), fields.id_n
        return self._output.field(fields.id_logprobs, shape, floats=True) if fields.id_n else None


def _refuse_failed(status: Sequence[int], tokens: list[Any]) -> None:
    rows = [row for row, flags in enumerate(status) if flags & _FAILED]
    if rows:
        cause = (
            "its history is full"
            if status[rows[0]] & Status.FULL
            else "every token was masked, banned or NaN"
        )
        others = f" (nor did {len(rows) - 1} more)" if rows[1:] else ""
        message = f"row {rows[0]} drew no token{others}: {cause}. tolist(strict=False) returns what was drawn"
        raise NoTokenError(message, rows, tokens)


class Result(_Drawn):
    """One token per row. It stays valid after later calls."""

    @cached_property
    def probs(self) -> Any:
        """float32 [rows, vocab], the distribution drawn from; None unless asked for."""
        end = self._output.fields.kept
        return self._output.columns(0, end, floats=True) if end else None

    def tolist(self, strict: bool = True) -> list[int]:
        """Waits for the tokens. If strict, a row that is EMPTY or FULL raises `NoTokenError`."""
        head, rows = self._output.head(), self._output.fields.rows
        tokens = head[:rows].tolist()
        if (strict is True or values.switch("strict", strict)) and -1 in tokens:
            _refuse_failed(head[rows : 2 * rows], tokens)
        return tokens


class Verified(_Drawn):
    """The tokens that `Sampler.verify` kept, [rows, drafts + 1] and padded with -1."""

    def _shape(self) -> tuple[int, ...]:
        return self._output.fields.rows, self._output.fields.positions

    @cached_property
    def counts(self) -> Any:
        """int32 number of tokens in each row, the final one included."""
        fields = self._output.fields
        return self._output.field(fields.counts, (fields.rows,))

    @cached_property
    def path(self) -> Any:
        """int32 [rows, drafts]: the indices of the drafts walked, padded with -1. None without `parents`."""
        fields = self._output.fields
        return (
            self._output.field(fields.path, (fields.rows, fields.positions - 1)) if fields.is_tree else None
        )

    def tolist(self, strict: bool = True) -> list[list[int]]:
        """Waits for the tokens. If strict, a row that failed at its first position raises `NoTokenError`."""
        fields = self._output.fields
        head: list[int] = self._output.head()[: fields.head].tolist()
        starts = range(0, fields.status, fields.positions)
        tokens = [
            head[start : start + count] for start, count in zip(starts, head[fields.counts :], strict=True)
        ]
        if values.switch("strict", strict):
            status = head[fields.status : fields.counts]
            _refuse_failed([0 if row else flags for row, flags in zip(tokens, status, strict=True)], tokens)
        return tokens


class Scores(_Answer):
    """What `score` found. Each field has the shape of its tokens. A dropped token has -inf and rank -1."""

    def __init__(self, output: Output, shape: tuple[int, ...]) -> None:
        self._output, self._tokens_shape = output, shape

    def _shape(self) -> tuple[int, ...]:
        return self._tokens_shape

    @cached_property
    def kept_counts(self) -> Any:
        """int32 number of tokens that could have been drawn."""
        return self._output.field(self._output.fields.kept_counts, self._shape())

    @cached_property
    def entropy(self) -> Any:
        """float32 entropy, in nats, of the distribution that would be drawn from."""
        return self._output.field(self._output.fields.entropy, self._shape(), floats=True)

    @cached_property
    def status(self) -> Any:
        """int32 `Status` flags: NAN or EMPTY."""
        return self._output.field(self._output.fields.status, self._shape())

    def numpy(self) -> Self:
        return type(self)(self._output.on_host(), self._shape())
