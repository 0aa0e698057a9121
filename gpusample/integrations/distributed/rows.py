"""Whole rows, as far as one rank knows them: its own columns, and what the others have sent."""

from __future__ import annotations

import math
from typing import Any

import torch

from .ranks import Message
from .shards import Shard

_UNKNOWN = {"logits": -math.inf, "unconditional": 0, "mask": False}


def _index_type(places: int) -> torch.dtype:
    return torch.int32 if places < 2**31 else torch.int64


class Rows:
    """A message holds some rows whole, and single tokens of others. Values travel as they were given."""

    def __init__(self, shard: Shard, spans: list[slice], rank: int) -> None:
        self._spans, self._rank, self.own = spans, rank, spans[rank]
        self._count, self._width = shard["logits"].shape
        self.device = shard["logits"].device
        self.arrays: dict[str, Any] = {}  # tensors, under the names of `step`'s arguments
        for name, given in shard.items():
            self.arrays[name] = whole = given.new_full((self._count, spans[-1].stop), _UNKNOWN[name])
            whole[:, self.own] = given[:, : self.own.stop - self.own.start]

    def nothing(self) -> torch.Tensor:
        """A choice among this rank's tokens, with none chosen yet."""
        return torch.zeros_like(self.arrays["logits"][:, self.own], dtype=torch.bool)

    def first_nans(self) -> torch.Tensor:
        """One NaN is enough to flag a row."""
        nans: torch.Tensor = self.arrays["logits"][:, self.own].isnan()
        return nans & (nans.cumsum(1, dtype=torch.int32) == 1) if nans.any() else nans

    def message(self, chosen: torch.Tensor) -> Message:
        """The chosen tokens. A row goes whole where that is shorter than listing them."""
        index_type, width = _index_type(chosen.numel()), chosen.shape[1]
        token_bytes = sum(array.element_size() for array in self.arrays.values())
        is_whole = chosen.sum(1) * (token_bytes + index_type.itemsize) > width * token_bytes
        (whole,), (rows, columns) = torch.where(is_whole), torch.where(chosen & ~is_whole[:, None])
        parts = [whole.to(index_type), (rows * width + columns).to(index_type)]
        for array in self.arrays.values():
            parts += [array[:, self.own][whole], array[:, self.own][rows, columns]]
        as_bytes = [part.flatten().view(torch.uint8) for part in parts if part.numel()]
        return Message((self._width, len(whole), len(rows)), torch.cat(as_bytes) if as_bytes else None)

    def fill(self, messages: list[Message]) -> None:
        for rank, (span, message) in enumerate(zip(self._spans, messages, strict=True)):
            (_, whole_count, single_count), width = message.numbers, span.stop - span.start
            if rank == self._rank or message.payload is None or not whole_count + single_count:
                continue
            reader, index_type = _Reader(message.payload.to(self.device)), _index_type(self._count * width)
            whole, places = reader.take(index_type, whole_count), reader.take(index_type, single_count)
            for array in self.arrays.values():
                array[:, span][whole] = reader.take(array.dtype, whole_count, width)
                array[:, span][places // width, places % width] = reader.take(array.dtype, single_count)


class _Reader:
    def __init__(self, payload: torch.Tensor) -> None:
        self._rest = payload

    def take(self, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        part = self._rest.new_empty(math.prod(shape) * dtype.itemsize)  # a copy, which is aligned
        part[:], self._rest = self._rest[: len(part)], self._rest[len(part) :]
        return part.view(dtype).reshape(shape)
