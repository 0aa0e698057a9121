"""One call's arguments, checked before any state changes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ..limits import MAX_HISTORY, MAX_TOKEN_ID, MAX_VOCABULARY
from . import values
from .matrices import Matrix, read_floats, read_integers, read_mask, read_on_host

_NO_TOKENS = np.zeros(0, np.int32)


class TokenRange(NamedTuple):
    """The ids of a sampler's columns."""

    size: int
    start: int

    @classmethod
    def checked(cls, size: Any, start: Any) -> TokenRange:
        size = values.integer("vocab_size", size, 1, MAX_VOCABULARY)
        return cls(size, values.integer("vocab_start", start, 0, MAX_TOKEN_ID + 1 - size))


class Action(IntEnum):
    DRAW = 0
    VERIFY = 1
    VERIFY_BLOCK = 2
    SCORE = 3  # a row is one position. Rows may share a sequence; if it appends, they go one by one.
    ACCEPT = 4
    REWIND = 5
    DRAFT = 6


class Expansion(IntEnum):
    NONE = 0
    PROBS = 1
    SCORES = 2


@dataclass(slots=True)
class Call:
    action: Action
    inputs: dict[str, Matrix]  # those that were given, under the kernels' names for them
    positions: int = 1  # logit rows per sequence
    room: int = 0  # the most tokens that it can add to a history
    append: bool = True  # it does add them
    expansion: Expansion = Expansion.NONE
    keeps: bool = False  # it returns the kept sets
    is_tree: bool = False
    min_match: int = 0

    @property
    def draws(self) -> bool:
        return self.action <= Action.SCORE


def check_rows(matrix: Matrix, leading: tuple[int, ...], shareable: bool = False) -> None:
    given = matrix.shape[:-1]
    if given == leading or (
        matrix.rows == 1 and matrix.shape and (shareable or (not given and leading == (1,)))
    ):
        return
    shape = ", ".join(map(str, leading))
    raise matrix.refusal(f"does not fit this call, which needs [{shape}, width]" + " or one row" * shareable)


def check_width(matrix: Matrix, vocab_size: int) -> None:
    if matrix.width < vocab_size:
        raise matrix.refusal(f"is narrower than the vocabulary of {vocab_size}")


def score_inputs(
    logits: Matrix, leading: tuple[int, ...], vocab_size: int, mask: Any, unconditional: Any
) -> dict[str, Matrix]:
    if logits.shape != (*leading, vocab_size):
        check_rows(logits, leading)
        check_width(logits, vocab_size)
    inputs = {"logits": logits}
    if mask is not None:
        inputs["mask"] = read_mask(mask, vocab_size)
        check_rows(inputs["mask"], leading, shareable=True)
    if unconditional is not None:
        inputs["unconditional"] = read_floats("unconditional", unconditional)
        check_rows(inputs["unconditional"], leading, shareable=True)
        check_width(inputs["unconditional"], vocab_size)
        if inputs["unconditional"].dtype != logits.dtype:  # a kernel reads both as one type
            inputs["unconditional"] = inputs["unconditional"].as_float32()
            inputs["logits"] = logits.as_float32()
    return inputs


def draw_call(logits: Matrix, rows: int, vocab_size: int, mask: Any, unconditional: Any) -> Call:
    return Call(Action.DRAW, score_inputs(logits, (rows,), vocab_size, mask, unconditional), 1, 1)


def _per_sequence(name: str, value: Any, rows: int, most_axes: int, low: int, high: int) -> Matrix:
    nested = isinstance(value, list | tuple) and value and values.length_of(value[0])
    matrix = read_integers(name, value, MAX_HISTORY if nested else max(rows, MAX_HISTORY), (low, high))
    if not 1 <= len(matrix.shape) <= most_axes or matrix.shape[0] != rows:
        raise matrix.refusal(
            f"does not have one {'entry' if most_axes == 1 else 'row'} for each of {rows} sequences"
        )
    if len(matrix.shape) == 1:
        matrix = matrix.as_column()
    if matrix.width > MAX_HISTORY:
        raise matrix.refusal(f"is longer than a history can be ({MAX_HISTORY} tokens)")
    return matrix


def accept_call(tokens: Any, rows: int) -> Call:
    matrix = _per_sequence("tokens", tokens, rows, 2, -1, MAX_TOKEN_ID)
    return Call(Action.ACCEPT, {"tokens": matrix}, room=matrix.width)


def rewind_call(counts: Any, rows: int) -> Call:
    if isinstance(counts, int) or getattr(counts, "shape", None) == ():
        counts = np.full(rows, read_on_host("counts", counts, 1, (0, MAX_HISTORY)).data[0, 0])
    return Call(Action.REWIND, {"tokens": _per_sequence("counts", counts, rows, 1, 0, MAX_HISTORY)})


def read_history(prompt: Any, tokens: Any) -> tuple[Any, int]:
    """A new sequence's history, as int32, and the length of its prompt."""
    parts: list[Any] = []
    room = MAX_HISTORY
    for name, value in (("prompt", prompt), ("tokens", tokens)):
        if type(value) is tuple and not value:
            parts.append(_NO_TOKENS)
            continue
        matrix = read_on_host(name, value, room, (0, MAX_TOKEN_ID))
        if matrix.rows != 1 or not matrix.shape:
            raise matrix.refusal("must be one list of token ids")
        if matrix.width > room:
            raise matrix.refusal(f"makes a history longer than the limit of {MAX_HISTORY} tokens")
        parts.append(matrix.data[0])
        room -= matrix.width
    return np.concatenate(parts, dtype=np.int32), len(parts[0])
