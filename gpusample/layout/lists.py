"""The lists that follow a block's record. Each lies at `row_<name>_at`, which is 0 for an empty one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..inputs.calls import TokenRange
from ..rules.amendments.thinking import closing_of
from ..rules.exact import F
from ..rules.own_stages.programs import Operation, decoded
from ..rules.recipe import recipe_of
from ..rules.scoring.bias import biases_by_context
from ..rules.scoring.dry import breakers_of
from ..rules.settings import Settings
from .needs import LISTED
from .sizes import bitmap_words

# No bias has these bits. Plus an offset into "contexts", they stand for one that depends on the history.
BIAS_BY_CONTEXT = 0x7F800000
HASH_MULTIPLIER = 0x9E3779B1
BEFORE_POSITION = 0x80000000  # plus that position, in place of a context's length


def _bits(value: Any) -> int:
    return int(F(value).view(np.uint32))


def _counted(words: Iterable[int]) -> list[int]:
    """Their number, then they."""
    members = list(words)
    return members and [len(members), *members]


def _ragged(lists: Sequence[Sequence[int]]) -> list[int]:
    """Where each list begins and the last one ends, then their tokens."""
    starts = np.cumsum([len(lists) + 1, *map(len, lists)]).tolist()
    return [*starts, *(token for each in lists for token in each)]


def _allowed(settings: Settings, vocabulary: TokenRange) -> Any:
    columns = np.array(settings.allowed_token_ids, np.int64) - vocabulary.start
    words = np.zeros(bitmap_words(vocabulary.size), np.uint32)
    np.bitwise_or.at(words, columns >> 5, (1 << (columns & 31)).astype(np.uint32))
    return words


def _long_breakers(settings: Settings, _: TokenRange) -> list[int]:
    """A hash table by their last two tokens: its bits, where each bucket begins, and the breakers.

    They are backwards, sorted, and none ends in another, so one search of a bucket finds any that fits.
    """
    kept: list[tuple[int, ...]] = []
    for ids in sorted(ids[::-1] for ids in breakers_of(settings)[1]):
        if not kept or ids[: len(kept[-1])] != kept[-1]:
            kept.append(ids)
    if not kept:
        return []
    bits = len(kept).bit_length() + 3

    def bucket(ids: tuple[int, ...]) -> int:
        return ((ids[0] * HASH_MULTIPLIER + ids[1]) * HASH_MULTIPLIER & 0xFFFFFFFF) >> 32 - bits

    kept.sort(key=bucket)
    starts = np.searchsorted(list(map(bucket, kept)), np.arange((1 << bits) + 1))
    return [bits, *starts.tolist(), *_ragged(kept)]


def _forced(settings: Settings, _: TokenRange) -> list[int]:
    """Their number, the positions in order, and the tokens."""
    forced = settings.forced_ids or {}
    return [*_counted(forced), *forced.values()]


def _programs(settings: Settings, _: TokenRange) -> list[int]:
    """Pairs: a length and an outcome; then each operation with its operands as bytes, and a constant."""
    words: list[int] = []
    for instructions, outcome in map(decoded, recipe_of(settings).own_stages):
        words += len(instructions), outcome
        for operation, operands in instructions:
            if operation is Operation.CONSTANT:
                words += operation, _bits(operands[0])
            else:
                words += int.from_bytes(bytes([operation, *operands]), "little"), 0
    return words


def _entries_and_contexts(settings: Settings, vocabulary: TokenRange) -> tuple[list[int], list[int]]:
    """The count table's fixed entries, as (column, bias); and the cases of biases that depend on the history.

    A case is a length, a bias, and that many tokens, backwards. The first that fits counts. One has none.
    """
    held = settings.stop_token_ids if recipe_of(settings).operands["min_tokens"] else ()
    suppressed = dict.fromkeys(settings.begin_suppress_ids, 1)  # with the position that frees each
    if settings.min_tokens:
        suppressed |= dict.fromkeys(settings.min_tokens_ids, min(settings.min_tokens, BEFORE_POSITION - 1))
    biases = biases_by_context(settings)
    entries: list[int] = []
    contexts: list[int] = []
    for token in dict.fromkeys((*held, *biases, *suppressed)):
        cases = biases.get(token, [((), 0)])
        if not 0 <= token - vocabulary.start < vocabulary.size:
            continue
        if len(cases) == 1 and token not in suppressed:
            entries += token - vocabulary.start, _bits(cases[0][1])
            continue
        entries += token - vocabulary.start, BIAS_BY_CONTEXT + len(contexts)
        if token in suppressed:
            contexts += BEFORE_POSITION + suppressed[token], _bits(-np.inf)
        for context, bias in cases:
            contexts += len(context), _bits(bias), *reversed(context)
    return entries, contexts


# Each with the field without which it is empty.
_MAKERS: dict[str, tuple[str, Callable[[Any, TokenRange], Any]]] = {
    "stops": ("stop_token_ids", lambda settings, _: sorted(settings.stop_token_ids)),
    "breakers": ("dry_multiplier", lambda settings, _: sorted(breakers_of(settings)[0])),
    "long_breakers": ("dry_breaker_sequences", _long_breakers),
    "words": ("bad_words_ids", lambda settings, _: _ragged(settings.bad_words_ids)),
    "allowed": ("allowed_token_ids", _allowed),
    "protected": ("xtc_protected_ids", lambda settings, _: _counted(sorted(settings.xtc_protected_ids))),
    "forced": ("forced_ids", _forced),
    "markers": (
        "thinking_start_ids",
        lambda settings, _: (
            ()
            if settings.thinking_budget is None
            else _ragged([settings.thinking_start_ids, settings.thinking_end_ids, closing_of(settings)])
        ),
    ),
    "programs": ("stages", _programs),
    "reported": ("logprob_token_ids", lambda settings, _: _counted(settings.logprob_token_ids)),
}
LISTS = (*_MAKERS, "entries", "contexts")


def lists_of(settings: Settings, vocabulary: TokenRange) -> dict[str, Any]:
    """Those that may have words."""
    lists = {
        name: make(settings, vocabulary)
        for name, (field, make) in _MAKERS.items()
        if getattr(settings, field)
    }
    if recipe_of(settings).scoring & LISTED:
        lists["entries"], lists["contexts"] = _entries_and_contexts(settings, vocabulary)
    return lists
