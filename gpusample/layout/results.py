"""A call's results, as words."""

from __future__ import annotations

from enum import IntFlag
from typing import NamedTuple


class Status(IntFlag):
    """What happened to a row."""

    OK = 0
    EMPTY = 1  # no token was allowed
    NAN = 2  # the logits held a NaN
    STOP = 4  # the token is one of stop_token_ids
    FULL = 8  # the history is at its limit
    LOOP = 16  # with this token, the accepted ones end in a repeated block


class Fields(NamedTuple):
    """Where each field begins among a call's result words. Tokens come first."""

    rows: int
    positions: int
    top_n: int  # -1 without logprobs
    status: int
    counts: int
    head: int  # the words before this are all that `tolist` needs
    logprobs: int
    ranks: int
    top_ids: int
    top_logprobs: int
    id_n: int  # the most logprob_token_ids of any row
    id_logprobs: int
    words: int

    @classmethod
    def of(cls, rows: int, positions: int, top_n: int, id_n: int) -> Fields:
        draws = rows * positions
        head = draws + 2 * rows
        each, top = (draws, draws * max(top_n, 0)) if top_n >= 0 or id_n else (0, 0)
        tops = head + 2 * each
        return cls(
            rows,
            positions,
            top_n,
            draws,
            draws + rows,
            head,
            head,
            head + each,
            tops,
            tops + top,
            id_n,
            tops + 2 * top,
            tops + 2 * top + draws * id_n,
        )
