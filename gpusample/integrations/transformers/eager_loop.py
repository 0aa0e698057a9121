"""transformers' own greedy loop, with a last processor that leaves it the token that gpusample drew."""

from __future__ import annotations

import copy
from contextlib import ExitStack
from typing import Any

import torch
from transformers import LogitsProcessorList, StoppingCriteriaList

from ...result import Result
from .job import Job
from .rows import ENDING, Rows, no_token


class _Steps(StoppingCriteriaList):
    """The job's stopping criteria, which also end a row at its own stop tokens, or in a loop."""

    rows: Rows
    _result: Result

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        super().__init__(job.criteria)
        self._job, self._cleanup = job, cleanup
        self._ended = torch.zeros(len(job.params), dtype=torch.bool, device=job.input_ids.device)

    def draw(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        job = self._job
        if not hasattr(self, "rows"):  # only now is the width known
            self.rows = Rows(job, self._cleanup.enter_context(job.options.sampler(scores.shape[1])))
        unconditional = job.guide and job.guide.get_unconditional_logits(input_ids)[:, -1].to(scores)
        self._result = result = self.rows.sampler.step(
            scores, self.rows.sequences, unconditional=unconditional
        )
        self.rows.record(scores, result, unconditional=unconditional)
        return torch.zeros_like(scores).scatter_(1, result.tokens.long().clamp_(min=0)[:, None], 1.0)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        drawn = self._result.numpy()
        tokens = drawn.tolist(strict=False)
        if failed := [row for row, token in enumerate(tokens) if token < 0 and not self._ended[row]]:
            raise no_token(failed, tokens)
        self._ended |= self._job.criteria(input_ids, self.rows.scores(), **kwargs)
        if (drawn.status & ENDING).any():
            self._ended |= (self._result.status & ENDING) != 0
        return self._ended


def run(job: Job) -> Any:
    config = copy.copy(job.config)
    config.output_scores = False
    with ExitStack() as cleanup:
        steps = _Steps(job, cleanup)
        output = job.model._sample(
            job.input_ids,
            logits_processor=LogitsProcessorList([*job.processors, steps.draw]),
            stopping_criteria=steps,
            generation_config=config,
            synced_gpus=job.synced_gpus,
            streamer=job.streamer,
            **job.model_kwargs,
        )
        return steps.rows.completed(output)
