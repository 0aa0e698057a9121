"""Takes passes of one token back from a dynamic cache."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class UndoableCache:
    """A sliding layer's own `crop` goes back only once, so what leaves its window is kept here."""

    def __init__(self, cache: Any) -> None:
        layers = getattr(cache, "self_attention_cache", cache).layers
        self._layers = [layer for layer in layers if layer.is_initialized]
        self._sliding = [layer for layer in self._layers if layer.is_sliding]
        self._fallen: list[list[list[torch.Tensor]]] = []  # for each pass and sliding layer: keys and values

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        before = [(layer.keys, layer.values) for layer in self._sliding]
        yield
        self._fallen.append(
            [
                [old[:, :, : old.shape[2] + 1 - layer.keys.shape[2]].clone() for old in pair]
                for layer, pair in zip(self._sliding, before, strict=True)
            ]
        )

    def undo(self) -> None:
        for layer in self._layers:
            layer.keys, layer.values = layer.keys[:, :, :-1], layer.values[:, :, :-1]
        for layer, (keys, values) in zip(self._sliding, self._fallen.pop(), strict=True):
            layer.keys, layer.values = torch.cat([keys, layer.keys], 2), torch.cat([values, layer.values], 2)
            layer.cumulative_length -= 1

    def keep_last(self, passes: int) -> None:
        """No more than so many will be undone."""
        del self._fallen[: len(self._fallen) - passes]
