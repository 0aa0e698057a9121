"""A job's sequences, and what it returns about each step."""

from __future__ import annotations

import math
from typing import Any, Self

import torch

from ...errors import NoTokenError
from ...params import SamplingParams
from ...result import Status
from ...rules.filters import FILTERS
from ...rules.recipe import recipe_of
from ...rules.running import RUNNING_RULES
from ...sampler import Sampler
from ...sequence import Sequence
from .job import Job

ENDING = int(Status.STOP | Status.LOOP)
_STAGES: tuple[Any, ...] = (*FILTERS.values(), *RUNNING_RULES)
_NO_STAGES = {field.name: field.default for each in _STAGES for field in each.fields} | {
    "stages": (),
    "order": (),
}


def logprob_fields(all_params: list[SamplingParams]) -> tuple[str, ...]:
    """Those of a `Result` that the output gains."""
    chosen = ("id_logprobs",) if any(each.logprob_token_ids for each in all_params) else ()
    if all(each.logprobs is None for each in all_params):
        return chosen
    return ("logprobs", "ranks", "top_ids", "top_logprobs", *chosen)


def _for_scores(sequence: Sequence) -> SamplingParams:
    """As in transformers, a greedy row's scores are those of all its tokens."""
    params = sequence.params.replace(logprobs=None, logprob_token_ids=(), seed=sequence.seed)
    return params if params.temperature or params.dynatemp_range else params.replace(**_NO_STAGES)


def _of_row(given: dict[str, Any], row: int) -> dict[str, Any]:
    return {name: value[row] for name, value in given.items()}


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
            self._scorers = list(map(sampler.add, map(_for_scores, self.sequences), prompts))
        self._running = [row for row, each in enumerate(self._scorers) if recipe_of(each.params).running]
        self._fields = logprob_fields(job.params)
        self._steps: dict[str, list[torch.Tensor]] = {name: [] for name in ("scores", *self._fields)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for sequence in (*self.sequences, *self._scorers):
            sequence.close()

    def scores(self, steps: int | None = None) -> tuple[torch.Tensor, ...] | None:
        return tuple(self._steps["scores"][:steps]) if self._scorers else None

    def record(self, logits: torch.Tensor, result: Any, at: Any = ..., **given: Any) -> None:
        """Notes a step that was `given` a mask or unconditional logits, and does not wait for the device.

        `at` picks the step from a result that has several.
        """
        if self._scorers:
            given = {name: value for name, value in given.items() if value is not None}
            self._steps["scores"].append(self._scored(logits, given))
            self._follow(logits, result.tokens[at], given)
        for name in self._fields:
            self._steps[name].append(getattr(result, name)[at].clone())  # a graph overwrites its result

    def move_record(self, step: int, rows: list[int]) -> None:
        """Where a step was taken once more, these rows of the last record replace those of its first."""
        for records in self._steps.values():
            if len(records) > step + 1:
                records[step][rows] = records.pop()[rows]

    def rewind(self, counts: list[int]) -> None:
        for sequences in (self.sequences, self._scorers):
            if sequences and any(counts):
                self.sampler.rewind(sequences, counts)

    def completed(self, output: Any) -> Any:
        """transformers' output, with what was recorded."""
        if not (self._scorers or self._fields):
            return output
        steps = output.sequences.shape[1] - self._job.input_ids.shape[1]
        output = type(output)(**{**output, "scores": self.scores(steps)})
        for name in self._fields:
            output[name] = torch.stack(self._steps[name], dim=1)[:, :steps]
        return output

    def _follow(self, logits: torch.Tensor, tokens: torch.Tensor, given: dict[str, Any]) -> None:
        """Only a draw moves a running value, so such a scorer draws the same token from the same seed."""
        if self._running:
            tokens = tokens.clone()
        for row in self._running:
            self.sampler.step(logits[row], [self._scorers[row]], **_of_row(given, row))
            tokens[row].fill_(-1)
        self.sampler.accept(self._scorers, tokens)

    def _scored(self, logits: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
        """Their softmax is the distribution drawn from."""
        sampler, scorers = self.sampler, self._scorers
        mask = given.get("mask")
        allowed = logits if mask is None else logits[:, : mask.shape[1]].masked_fill(~mask, -math.inf)
        scores: torch.Tensor = sampler._scores(allowed, scorers, given.get("unconditional"))
        for row, scorer in enumerate(scorers):
            params = scorer.params
            reshaped = params.dynatemp_range or params.stages or params.adaptive_target is not None
            forces = params.forced_ids or params.thinking_budget is not None  # only a real mask stops that
            if reshaped or (forces and mask is not None and not mask[row].all()):
                scores[row] = sampler.probs(logits[row], [scorer], **_of_row(given, row))[0].log()
            elif params.temperature != 1:
                scores[row] /= params.temperature
        scores = torch.nn.functional.pad(scores, (0, logits.shape[1] - scores.shape[1]), value=-math.inf)
        return scores.log_softmax(-1) if self._job.normalises else scores
