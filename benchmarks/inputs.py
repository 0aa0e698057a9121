"""Logits, masks, drafts and histories. A row's values depend on its index only, never on the batch size."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from .workloads import Cell

REAL_ROWS = Path(__file__).parent.parent / "tests" / "data" / "smollm2_logits.npy"
_BLOCK = 64  # as many as there are real rows
_BEYOND_CACHE = 512  # rows that larger batches rotate over


class Arguments(NamedTuple):
    """The arrays of one call."""

    logits: Any
    mask: Any = None
    drafts: Any = None
    draft_probs: Any = None
    parents: Any = None


def home() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


@cache
def _real_rows() -> tuple[torch.Tensor, torch.Tensor]:
    """The rows, and the lowest 90% of each."""
    rows = torch.from_numpy(np.load(REAL_ROWS)).to(home()).float()
    return rows, rows.sort(dim=1).values[:, : rows.shape[1] * 9 // 10]


@lru_cache(maxsize=32)
def _block(inputs: str, vocab: int, index: int) -> torch.Tensor:
    if inputs == "equal":
        return torch.ones(_BLOCK, vocab, device=home())
    generator = torch.Generator(home()).manual_seed(index)
    noise = torch.randn(_BLOCK, vocab, generator=generator, device=home())
    if inputs == "normal":
        return noise * 2
    rows, lowest = _real_rows()
    shape = (_BLOCK, max(0, vocab - rows.shape[1]))
    picks = torch.randint(lowest.shape[1], shape, generator=generator, device=home())
    widened = torch.cat([rows[:, :vocab], lowest.gather(1, picks)], dim=1)
    # Rolled, so that a sequence meets another real row in each set.
    return (widened + 0.003 * noise).roll(7 * index, dims=0)


@lru_cache(maxsize=2)
def logit_sets(rows: int, dtype: str, inputs: str, vocab: int) -> list[torch.Tensor]:
    """The [rows, vocab] tensors that calls rotate over, each in an allocation of its own."""
    count = math.ceil((_BLOCK if rows <= 8 else _BEYOND_CACHE) / rows)
    pool = torch.cat([_block(inputs, vocab, index) for index in range(math.ceil(count * rows / _BLOCK))])
    return [part.to(getattr(torch, dtype), copy=True) for part in torch.split(pool, rows)[:count]]


@lru_cache(maxsize=4)
def _masks(rows: int, vocab: int) -> torch.Tensor:
    """Words that allow 7 tokens in 8."""
    thirds = np.random.default_rng(0).integers(2**32, size=(rows, 3, math.ceil(vocab / 32)), dtype=np.uint32)
    return torch.from_numpy(np.bitwise_or.reduce(thirds, axis=1).view(np.int32)).to(home())


def argument_sets(cell: Cell) -> list[Arguments]:
    sets = logit_sets(cell.logit_rows, cell.dtype, cell.inputs, cell.vocab)
    if cell.spec.drafts:
        return [_with_drafts(logits.view(cell.rows, -1, cell.vocab), cell.spec.tree) for logits in sets]
    mask = _masks(cell.rows, cell.vocab) if cell.spec.masked else None
    return [Arguments(logits, mask) for logits in sets]


def _with_drafts(logits: torch.Tensor, tree: bool) -> Arguments:
    drafted = logits[:, :-1].float()
    drafts = drafted.argmax(-1).int()
    if not tree:
        return Arguments(logits, drafts=drafts, draft_probs=drafted.softmax(-1))
    parents = torch.arange(drafts.shape[1], device=drafts.device) // 2 - 1
    return Arguments(logits, drafts=drafts[:, parents + 1], parents=parents.repeat(len(logits), 1))


@cache
def history(length: int, vocab: int, row: int) -> Any:
    """Ids under Zipf's law, where every 64 tokens end by repeating an earlier phrase of 3 to 12."""
    generator = np.random.default_rng(row)
    tokens = (vocab ** generator.random(length)).astype(np.int32) - 1
    ends = np.arange(64, length + 1, 64)
    sizes, sources = generator.integers(3, 13, len(ends)), generator.integers(0, ends - 24)
    for end, size, source in zip(ends.tolist(), sizes.tolist(), sources.tolist(), strict=True):
        tokens[end - size : end] = tokens[source : source + size]
    return tokens
