"""A job's sequences, and what it returns about each step."""

from __future__ import annotations

import math
from typing import Any, Self

import torch

from ...errors import NoTokenError
from ...params import SamplingParams
from ...rules.filters import FILTERS
from ...sampler import Sampler
from .job import Job

_LOGPROB_FIELDS = ("logprobs", "ranks", "top_ids", "top_logprobs")
_NO_FILTERS = {field.name: field.default for each in FILTERS.values() for field in each.fields}


def _for_scores(params: SamplingParams) -> SamplingParams:
    """As in transformers, a greedy row's scores are those of all its tokens."""
    return params.replace(logprobs=None, **{} if params.temperature or params.dynatemp_range else _NO_FILTERS)


def no_token(failed: list[int], tokens: list[int]) -> NoTokenError:
    return NoTokenError(
        f"row {failed[0]} drew no token: every token was masked, banned or NaN", failed, tokens
    )


class Rows:
    def __init__(self, job: Job, sampler: Sampler) -> None:
        self._job, self.sampler, prompts = job, sampler, job.prompts()
        self.sequences = list(map(sampler.add, job.params, prompts))
        # They follow the sequences a token behind, to be asked for the scores.
        self._scorers = []
        if job.returns("scores"):
            self._scorers = list(map(sampler.add, map(_for_scores, job.params), prompts))
        self._steps: dict[str, list[torch.Tensor]] = {name: [] for name in ("scores", *_LOGPROB_FIELDS)}
        self._wants_logprobs = any(each.logprobs is not None for each in job.params)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for sequence in (*self.sequences, *self._scorers):
            sequence.close()

    def scores(self, steps: int | None = None) -> tuple[torch.Tensor, ...] | None:
        return tuple(self._steps["scores"][:steps]) if self._scorers else None

    def record(self, logits: torch.Tensor, result: Any, unconditional: Any = None, at: Any = ...) -> None:
        """Notes one step, without waiting. `at` picks it from a result that has several."""
        if self._scorers:
            self._steps["scores"].append(self._scored(logits, unconditional))
            self.sampler.accept(self._scorers, result.tokens[at])
        for name in _LOGPROB_FIELDS if self._wants_logprobs else ():
            self._steps[name].append(getattr(result, name)[at].clone())  # a graph overwrites its result

    def completed(self, output: Any) -> Any:
        """transformers' output, with what was recorded."""
        if not (self._scorers or self._wants_logprobs):
            return output
        steps = output.sequences.shape[1] - self._job.input_ids.shape[1]
        output = type(output)(**{**output, "scores": self.scores(steps)})
        for name in _LOGPROB_FIELDS if self._wants_logprobs else ():
            output[name] = torch.stack(self._steps[name][:steps], dim=1)
        return output

    def _scored(self, logits: torch.Tensor, unconditional: Any) -> torch.Tensor:
        """Their softmax is the distribution drawn from."""
        sampler, scorers = self.sampler, self._scorers
        scores: torch.Tensor = sampler._scores(logits, scorers, unconditional)
        for row, scorer in enumerate(scorers):
            if scorer.params.dynatemp_range:
                own = None if unconditional is None else unconditional[row]
                scores[row] = sampler.probs(logits[row], [scorer], unconditional=own)[0].log()
            elif scorer.params.temperature != 1:
                scores[row] /= scorer.params.temperature
        scores = torch.nn.functional.pad(scores, (0, logits.shape[1] - scores.shape[1]), value=-math.inf)
        return scores.log_softmax(-1) if self._job.normalises else scores
