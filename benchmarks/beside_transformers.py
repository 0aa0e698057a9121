"""The CPU backend beside transformers' processors."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch

import gpusample as gs

from .inputs import Arguments, argument_sets
from .rig import step_wall_time, wall_time
from .workloads import Cell


@contextlib.contextmanager
def one_core() -> Iterator[None]:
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
    with one_core():
        return step_wall_time(cell, "cpu", sets)


def _processors(params: gs.SamplingParams) -> Iterator[Any]:
    transformers = import_module("transformers")
    if params.logit_bias:
        biases = {(token,): bias for token, bias in params.logit_bias.items()}
        yield transformers.SequenceBiasLogitsProcessor(biases)
    if params.repetition_penalty != 1:
        yield transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty)
    if params.bad_words_ids:
        yield transformers.NoBadWordsLogitsProcessor(list(map(list, params.bad_words_ids)))
    if params.temperature not in (0, 1):
        yield transformers.TemperatureLogitsWarper(params.temperature)
    if params.top_k:
        yield transformers.TopKLogitsWarper(params.top_k)
    if params.top_p < 1:
        yield transformers.TopPLogitsWarper(params.top_p)
    if params.min_p:
        yield transformers.MinPLogitsWarper(params.min_p)
    if params.typical_p < 1:
        yield transformers.TypicalLogitsWarper(params.typical_p)


def transformers_draw(params: gs.SamplingParams, prompt: Any = ()) -> Callable[[torch.Tensor], list[int]]:
    """From one row of logits to its token, as in `generate`."""
    processors, ids = list(_processors(params)), torch.tensor(prompt, dtype=torch.long)[None]

    def draw(logits: torch.Tensor) -> list[int]:
        scores = logits.float()
        for processor in processors:
            scores = processor(ids, scores)
        return (
            torch.multinomial(scores.softmax(-1), 1)[0] if params.temperature else scores.argmax(-1)
        ).tolist()

    return draw


def wall_transformers_cpu(cell: Cell) -> float:
    draw, sets = transformers_draw(cell.spec.params[0]), _host_sets(cell)
    with one_core():
        return wall_time(lambda given: draw(given.logits), sets)
