"""A sequence's block of device memory: its layout, and its packing.

    record | stop ids | breaker ids | bad words | allowed bitmap | fixed entries | history |
    list of entries | counted bitmap | count table

The host writes the first line, and the recount kernel builds the second from it. The count table is a hash
table of (column + 1, count in the window, count among accepted tokens, bias). The counted bitmap has a bit
for each of its entries, and the list names them as (column, slot). The table begins with the fixed entries,
each given as (column, bias).
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..inputs.calls import TokenRange
from ..rules.recipe import recipe_of
from ..rules.scoring.bias import biases_of
from ..rules.settings import Settings, derived
from .records import OF_THE_BLOCK, OF_THE_LISTS, PROGRESS, RECORD_WORDS, settings_words
from .sizes import bitmap_words, power_of_two, round_up

_PROGRESS, _OF_THE_BLOCK, _OF_THE_LISTS = (
    struct.Struct(f"{len(names)}I") for names in (PROGRESS, OF_THE_BLOCK, OF_THE_LISTS)
)


class Layout(NamedTuple):
    capacity: int  # tokens
    history_at: int
    tables: tuple[int, int, int, int]  # where the list, the bitmap and the table lie, and the bits of a slot
    words: int  # one of few sizes, so that a freed block soon finds a use

    @property
    def has_counts(self) -> bool:
        return bool(self.tables[0])


class Basis(NamedTuple):
    """What a block's layout and its counts rest on. Settings that agree in it differ in the record alone."""

    vocabulary: TokenRange
    places: bytes  # the record's words about the lists
    lists: bytes
    list_lengths: tuple[int, ...]
    fixed_entries: int
    penalty_window: int


class Head(NamedTuple):
    """The part of a block that depends on the settings and the vocabulary alone."""

    basis: Basis
    record_end: bytes
    layouts: dict[int, Layout]  # by capacity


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


def _basis(settings: Settings, vocabulary: TokenRange) -> Basis:
    operands = recipe_of(settings).operands
    held = settings.stop_token_ids if operands["min_tokens"] else ()
    entries = {token: 0 for token in held if 0 <= token - vocabulary.start < vocabulary.size}
    if settings.logit_bias:
        entries |= {token: int(bias.view(np.uint32)) for token, bias in biases_of(settings).items()}
    parts = (
        sorted(settings.stop_token_ids),
        sorted(settings.dry_breaker_ids),
        _bad_words(settings.bad_words_ids) if settings.bad_words_ids else (),
        _bitmap(settings.allowed_token_ids, vocabulary) if settings.allowed_token_ids else (),
        [word for token, bits in entries.items() for word in (token - vocabulary.start, bits)],
    )
    lengths, places, lists = tuple(map(len, parts)), [], b""
    for part, length in zip(parts, lengths, strict=True):
        places.append(length and RECORD_WORDS + len(lists) // 4)
        if length:
            lists += np.array(part, np.uint32).tobytes() + bytes(-length % 4 * 4)
    words = _OF_THE_LISTS.pack(*places, len(entries), RECORD_WORDS + len(lists) // 4)
    return Basis(vocabulary, words, lists, lengths, len(entries), operands["penalty_window"])


def _latest_head(_: Settings) -> list[Head | None]:
    return [None]


def head_of(settings: Settings, vocabulary: TokenRange) -> Head:
    latest = derived(settings, _latest_head)
    head = latest[0]
    if head is None or head.basis.vocabulary != vocabulary:
        head = latest[0] = Head(_basis(settings, vocabulary), settings_words(settings), {})
    return head


def _lay_out(basis: Basis, capacity: int) -> Layout:
    history_at = RECORD_WORDS + len(basis.lists) // 4
    end, tables = history_at + round_up(capacity, 4), (0, 0, 0, 0)
    # Rewound tokens keep their entries until they come to a quarter of the capacity.
    counted = capacity + capacity // 4 if basis.penalty_window else 0
    if entries := round_up(min(counted + basis.fixed_entries, basis.vocabulary.size), 2):
        slots, bitmap_at = power_of_two(entries * 5 // 4 + 2), end + 2 * entries
        counts_at = bitmap_at + bitmap_words(basis.vocabulary.size)
        end, tables = counts_at + 4 * slots, (end, bitmap_at, counts_at, slots.bit_length() - 1)
    return Layout(capacity, history_at, tables, round_up(end, max(32, power_of_two(end) // 8)))


def layout_of(head: Head, capacity: int) -> Layout:
    return head.layouts.get(capacity) or head.layouts.setdefault(capacity, _lay_out(head.basis, capacity))


def stop_token(settings: Settings, history: Any, prompt_length: int) -> int | None:
    """The token that a history has stopped on."""
    stopped = len(history) > max(prompt_length, 0) and history[-1] in settings.stop_token_ids
    return int(history[-1]) if stopped else None


def pack_record(head: Head, layout: Layout, seed: int, prompt_length: int) -> bytes:
    """The record after its progress: the words that no kernel changes."""
    own = prompt_length & 0xFFFFFFFF, layout.capacity, seed & 0xFFFFFFFF, seed >> 32
    return _OF_THE_BLOCK.pack(*own, *layout.tables) + head.basis.places + head.record_end


def pack(head: Head, record: bytes, history: Any, stop: int | None) -> bytes:
    """A block, up to the end of `history`."""
    progress = _PROGRESS.pack(len(history), 0 if stop is None else stop + 1, 0, head.basis.fixed_entries)
    return b"".join((progress, record, head.basis.lists, history.tobytes()))
