"""The arguments of `verify` and `draft`, checked before any state changes."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import ParameterError
from ..limits import MAX_DRAFT, MAX_MATCH
from . import values
from .calls import Action, Call, check_rows, check_width, score_inputs
from .matrices import Matrix, evened, read_floats, read_integers

METHODS = {"token": Action.VERIFY, "block": Action.VERIFY_BLOCK}


def verify_call(
    logits: Matrix, rows: int, vocab_size: int, drafts: Any, mask: Any, unconditional: Any
) -> Call:
    """For a chain of drafts that is tested by drawing."""
    tokens = read_integers("draft_tokens", evened("draft_tokens", drafts, MAX_DRAFT), MAX_DRAFT)
    if len(tokens.shape) != 2 or tokens.rows != rows:
        raise tokens.refusal(f"does not fit this call, which needs [{rows}, drafts]")
    length = tokens.width
    if length > MAX_DRAFT:
        raise ParameterError(
            "draft_tokens", f"draft_tokens has {length} drafts a row; the limit is {MAX_DRAFT}"
        )
    inputs = score_inputs(logits, (rows, length + 1), vocab_size, mask, unconditional)
    if length:
        inputs["tokens"] = tokens
    return Call(Action.VERIFY, inputs, positions=length + 1, room=length + 1)


def add_probabilities(call: Call, rows: int, vocab_size: int, draft_probs: Any, method: Any) -> None:
    action = METHODS[values.choice("method", method, tuple(METHODS))]
    if draft_probs is None:
        raise ParameterError("method", f"method={method!r} needs draft_probs")
    probabilities = read_floats("draft_probs", draft_probs, ("float32",))
    check_rows(probabilities, (rows, call.positions - 1))
    check_width(probabilities, vocab_size)
    if call.positions > 1:
        call.action, call.inputs["draft_probs"] = action, probabilities


def _check_padding(drafts: Matrix, parents: list[Any] | tuple[Any, ...]) -> None:
    """Under a real draft, a padded -1 would make it a child of the present position."""
    for row, count in enumerate(map(len, parents)):
        if count < drafts.width and (drafts.address is not None or (drafts.data[row, count:] >= 0).any()):
            raise ParameterError(
                "parents", f"parents[{row}] has {count} entries, fewer than that row's drafts"
            )


def add_parents(call: Call, rows: int, parents: Any, draft_probs: Any) -> None:
    if draft_probs is not None:
        raise ParameterError("parents", "a tree is tested by drawing; give parents or draft_probs, not both")
    matrix, length = (
        read_integers("parents", evened("parents", parents, MAX_DRAFT), MAX_DRAFT),
        call.positions - 1,
    )
    if matrix.shape not in ((rows, length), (1, length), (length,)):
        raise matrix.refusal(f"does not fit this call, which needs [{rows}, {length}] or one row")
    if matrix.address is None:
        for row, draft in np.argwhere((matrix.data < -1) | (matrix.data >= np.arange(length)))[:1]:
            problem = f"is {matrix.data[row, draft]}; a parent is -1, or the index of an earlier draft"
            raise ParameterError("parents", f"parents[{row}][{draft}] {problem}")
    if length and isinstance(parents, list | tuple) and len(matrix.shape) == 2:
        _check_padding(call.inputs["tokens"], parents)
    call.is_tree = True
    if length:
        call.inputs["parents"] = matrix


def draft_call(count: Any, min_match: Any) -> Call:
    count = values.integer("count", count, 0, MAX_DRAFT)
    min_match = values.integer("min_match", min_match, 1, MAX_MATCH)
    return Call(Action.DRAFT, {}, positions=count, append=False, min_match=min_match)
