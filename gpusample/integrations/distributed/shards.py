"""One rank's columns of a call's arrays, checked; and where every rank's columns lie."""

from __future__ import annotations

from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from ...errors import ParameterError
from ...inputs.calls import draw_call
from ...inputs.matrices import Matrix, read_floats

Shard = dict[str, torch.Tensor]  # [rows, width] under the names of `step`'s arguments. A mask is bool.


def _tensor(matrix: Matrix) -> torch.Tensor:
    if isinstance(matrix.data, torch.Tensor):
        return matrix.data.reshape(matrix.rows, matrix.width)
    if matrix.address is not None:
        raise matrix.refusal("is on a device, where ShardedSampler takes only PyTorch tensors")
    array = np.require(matrix.data, requirements=["C", "W", "A"])
    return torch.from_numpy(array).view(getattr(torch, matrix.dtype))


def _unpacked(words: torch.Tensor) -> torch.Tensor:
    """Mask words as bools."""
    shifts = torch.arange(32, dtype=torch.int32, device=words.device)
    return (words.view(torch.int32)[..., None] >> shifts & 1).flatten(1).bool()


def read_shard(logits: Any, rows: int, mask: Any, unconditional: Any) -> Shard:
    matrix = read_floats("logits", logits)
    width, shard = matrix.width, Shard()
    device = logits.device if isinstance(logits, torch.Tensor) else "cpu"
    for name, given in draw_call(matrix, rows, width, mask, unconditional).inputs.items():
        is_packed = name == "mask" and given.dtype != "bool"
        # One for the whole vocabulary would be read from the wrong column on.
        if given.shape[-1] > width or (is_packed and given.width > -(-width // 32)):
            raise given.refusal(f"must cover only this rank's {width} columns")
        tensor = _tensor(given).to(device)
        shard[name] = (_unpacked(tensor)[:, :width] if is_packed else tensor).expand(rows, width)
    return shard


def spans_of(widths: list[int], vocab_size: int) -> list[slice]:
    """Each rank's columns. Padding is told from a mistake by its purpose, which is an even split."""
    surplus = sum(widths) - vocab_size
    if surplus and not (len(set(widths)) == 1 and 0 < surplus < widths[-1]):
        raise ParameterError(
            "logits",
            f"the ranks' logits are {widths} wide, which does not add up to the vocabulary of {vocab_size}; "
            "only the last of equal shards may end in padding",
        )
    return [slice(start, min(end, vocab_size)) for start, end in pairwise([0, *accumulate(widths)])]
