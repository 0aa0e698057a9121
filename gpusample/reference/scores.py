"""From logits to scores: guidance, bias, penalties and bans."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..limits import MAX_MATCH
from ..operands import Operands, finite, operands_of
from ..params import SamplingParams
from . import exact
from .exact import HUGE, LARGEST_FLOAT, F, Floats, saturate


@dataclass(frozen=True)
class Row:
    """Everything that one draw depends on."""

    params: SamplingParams
    seed: int
    position: int
    history: Any  # int32: the prompt, then the accepted tokens
    prompt_length: int
    vocab_start: int
    logits: Floats
    unconditional: Floats | None = None
    mask: Any = None  # bool

    def columns(self, tokens: Any) -> Any:
        """The columns of those `tokens` that lie in the vocabulary."""
        columns = np.asarray(tokens, np.int64) - self.vocab_start
        return columns[(columns >= 0) & (columns < len(self.logits))]


def scores_of(row: Row) -> Floats:
    params, operands = row.params, operands_of(row.params)
    scores = exact.sanitize(row.logits)
    if params.guidance_scale != 1:
        _guide(scores, exact.sanitize(row.unconditional), operands.guidance)
    if params.round_bf16:
        _round_to_bfloat16(scores)
    if params.logit_bias:
        _add_biases(scores, row)
    if operands.penalty_window:
        _penalise(scores, row, operands)
    if operands.dry_window:
        _penalise_repeats(scores, row, operands)
    _ban(scores, row)
    return _hold_back_stops(scores, row) if row.position < operands.min_tokens else scores


def _change(scores: Floats, where: Any, changed: Floats) -> None:
    """Infinite scores skip all arithmetic, and finite ones stay finite."""
    scores[where] = np.where(np.abs(scores[where]) < HUGE, saturate(changed), scores[where])


def _guide(scores: Floats, unconditional: Floats, scale: np.float32) -> None:
    known = np.abs(unconditional) < HUGE
    gap = saturate(scores[known] - unconditional[known], LARGEST_FLOAT)
    _change(scores, known, unconditional[known] + saturate(scale * gap, LARGEST_FLOAT))


def _round_to_bfloat16(scores: Floats) -> None:
    bits = scores.view(np.uint32)
    _change(scores, slice(None), ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(F))


def _add_biases(scores: Floats, row: Row) -> None:
    biases = row.params.logit_bias or {}
    added = {token: finite(bias) for token, bias in biases.items() if finite(bias)}
    columns = row.columns(list(added))
    _change(scores, columns, scores[columns] + np.array(list(added.values()), F))
    scores[row.columns([token for token, bias in biases.items() if bias == -np.inf])] = -HUGE


def _penalise(scores: Floats, row: Row, operands: Operands) -> None:
    start = max(0, len(row.history) - operands.penalty_window)
    everything, generated = row.history[start:], row.history[max(start, row.prompt_length) :]
    rule = row.params.penalize_prompt

    columns, counts = np.unique(row.columns(generated if rule == "none" else everything), return_counts=True)
    negative = scores[columns] < 0
    if row.params.repetition_compounds:
        power = counts.astype(F) * operands.log2_repetition
        factor = exact.exp2(np.where(negative, power, -power))
    else:
        factor = np.where(negative, operands.repetition, operands.inverse_repetition)
    _change(scores, columns, scores[columns] * factor)

    columns, counts = np.unique(row.columns(everything if rule == "all" else generated), return_counts=True)
    penalty = saturate(operands.frequency * counts.astype(F), LARGEST_FLOAT) + operands.presence
    _change(scores, columns, scores[columns] - saturate(penalty, LARGEST_FLOAT))


def _match_lengths(history: Any, longest: int) -> Any:
    """For each place in the history, how many tokens before it equal those at the history's end."""
    lengths = np.zeros(len(history), np.int32)
    places = np.arange(len(history))
    for length in range(1, min(longest, len(history)) + 1):
        places = places[places >= length]
        places = places[history[places - length] == history[-length]]
        if not len(places):
            break
        lengths[places] = length
    return lengths


def _penalise_repeats(scores: Floats, row: Row, operands: Operands) -> None:
    history = row.history[-operands.dry_window :]
    breaks = np.isin(history, row.params.dry_breaker_ids)
    unbroken = int(np.argmax(np.append(breaks[::-1][:MAX_MATCH], True)))
    lengths = _match_lengths(history, unbroken)
    columns = history.astype(np.int64) - row.vocab_start
    counted = (lengths >= operands.dry_allowed) & ~breaks & (columns >= 0) & (columns < len(scores))
    longest = np.zeros(len(scores), np.int32)
    np.maximum.at(longest, columns[counted], lengths[counted])
    columns = np.flatnonzero(longest)
    growth = exact.exp2((longest[columns] - operands.dry_allowed).astype(F) * operands.log2_dry_base)
    _change(scores, columns, scores[columns] - saturate(operands.dry_multiplier * growth, LARGEST_FLOAT))


def _ban(scores: Floats, row: Row) -> None:
    params, history = row.params, row.history
    if row.mask is not None:
        scores[~row.mask] = -HUGE
    if params.allowed_token_ids is not None:
        banned = np.ones(len(scores), bool)
        banned[row.columns(params.allowed_token_ids)] = False
        scores[banned] = -HUGE
    if params.bad_words_ids:
        end = tuple(history[-MAX_MATCH:].tolist())
        due = [
            word[-1] for word in params.bad_words_ids if len(word) == 1 or end[1 - len(word) :] == word[:-1]
        ]
        scores[row.columns(due)] = -HUGE
    if params.no_repeat_ngram_size:
        context = params.no_repeat_ngram_size - 1
        scores[row.columns(history[_match_lengths(history, context) >= context])] = -HUGE


def _hold_back_stops(scores: Floats, row: Row) -> Floats:
    held = scores.copy()
    held[row.columns(row.params.stop_token_ids)] = -HUGE
    return held if held.max() > -HUGE else scores
