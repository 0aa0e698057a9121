"""The CPU backend beside transformers' processors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from importlib import import_module

import torch

from .inputs import Arguments, argument_sets
from .rig import step_wall_time, wall_time
from .workloads import Cell


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    threads, cores = torch.get_num_threads(), os.sched_getaffinity(0)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(threads)


def _host_sets(cell: Cell) -> list[Arguments]:
    return [Arguments(arguments.logits.cpu()) for arguments in argument_sets(cell)[::8]]


def wall_ours_cpu(cell: Cell) -> float:
    sets = _host_sets(cell)
    with _one_core():
        return step_wall_time(cell, "cpu", sets)


def wall_transformers_cpu(cell: Cell) -> float:
    transformers, params = import_module("transformers"), cell.spec.params[0]
    stages = [transformers.TemperatureLogitsWarper(params.temperature)]
    stages += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k else []
    stages += [transformers.TopPLogitsWarper(params.top_p)]

    def draw(given: Arguments) -> object:
        scores = given.logits.float()
        for stage in stages:
            scores = stage(None, scores)
        return torch.multinomial(scores.softmax(-1), 1).tolist()

    sets = _host_sets(cell)
    with _one_core():
        return wall_time(draw, sets)
