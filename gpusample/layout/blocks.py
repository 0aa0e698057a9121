"""A sequence's block of device memory: its layout, and its packing.

    record | lists | history | running values | list of entries | counted bitmap | count table

The host writes up to the running values, which are two words for each place of the history. The recount
kernel builds the rest. The count table is a hash table of (column + 1, count in the window, count among
accepted tokens, bias). The counted bitmap has a bit for each of its entries, and the list names them as
(column, slot).
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import numpy as np

from ..inputs.calls import TokenRange
from ..rules.derivation import derived
from ..rules.recipe import recipe_of
from ..rules.settings import Settings
from .lists import LISTS, lists_of
from .records import OF_THE_BLOCK, OF_THE_LISTS, PROGRESS, RECORD_WORDS, settings_words
from .sizes import bitmap_words, power_of_two, round_up

_PROGRESS, _OF_THE_BLOCK, _OF_THE_LISTS = (
    struct.Struct(f"{len(names)}I") for names in (PROGRESS, OF_THE_BLOCK, OF_THE_LISTS)
)


class Layout(NamedTuple):
    capacity: int  # tokens
    history_at: int
    tables: tuple[int, int, int, int]  # where the list, the bitmap and the table lie, and the bits of a slot
    running_at: int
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
    runs: bool  # it has running values


class Head(NamedTuple):
    """The part of a block that depends on the settings and the vocabulary alone."""

    basis: Basis
    record_end: bytes
    layouts: dict[int, Layout]  # by capacity


def _basis(settings: Settings, vocabulary: TokenRange) -> Basis:
    recipe, parts, places, lists = (
        recipe_of(settings),
        lists_of(settings, vocabulary),
        dict.fromkeys(LISTS, 0),
        b"",
    )
    for name, part in parts.items():
        if len(part):
            places[name] = RECORD_WORDS + len(lists) // 4
            lists += np.array(part, np.uint32).tobytes() + bytes(-len(part) % 4 * 4)
    entries, lengths = len(parts.get("entries", ())) // 2, tuple(map(len, parts.values()))
    words = _OF_THE_LISTS.pack(*places.values(), entries, RECORD_WORDS + len(lists) // 4)
    return Basis(
        vocabulary, words, lists, lengths, entries, recipe.operands["penalty_window"], bool(recipe.running)
    )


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
    running_at = end if basis.runs else 0
    end += 2 * round_up(capacity, 4) * basis.runs
    # Rewound tokens keep their entries until they come to a quarter of the capacity.
    counted = capacity + capacity // 4 if basis.penalty_window else 0
    if entries := round_up(min(counted + basis.fixed_entries, basis.vocabulary.size), 2):
        slots, bitmap_at = power_of_two(entries * 5 // 4 + 2), end + 2 * entries
        counts_at = bitmap_at + bitmap_words(basis.vocabulary.size)
        end, tables = counts_at + 4 * slots, (end, bitmap_at, counts_at, slots.bit_length() - 1)
    return Layout(capacity, history_at, tables, running_at, round_up(end, max(32, power_of_two(end) // 8)))


def layout_of(head: Head, capacity: int) -> Layout:
    return head.layouts.get(capacity) or head.layouts.setdefault(capacity, _lay_out(head.basis, capacity))


def stop_token(settings: Settings, history: Any, prompt_length: int) -> int | None:
    """The token that a history has stopped on."""
    stopped = len(history) > max(prompt_length, 0) and history[-1] in settings.stop_token_ids
    return int(history[-1]) if stopped else None


def pack_record(head: Head, layout: Layout, seed: int, prompt_length: int) -> bytes:
    """The record after its progress: the words that no kernel changes."""
    own = prompt_length & 0xFFFFFFFF, layout.capacity, seed & 0xFFFFFFFF, seed >> 32
    return _OF_THE_BLOCK.pack(*own, *layout.tables, layout.running_at) + head.basis.places + head.record_end


def pack(head: Head, record: bytes, history: Any, stop: int | None) -> bytes:
    """A block, up to the end of `history`."""
    progress = _PROGRESS.pack(len(history), 0 if stop is None else stop + 1, 0, head.basis.fixed_entries)
    return b"".join((progress, record, head.basis.lists, history.tobytes()))
