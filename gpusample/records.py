"""A sequence's block of device memory: its layout, and its packing.

    record | stop ids | breaker ids | bad words | allowed bitmap | touched bitmap | tally | roster | history

The tally is a hash table of (column + 1, count in the window, count among accepted tokens, bias).
The touched bitmap has a bit for each of its entries, and the roster lists them as (column, slot).
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntFlag, auto
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .calls import Vocabulary
from .chains import LONGEST_CHAIN, chain_of, usual_stages
from .engine.base import Entry
from .features import SEARCHES, features_of, filters_of
from .operands import Operands, active_stages, finite, operands_of
from .params import SamplingParams


class Flag(IntFlag):
    LIVE = auto()  # an idle row's record is all zeros
    GUIDED = auto()
    ROUNDED = auto()
    COMPOUNDS = auto()
    REPETITION_SEES_PROMPT = auto()
    FREQUENCY_SEES_PROMPT = auto()
    SEARCHES = auto()
    RACES = auto()
    NUCLEUS = auto()
    BOUNDED = auto()  # the first filter is top-k, greedy or min-p, and bounds the candidates
    MIN_P_BOUNDS = auto()  # no stage before min-p changes where it cuts, but for the temperature
    MIN_P_AFTER_TEMPERATURE = auto()
    RAW_LOGPROBS = auto()
    PROCESSED_LOGPROBS = auto()


PROGRESS = ("length", "stopped", "rewound", "tallied")  # kernels change these; stopped is the token plus 1
_WORDS = (
    *PROGRESS,
    *("prompt_length", "capacity", "seed_low", "seed_high", "flags", "logprobs"),
    *("first_count", "usual_stages"),
    # Places count from the block's start; 0 is none.
    *("stops_at", "stop_count", "breakers_at", "breaker_count", "words_at", "word_count"),
    *("allowed_at", "touched_at", "tally_at", "tally_bits", "fixed_entries", "roster_at", "history_at"),
)
FIELDS = {name: index for index, name in enumerate((*_WORDS, "mass_scale", *Operands._fields))}
FLOAT_FIELDS = {"mass_scale"} | {
    name for name, kind in Operands.__annotations__.items() if kind is np.float32
}
RECORD_WORDS = 96
CHAIN_AT = RECORD_WORDS - LONGEST_CHAIN
HASH_MULTIPLIER = 0x9E3779B1


class _Head(NamedTuple):
    """The part of a block that depends on the parameters alone."""

    words: Any
    entries: tuple[tuple[int, int], ...]  # that the tally begins with: column, float32 bits of the bias


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def bitmap_words(vocab_size: int) -> int:
    return round_up(vocab_size, 128) // 32


def _bitmap(tokens: Any, vocabulary: Vocabulary) -> Any:
    columns = np.array(tokens, np.int64) - vocabulary.start
    bits = np.zeros(bitmap_words(vocabulary.size) * 32, bool)
    bits[columns[(columns >= 0) & (columns < vocabulary.size)]] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)


def _bad_words(words: Sequence[Sequence[int]]) -> list[int]:
    """Where each word begins and the last one ends, then their tokens."""
    starts = np.cumsum([len(words) + 1, *map(len, words)]).tolist()
    return [*starts, *(token for word in words for token in word)] if words else []


def _first_count(params: SamplingParams) -> int:
    """How many tokens the first filter keeps, if it is one that counts."""
    first = next(iter(filters_of(params)), "")
    return {"first": 1, "top_k": operands_of(params).top_k}.get(first, 0)


def _flags(params: SamplingParams) -> Flag:
    features, stages = features_of(params), active_stages(params)
    min_p_first = filters_of(params)[:1] == ("min_p",) and params.min_keep == 1
    min_p_bounds = min_p_first or (features.race and "min_p" in stages)
    conditions = {
        Flag.GUIDED: params.guidance_scale != 1,
        Flag.ROUNDED: params.round_bf16,
        Flag.COMPOUNDS: params.repetition_compounds,
        Flag.REPETITION_SEES_PROMPT: params.penalize_prompt != "none",
        Flag.FREQUENCY_SEES_PROMPT: params.penalize_prompt == "all",
        Flag.SEARCHES: features.scoring & SEARCHES,
        Flag.RACES: features.race,
        Flag.NUCLEUS: "top_p" in stages,
        Flag.BOUNDED: min_p_first or _first_count(params),
        Flag.MIN_P_BOUNDS: min_p_bounds,
        Flag.MIN_P_AFTER_TEMPERATURE: min_p_bounds and "temperature" in stages[: stages.index("min_p")],
        Flag.RAW_LOGPROBS: "raw" in features.logprob_modes,
        Flag.PROCESSED_LOGPROBS: "processed" in features.logprob_modes,
    }
    return Flag(sum(flag for flag, holds in conditions.items() if holds)) | Flag.LIVE


def _float_bits(value: Any) -> int:
    return int(np.float32(value).view(np.uint32))


@lru_cache(maxsize=256)
def _head(params: SamplingParams, vocabulary: Vocabulary) -> _Head:
    operands = operands_of(params)
    biases = {
        token: bias if bias == -np.inf else finite(bias) for token, bias in (params.logit_bias or {}).items()
    }
    biases = {token: bias for token, bias in biases.items() if bias}
    held = params.stop_token_ids if operands.min_tokens else ()
    entries = {token: 0.0 for token in held if 0 <= token - vocabulary.start < vocabulary.size} | biases
    tallied = entries or operands.penalty_window
    parts = {
        "stops_at": sorted(params.stop_token_ids),
        "breakers_at": sorted(params.dry_breaker_ids),
        "words_at": _bad_words(params.bad_words_ids),
        "allowed_at": _bitmap(params.allowed_token_ids, vocabulary) if params.allowed_token_ids else [],
        "touched_at": _bitmap([*entries], vocabulary) if tallied else [],
    }
    fields = {
        **operands._asdict(),
        "flags": _flags(params),
        "logprobs": params.logprobs or 0,
        "first_count": _first_count(params),
        "usual_stages": usual_stages(params),
        "tallied": len(entries),
        "fixed_entries": len(entries),
        "stop_count": len(params.stop_token_ids),
        "breaker_count": len(params.dry_breaker_ids),
        "word_count": len(params.bad_words_ids),
        "mass_scale": operands.scale if active_stages(params)[:1] == ("temperature",) else 1,
    }
    words = np.zeros(RECORD_WORDS + sum(round_up(len(part), 4) for part in parts.values()), np.uint32)
    at = RECORD_WORDS
    for name, part in parts.items():
        fields[name] = at if len(part) else 0
        words[at : at + len(part)] = part
        at += round_up(len(part), 4)
    for name, value in fields.items():
        words[FIELDS[name]] = _float_bits(value) if name in FLOAT_FIELDS else value
    chain = chain_of(params)
    words[CHAIN_AT : CHAIN_AT + len(chain)] = chain
    return _Head(
        words, tuple((token - vocabulary.start, _float_bits(bias)) for token, bias in entries.items())
    )


class Layout(NamedTuple):
    capacity: int  # tokens
    tally_slots: int
    roster_size: int
    history_at: int
    words: int


def layout_of(entry: Entry, vocabulary: Vocabulary, capacity: int) -> Layout:
    head = _head(entry.params, vocabulary)
    # Rewound tokens keep their entries until they come to a quarter of the capacity.
    counted = capacity + capacity // 4 if operands_of(entry.params).penalty_window else 0
    entries = round_up(min(counted + len(head.entries), vocabulary.size), 2)
    slots = entries and power_of_two(entries * 5 // 4 + 2)
    history_at = len(head.words) + 4 * slots + 2 * entries
    return Layout(capacity, slots, entries, history_at, history_at + round_up(capacity, 4))


def _insert(tally: Any, roster: Any, entries: tuple[tuple[int, int], ...]) -> None:
    shift = 33 - len(tally).bit_length()
    for index, (column, bits) in enumerate(entries):
        slot = (column * HASH_MULTIPLIER & 0xFFFFFFFF) >> shift
        while tally[slot, 0]:
            slot = (slot + 1) % len(tally)
        tally[slot] = column + 1, 0, 0, bits
        roster[2 * index : 2 * index + 2] = column, slot


def pack(entry: Entry, vocabulary: Vocabulary, layout: Layout, history: Any) -> Any:
    """A block, up to the end of `history`. The push kernel's recount fills in the counts and `stopped`."""
    head = _head(entry.params, vocabulary)
    words = np.zeros(layout.history_at + len(history), np.uint32)
    words[: len(head.words)] = head.words
    words[layout.history_at :] = history
    roster_at = layout.history_at - 2 * layout.roster_size
    _insert(words[len(head.words) : roster_at].reshape(-1, 4), words[roster_at:], head.entries)
    for name, value in (
        ("length", len(history)),
        ("prompt_length", entry.prompt_length & 0xFFFFFFFF),
        ("capacity", layout.capacity),
        ("seed_low", entry.seed & 0xFFFFFFFF),
        ("seed_high", entry.seed >> 32),
        ("tally_at", len(head.words)),
        ("tally_bits", layout.tally_slots.bit_length() - 1 if layout.tally_slots else 0),
        ("roster_at", roster_at),
        ("history_at", layout.history_at),
    ):
        words[FIELDS[name]] = value
    return words
