"""The host's side of a loop that calls the model itself: padding, streaming, stopping and the output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ...result import Status
from .job import Job
from .rows import Rows, no_token


class Transcript:
    def __init__(self, job: Job, rows: Rows) -> None:
        self._job, self._rows, self._most = job, rows, job.most_tokens
        self.steps: list[list[int]] = []
        self.logits: list[torch.Tensor] | None = [] if job.returns("logits") else None
        self._ids = job.input_ids
        self._ended = [False] * len(job.params)
        pads = any(hasattr(each, "eos_token_id") for each in job.criteria)  # as in transformers
        self._pad = int(job.config._pad_token_tensor) if pads else None
        self._criteria = job.other_criteria()

    def ids(self) -> Any:
        """The prompts, and every token so far."""
        if new := self.steps[self._ids.shape[1] - self._job.input_ids.shape[1] :]:
            self._ids = torch.cat([self._ids, self._ids.new_tensor(new).T], dim=1)
        return self._ids

    def keep_logits(self, logits: torch.Tensor) -> None:
        if self.logits is not None:
            self.logits.append(logits.to(self._ids.device, torch.float32, copy=True))

    def write(self, tokens: list[int]) -> None:
        self.steps.append(tokens)
        if self._job.streamer is not None:
            self._job.streamer.put(torch.tensor(tokens, device="cpu"))

    def add(self, drawn: list[int], status: Sequence[int] = ()) -> bool:
        """Takes a step's tokens, and their status if a row may loop. True if that was the last step."""
        job, ended = self._job, self._ended
        if failed := [row for row, token in enumerate(drawn) if token < 0 and not ended[row]]:
            raise no_token(failed, drawn)
        tokens = [
            self._pad if ended[row] and self._pad is not None else max(token, 0)
            for row, token in enumerate(drawn)
        ]
        self.write(tokens)
        met = (
            self._criteria(self.ids(), self._rows.scores(len(self.steps))).tolist() if self._criteria else ()
        )
        for row, token in enumerate(drawn):
            ended[row] = ended[row] or token in job.params[row].stop_token_ids or bool(met and met[row])
        for row, flags in enumerate(status):
            ended[row] = ended[row] or bool(flags & Status.LOOP)
        return all(ended) or len(self.steps) >= self._most

    def output(self) -> Any:
        job = self._job
        if job.streamer is not None:
            job.streamer.end()
        if not job.config.return_dict_in_generate:
            return self.ids()
        kind: Any = (
            GenerateEncoderDecoderOutput if job.model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
        )
        logits = None if self.logits is None else tuple(self.logits[: len(self.steps)])
        cache = {name: job.model_kwargs[name]} if (name := job.cache_name) else {}
        return self._rows.completed(kind(sequences=self.ids(), logits=logits, **cache))
