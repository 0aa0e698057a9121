"""A model's decoding pass and the sampler's step as one CUDA graph, over a static cache."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import StaticCache
from transformers.cache_utils import StaticLayer

from ...result import Result
from ...sampler import Sampler
from . import capture
from .grouped_attention import grouped_attention
from .job import Job


class DecodeGraph:
    """A replay feeds the last tokens to the model, and draws the next. It holds no reference to the model."""

    logits: torch.Tensor
    result: Result

    def __init__(self, job: Job, length: int, open_sampler: Callable[[int], Sampler]) -> None:
        model, rows = job.model, len(job.params)
        self.length, self.used = length, 0  # places of the cache
        self._tokens, self._positions = torch.zeros((2, rows, 1), dtype=torch.long, device=model.device)
        # Causality hides the places that are not yet filled.
        self._mask = torch.ones((rows, length), dtype=torch.bool, device=model.device)
        # A sliding layer counts in Python, which no replay runs. In a plain one the mask makes the window.
        self._cache: Any = StaticCache(config=model.config, max_cache_len=length)
        self._cache.layers = [StaticLayer(length) for _ in self._cache.layers]
        self.sampler = open_sampler(self._forward(job).shape[1])
        with capture.CAPTURING:
            self.batch = self.sampler.batch(rows, like=job.params, max_history=length + 1)
        try:
            self._replay, size = capture.record(partial(self._step, job), model.device)
        except BaseException:
            self.close()
            raise
        self.size = size + sum(layer.keys.nbytes + layer.values.nbytes for _, layer in self._layers())

    def load(self, cache: Any, mask: Any, last_positions: torch.Tensor) -> None:
        """Goes on from the dynamic cache of a prompt."""
        self._fill(cache, cache.get_seq_length(), slice(None))
        self._mask.fill_(True)
        if mask is not None:
            self._mask[:, : self.used] = mask
        self._positions.copy_(last_positions + 1)

    def take_over(self, full: DecodeGraph) -> None:
        self._fill(full._cache, full.used, slice(full.used))
        self._mask.fill_(True)
        self._mask[:, : full.length] = full._mask
        self._positions.copy_(full._positions)
        self._tokens.copy_(full._tokens)

    def extend(self, cache: Any, steps: int) -> None:
        """Adds to the prompt's dynamic cache what the first `steps` replays wrote."""
        start = cache.get_seq_length()
        for index, layer in self._layers() if steps else ():
            cache.update(
                layer.keys[:, :, start : start + steps], layer.values[:, :, start : start + steps], index
            )

    def feed(self, result: Result) -> None:
        self._tokens.copy_(result.tokens.clamp(min=0)[:, None])

    def replay(self) -> None:
        self._replay()
        self.used += 1

    def close(self) -> None:
        with capture.CAPTURING:
            self.batch.close()

    def _layers(self) -> list[tuple[int, Any]]:
        return [(index, layer) for index, layer in enumerate(self._cache.layers) if layer.is_initialized]

    def _fill(self, source: Any, used: int, part: slice) -> None:
        self.used = used
        self._cache.reset()  # a NaN from an earlier call would get through the mask
        for index, layer in self._layers():
            keys, values = source.layers[index].keys[:, :, part], source.layers[index].values[:, :, part]
            first = used - keys.shape[2]  # a sliding layer has only its window
            layer.keys[:, :, first:used], layer.values[:, :, first:used] = keys, values
            layer.cumulative_length.fill_(used)

    def _forward(self, job: Job) -> torch.Tensor:
        arguments = {name: job.model_kwargs[name] for name in job.model_kwargs.keys() & {"logits_to_keep"}}
        arguments |= {job.cache_name or "": self._cache, "use_cache": True, "next_sequence_length": 1}
        inputs = job.model.prepare_inputs_for_generation(
            self._tokens, attention_mask=self._mask, position_ids=self._positions, **arguments
        )
        with grouped_attention():
            logits: torch.Tensor = job.model(**inputs, return_dict=True).logits[:, -1]
        return logits

    def _step(self, job: Job) -> None:
        self.logits = self._forward(job)
        self.result = self.sampler.step(self.logits, self.batch)
        self.feed(self.result)
        self._positions += 1
