"""A sequence's block of device memory: its layout, and its packing.

    record | stop ids | breaker ids | bad words | allowed bitmap | counted bitmap | count table | its list |
    history

The count table is a hash table of (column + 1, count in the window, count among accepted tokens, bias).
The counted bitmap has a bit for each of its entries, and the list names them as (column, slot).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..inputs.calls import TokenRange
from ..rules.recipe import recipe_of
from ..rules.scoring.bias import biases_of
from ..rules.settings import Settings, derived
from .records import HASH_MULTIPLIER, RECORD_WORDS, fill, fill_from_settings
from .sizes import bitmap_words, power_of_two, round_up


class _Head(NamedTuple):
    """The part of a block that depends on the settings and the vocabulary alone."""

    vocabulary: TokenRange
    words: Any
    entries: tuple[tuple[int, int], ...]  # that the count table begins with: column, float32 bits of the bias


class Layout(NamedTuple):
    capacity: int  # tokens
    slots: int  # of the count table
    most_entries: int
    history_at: int
    words: int


def _bitmap(tokens: Any, vocabulary: TokenRange) -> Any:
    columns = np.array(tokens, np.int64) - vocabulary.start
    columns = columns[(columns >= 0) & (columns < vocabulary.size)]
    words = np.zeros(bitmap_words(vocabulary.size), np.uint32)
    np.bitwise_or.at(words, columns >> 5, (1 << (columns & 31)).astype(np.uint32))
    return words


def _bad_words(words: Sequence[Sequence[int]]) -> list[int]:
    """Where each word begins and the last one ends, then their tokens."""
    starts = np.cumsum([len(words) + 1, *map(len, words)]).tolist()
    return [*starts, *(token for word in words for token in word)]


def _make_head(settings: Settings, vocabulary: TokenRange) -> _Head:
    operands = recipe_of(settings).operands
    held = settings.stop_token_ids if operands["min_tokens"] else ()
    entries = {token: 0 for token in held if 0 <= token - vocabulary.start < vocabulary.size}
    entries |= {token: int(bias.view(np.uint32)) for token, bias in biases_of(settings).items()}
    parts = {
        "stops_at": sorted(settings.stop_token_ids),
        "breakers_at": sorted(settings.dry_breaker_ids),
        "words_at": _bad_words(settings.bad_words_ids) if settings.bad_words_ids else [],
        "allowed_at": _bitmap(settings.allowed_token_ids, vocabulary) if settings.allowed_token_ids else [],
        "counted_bitmap_at": _bitmap([*entries], vocabulary) if entries or operands["penalty_window"] else [],
    }
    words = np.zeros(RECORD_WORDS + sum(round_up(len(part), 4) for part in parts.values()), np.uint32)
    fields, at = {"counted": len(entries), "fixed_entries": len(entries)}, RECORD_WORDS
    for name, part in parts.items():
        if len(part):
            fields[name], words[at : at + len(part)] = at, part
            at += round_up(len(part), 4)
    fill(words, fields)
    fill_from_settings(words, settings)
    return _Head(
        vocabulary, words, tuple((token - vocabulary.start, bits) for token, bits in entries.items())
    )


def _latest_head(_: Settings) -> list[_Head | None]:
    return [None]


def _head(settings: Settings, vocabulary: TokenRange) -> _Head:
    latest = derived(settings, _latest_head)
    head = latest[0]
    if head is None or head.vocabulary != vocabulary:
        head = latest[0] = _make_head(settings, vocabulary)
    return head


def layout_of(settings: Settings, vocabulary: TokenRange, capacity: int) -> Layout:
    head = _head(settings, vocabulary)
    # Rewound tokens keep their entries until they come to a quarter of the capacity.
    counted = capacity + capacity // 4 if recipe_of(settings).operands["penalty_window"] else 0
    entries = round_up(min(counted + len(head.entries), vocabulary.size), 2)
    slots = entries and power_of_two(entries * 5 // 4 + 2)
    history_at = len(head.words) + 4 * slots + 2 * entries
    return Layout(capacity, slots, entries, history_at, history_at + round_up(capacity, 4))


def _insert(table: Any, listed: Any, entries: tuple[tuple[int, int], ...]) -> None:
    shift = 33 - len(table).bit_length()
    for index, (column, bits) in enumerate(entries):
        slot = (column * HASH_MULTIPLIER & 0xFFFFFFFF) >> shift
        while table[slot, 0]:
            slot = (slot + 1) % len(table)
        table[slot] = column + 1, 0, 0, bits
        listed[2 * index : 2 * index + 2] = column, slot


def stop_token(settings: Settings, history: Any, prompt_length: int) -> int | None:
    """The token that a history has stopped on."""
    stopped = len(history) > max(prompt_length, 0) and history[-1] in settings.stop_token_ids
    return int(history[-1]) if stopped else None


def pack(
    settings: Settings, vocabulary: TokenRange, layout: Layout, seed: int, history: Any, prompt_length: int
) -> Any:
    """A block, up to the end of `history`. The recount kernel fills in the counts."""
    head, stop = _head(settings, vocabulary), stop_token(settings, history, prompt_length)
    words = np.zeros(layout.history_at + len(history), np.uint32)
    words[: len(head.words)] = head.words
    words[layout.history_at :] = history
    list_at = layout.history_at - 2 * layout.most_entries
    _insert(words[len(head.words) : list_at].reshape(-1, 4), words[list_at:], head.entries)
    fields = {
        "length": len(history),
        "stopped": 0 if stop is None else stop + 1,
        "prompt_length": prompt_length & 0xFFFFFFFF,
        "capacity": layout.capacity,
        "seed_low": seed & 0xFFFFFFFF,
        "seed_high": seed >> 32,
        "counts_at": len(head.words),
        "count_bits": layout.slots.bit_length() - 1 if layout.slots else 0,
        "counted_list_at": list_at,
        "history_at": layout.history_at,
    }
    fill(words, fields)
    return words
