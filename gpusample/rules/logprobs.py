"""The drawn token's logprob and rank, and the first few in rank."""

from typing import Any, NamedTuple

import numpy as np

from . import exact
from .exact import HUGE, LARGEST_SCORE, F, Floats, saturate
from .row import Row
from .survivors import Survivors


class Report(NamedTuple):
    logprob: Floats
    rank: int
    top_ids: Any
    top_logprobs: Floats
    id_logprobs: Floats  # of logprob_token_ids


def _raw_total(scores: Floats) -> Floats:
    """The sum of exp(score - best), in the order in which a device can take it in one pass.

    The row is cut in four segments. A chunk is eight adjacent tokens from each, and is summed in
    float32 relative to its own best score.
    """
    chunks = -(-len(scores) // 512) * 16
    padded = np.full(chunks * 32, -HUGE)
    padded[: len(scores)] = scores
    members = padded.reshape(4, chunks, 8).transpose(0, 2, 1).reshape(32, chunks)
    maxima = members.max(axis=0)
    sums = np.zeros(chunks, F)
    for weights in exact.short_exp(members - maxima):
        sums += weights
    return exact.from_fixed(exact.fixed(sums * exact.short_exp(maxima - maxima.max())).sum())


def logprobs_of(z: Floats, total: Floats) -> Floats:
    return np.where(z <= -LARGEST_SCORE, F(-np.inf), saturate(z - exact.log(total)))


def report(row: Row, survivors: Survivors, token: int, count: int) -> Report:
    column, asked = token - row.vocab_start, row.columns(row.settings.logprob_token_ids)
    if row.settings.logprobs_mode == "processed":
        ahead = int(np.argmax(survivors.columns == column))
        logprobs = logprobs_of(survivors.z, survivors.total)
        by_column = np.full(len(row.logits) * bool(len(asked)), -np.inf, F)
        if len(asked):
            by_column[survivors.columns] = logprobs
        top_ids = survivors.columns[:count] + row.vocab_start
        return Report(logprobs[ahead], ahead + 1, top_ids, logprobs[:count], by_column[asked])

    scores = exact.sanitize(row.logits)
    ahead = int(
        np.count_nonzero(scores > scores[column]) + np.count_nonzero(scores[:column] == scores[column])
    )
    top = exact.rank_order(scores, max(count, 1))[: max(count, 1)]
    shown = np.concatenate([top, [column], asked])
    logprobs = logprobs_of(Survivors(shown, scores[shown]).z, _raw_total(scores))
    logprobs[scores[shown] == -HUGE] = -np.inf
    rank = -1 if scores[column] == -HUGE else ahead + 1  # only a forced token can be without one
    listed = top[:count] + row.vocab_start
    return Report(logprobs[len(top)], rank, listed, logprobs[: len(listed)], logprobs[len(top) + 1 :])
