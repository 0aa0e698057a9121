"""Decoding with banned strings.

The rows share one cache, so it goes back for all when one row does. The others are fed the tokens that they
have, and draw again only once it has caught up with them.
"""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import numpy as np
import torch

from ...sampler import Sampler
from ..banned_strings import BannedStrings, Watcher
from .job import Job
from .rows import ENDING, Rows, no_token
from .transcript import Transcript
from .undoable_cache import UndoableCache

_LOG = logging.getLogger("gpusample")


class _Pass(NamedTuple):
    """What a step needs, kept for as long as a row may come back to it."""

    ids: torch.Tensor
    logits: torch.Tensor
    arguments: dict[str, Any]  # of the model, for the pass after it


def run(job: Job, banned: BannedStrings) -> Any:
    has_padding = len(job.params) == 1 or job.config._pad_token_tensor is not None
    job.check_rewinding("banned_strings", {"a pad_token_id for a batch": has_padding})
    first = _passed(job, job.input_ids, job.model._prefill(job.input_ids, job.config, job.model_kwargs))
    with job.options.sampler(first.logits.shape[1]) as sampler:
        return _Loop(job, banned, sampler, first).run()


def _passed(job: Job, ids: torch.Tensor, outputs: Any) -> _Pass:
    return _Pass(
        ids, outputs.logits[:, -1].to(ids.device, torch.float32, copy=True), job.extended(outputs, 1)
    )


class _Loop:
    def __init__(self, job: Job, banned: BannedStrings, sampler: Sampler, first: _Pass) -> None:
        self._job, self._rows, self._criteria = job, Rows(job, sampler), job.other_criteria()
        self._transcript = Transcript(job, self._rows)
        self._cache = UndoableCache(job.model_kwargs[job.cache_name or ""])
        self._watchers = [Watcher(banned) for _ in job.params]
        self._running = dict(enumerate(self._watchers))
        self._passes, self._step = [first], 0  # the last of the passes is that step's
        self._pad = int(job.config._pad_token_tensor or 0)

    def run(self) -> Any:
        running = self._running
        while running:
            if drawing := [row for row, watcher in running.items() if len(watcher.tokens) == self._step]:
                self._draw(drawing)
            if running:
                self._write(min(self._step + 1, *(each.settled for each in running.values())))
                self._go_to(min(len(each.tokens) for each in running.values()))
        length = max(len(each.tokens) for each in self._watchers)  # a row may have ended ahead of the cache
        self._go_to(max(length - 1, len(self._transcript.steps)))
        self._write(length)
        return self._transcript.output()

    def _go_to(self, step: int) -> None:
        while self._step < step:
            self._forward()
            self._step += 1
        while self._step > step:
            self._cache.undo()
            self._passes.pop()
            self._step -= 1
        del self._passes[: len(self._transcript.steps) - step - 1]
        self._cache.keep_last(len(self._passes) - 1)

    def _tokens_at(self, step: int) -> list[int]:
        return [each.tokens[step] if step < len(each.tokens) else self._pad for each in self._watchers]

    def _ids_after(self) -> torch.Tensor:
        ids = self._passes[-1].ids
        return torch.cat([ids, ids.new_tensor(self._tokens_at(self._step))[:, None]], dim=1)

    def _forward(self) -> None:
        job, ids = self._job, self._ids_after()
        job.model_kwargs = self._passes[-1].arguments
        inputs = job.model.prepare_inputs_for_generation(ids, next_sequence_length=1, **job.model_kwargs)
        with self._cache.one_pass():
            self._passes.append(_passed(job, ids, job.model(**inputs, return_dict=True)))

    def _write(self, steps: int) -> None:
        for step in range(len(self._transcript.steps), steps):
            self._transcript.write(self._tokens_at(step))
            self._transcript.keep_logits(self._passes[step - self._step - 1].logits)

    def _mask(self, drawing: list[int], logits: torch.Tensor) -> Any:
        size = self._job.options.vocab_size or logits.shape[1]
        masks = {row: mask for row in drawing if (mask := self._watchers[row].mask(size)) is not None}
        if not masks:
            return None
        allowed = np.ones((len(logits), size), bool)
        allowed[list(masks)] = list(masks.values())
        return torch.from_numpy(allowed).to(logits.device)

    def _draw(self, drawing: list[int]) -> None:
        """All rows draw, which keeps the results in one shape. Those that were not due take it back."""
        job, rows, step, (ids, logits, _) = self._job, self._rows, self._step, self._passes[-1]
        if job.processors:
            logits = job.processors(ids, logits.clone())
        mask = self._mask(drawing, logits)
        result = rows.sampler.step(logits, rows.sequences, mask=mask)
        rows.record(logits, result, mask=mask)
        rows.move_record(step, drawing)
        drawn = result.numpy()
        tokens = drawn.tolist(strict=False)
        counts = [int(token >= 0) for token in tokens]
        for row in drawing:
            if tokens[row] >= 0:
                counts[row] = self._watchers[row].add(tokens[row])
            elif mask is None or mask[row].all():
                raise no_token([row], tokens)
            else:
                _LOG.warning("row %d ends early: banned_strings leaves it no way to go on", row)
        rows.rewind(counts)

        kept = [row for row in drawing if not counts[row]]
        met = self._criteria(self._ids_after(), rows.scores(step + 1)) if self._criteria and kept else None
        for row in kept:
            is_last = tokens[row] < 0 or drawn.status[row] & ENDING or step + 1 >= job.most_tokens
            if is_last or (met is not None and met[row]):
                del self._running[row]
