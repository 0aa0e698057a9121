"""Timings on CUDA, in µs. For tuning: `time_ours_cuda("chat", 64, "bfloat16")`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from . import graphs
from .head import behind_the_head, head_time
from .inputs import argument_sets, home, logit_sets
from .rig import Rig, step_wall_time, wall_time
from .workloads import VOCABULARY, Cell

_FLOORS = r"""
extern "C" __global__ void nothing() {}

// 256 threads, four 16-byte loads each. The unlikely store keeps the loads alive.
extern "C" __global__ void read_once(const uint4* quads, unsigned count, unsigned* sink) {
    unsigned folded = 0;
#pragma unroll
    for (unsigned load = 0; load < 4; load++) {
        uint4 quad = quads[min(blockIdx.x * 1024 + load * 256 + threadIdx.x, count - 1)];
        folded += quad.x + quad.y + quad.z + quad.w;
    }
    if (folded == 0x9e3779b9u) *sink = folded;
}
"""


def time_ours_cuda(
    workload: str, rows: int, dtype: str = "float32", inputs: str = "real", vocab: int = VOCABULARY
) -> float:
    return _time_calls(Cell(workload, rows, dtype, inputs, vocab), lambda call, _: call)


def added_by_ours(cell: Cell) -> float:
    return _time_calls(cell, behind_the_head) - head_time(cell)


def _time_calls(cell: Cell, wrap: Callable[[Any, Cell], Any]) -> float:
    """GPU time of one call, history push included. The tokens are checked before and after."""
    sets, calls = argument_sets(cell), graphs.calls_for(cell.logit_rows)
    # Counts on the device are clamped, so this returns to the prompt with no wait between replays.
    everything = torch.full((cell.rows,), calls * (cell.spec.drafts + 1), dtype=torch.int32, device=home())
    with graphs.capture_stream(), Rig(cell, "cuda") as rig:
        rig.pin(calls)
        call = wrap(rig.call, cell)
        call(sets[0]).tolist()
        rig.check(calls=1)
        graph, last = graphs.capture(call, sets, calls)
        time = graphs.replay_time(graph, calls, before=lambda: rig.rewind(everything))
        last.tolist()  # raises if a row is FULL
        rig.check(calls)
    return time


def wall_ours_cuda(
    workload: str, rows: int, dtype: str = "float32", inputs: str = "real", vocab: int = VOCABULARY
) -> float:
    cell = Cell(workload, rows, dtype, inputs, vocab)
    return step_wall_time(cell, "cuda", argument_sets(cell))


@cache
def _kernel(name: str) -> Any:
    import cupy

    return cupy.RawKernel(_FLOORS, name)


def _launch(name: str, blocks: int, threads: int, *arguments: Any) -> None:
    import cupy

    with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
        _kernel(name)((blocks,), (threads,), arguments)


def time_one_read(rows: int, dtype: str = "float32", vocab: int = VOCABULARY) -> float:
    """The limit: a kernel that only reads the logits, over the same rotation."""
    sets = logit_sets(rows, dtype, "real", vocab)
    quads, sink = sets[0].nbytes // 16, torch.zeros(1, dtype=torch.int32, device=home())

    def read(logits: torch.Tensor) -> None:
        arguments = np.uint64(logits.data_ptr()), np.uint32(quads), np.uint64(sink.data_ptr())
        _launch("read_once", math.ceil(quads / 1024), 256, *arguments)

    return graphs.graph_time(read, sets, graphs.calls_for(rows))


def time_empty_launch() -> float:
    return graphs.graph_time(lambda _: _launch("nothing", 1, 32), [None], graphs.calls_for(1))


def wall_empty_launch() -> float:
    """One PyTorch launch, and the read of its one word."""
    return wall_time(lambda word: word.add_(1).item(), [torch.zeros(1, dtype=torch.int32, device=home())])
