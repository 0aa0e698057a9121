"""Finds where a backend's answers leave the reference's, or the golden tokens."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .trial import Record

GOLDEN_FILE = Path(__file__).with_name("golden.json")


class Difference(NamedTuple):
    call: str
    params: str
    place: str
    got: str
    expected: str

    def __str__(self) -> str:
        return f"{self.call}: {self.place} is {self.got}, not {self.expected}\nwith {self.params}"


@cache
def golden_tokens() -> dict[str, list[list[int]]]:
    """For each case, the tokens of each call that draws."""
    tokens: dict[str, list[list[int]]] = json.loads(GOLDEN_FILE.read_text())
    return tokens


def tokens_of(records: list[Record]) -> list[list[int]]:
    return [record.fields["tokens"].ravel().tolist() for record in records if "tokens" in record.fields]


def _shown(value: Any) -> str:
    return f"{value!s} (0x{value.view(np.uint32):08x})" if value.dtype == np.float32 else str(value)


def _compare(number: int, record: Record, field: str, expected: Any, source: str) -> Difference | None:
    call, got = f"call {number}, {record.call}", record.fields.get(field)
    if got is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        found = "missing" if got is None else f"{got.dtype} {list(got.shape)}"
        return Difference(call, "every row", field, found, f"{expected.dtype} {list(expected.shape)}")
    unequal = np.argwhere(got.view(np.uint32) != expected.view(np.uint32))
    if not len(unequal):
        return None
    index = tuple(unequal[0].tolist())
    place = f"{field}{list(index)} (first of {len(unequal)})"
    params = repr(record.params[index[0]])
    params = params if len(params) < 600 else f"{params[:400]} ... {params[-200:]}"
    return Difference(call, params, place, _shown(got[index]), f"{source} {_shown(expected[index])}")


def first_difference(records: list[Record], reference: list[Record]) -> Difference | None:
    """Bit for bit. What follows the first difference often only follows from it."""
    for number, (record, wanted) in enumerate(zip(records, reference, strict=True)):
        for field, expected in wanted.fields.items():
            if difference := _compare(number, record, field, expected, "the reference's"):
                return difference
    return None


def golden_difference(name: str, records: list[Record]) -> Difference | None:
    draws = [(number, record) for number, record in enumerate(records) if "tokens" in record.fields]
    for (number, record), tokens in zip(draws, golden_tokens()[name], strict=True):
        expected = np.array(tokens, np.int32).reshape(-1, *record.fields["tokens"].shape[1:])
        if difference := _compare(number, record, "tokens", expected, "the golden"):
            return difference
    return None
