"""A call's results, as words."""

from __future__ import annotations

from enum import IntFlag
from itertools import accumulate
from typing import NamedTuple

from ..inputs.calls import Action, Call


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
    kept_counts: int
    entropy: int
    path: int
    words: int
    is_tree: bool
    # Apart from those words, a row may have `width` more: its probabilities or scores, and its kept sets.
    kept: int
    width: int

    @classmethod
    def of(cls, call: Call, rows: int, vocab_size: int, top_n: int = -1, id_n: int = 0) -> Fields:
        draws, scores, is_tree = rows * call.positions, call.action == Action.SCORE, call.is_tree
        top_n = 0 if scores else top_n
        each, top = (draws, draws * max(top_n, 0)) if top_n >= 0 or id_n else (0, 0)
        status, counts, head, ranks, top_ids, top_logprobs, *rest = accumulate(
            (
                *(draws, rows, rows, each, each, top, top, draws * id_n),
                *(draws * (call.keeps or scores), draws * scores, (draws - rows) * is_tree),
            )
        )
        kept = vocab_size if call.expansion else 0
        width = kept + call.keeps * call.positions * -(-vocab_size // 32)
        starts = status, counts, head, head, ranks, top_ids, top_logprobs
        return cls._make((rows, call.positions, top_n, *starts, id_n, *rest, is_tree, kept, width))
