"""A model's head, which pushes a sampler's code and state out of the cache just before each call."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import torch

from . import graphs
from .inputs import Arguments, argument_sets, home
from .workloads import Cell

_Output = TypeVar("_Output")
HIDDEN = 1024  # as in Qwen3-0.6B, whose head has 311 MB


@lru_cache(maxsize=1)
def _weights(vocab: int) -> torch.Tensor:
    return torch.randn(HIDDEN, vocab, dtype=torch.bfloat16, device=home())


def behind_the_head(call: Callable[[Arguments], _Output], cell: Cell) -> Callable[[Arguments], _Output]:
    """The head's own output is noise, so the cell's logits are then written as if it had made them."""
    weights, logits = _weights(cell.vocab), torch.empty_like(argument_sets(cell)[0].logits)
    hidden, noise = weights.new_ones(cell.rows, HIDDEN), weights.new_empty(cell.rows, cell.vocab)

    def both(given: Arguments) -> _Output:
        torch.matmul(hidden, weights, out=noise)
        return call(given._replace(logits=logits.copy_(given.logits)))

    return both


def head_time(cell: Cell) -> float:
    """GPU µs with no sampler."""
    alone = behind_the_head(lambda _: None, cell)
    return graphs.graph_time(alone, argument_sets(cell), graphs.calls_for(cell.rows))
