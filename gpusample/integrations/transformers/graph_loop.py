"""Decoding by replays of a CUDA graph, with the host a step behind."""

from __future__ import annotations

from itertools import chain
from typing import Any

from . import capture, obstacles
from .capture import NoGraphError
from .decode_graph import DecodeGraph
from .job import Job
from .kept_graphs import KeptGraphs, graphs_of
from .rows import Rows
from .transcript import Transcript

_FIRST_ROOM = 128  # tokens. A reply is mostly far shorter than its limit, and unused places slow every step.


def _prompt_places(job: Job) -> int:
    """A cache that the caller brings may hold tokens ahead of those given."""
    arguments = job.model_kwargs
    given = (arguments.get(name) for name in ("attention_mask", "inputs_embeds", "position_ids"))
    return int(max(job.input_ids.shape[1], *(each.shape[1] for each in given if each is not None)))


def run(job: Job) -> Any:
    for reason in chain(
        obstacles.of_the_device(job), obstacles.of_the_call(job), obstacles.of_the_model(job)
    ):
        raise NoGraphError(reason)
    kept = graphs_of(job.model)
    if not kept.lock.acquire(blocking=False):
        raise NoGraphError("another call is using the model's graphs")
    try:
        kept.refresh(job)
        graph = kept.first(job, _prompt_places(job) + min(job.most_tokens - 1, _FIRST_ROOM))
        with Rows(job, graph.sampler) as rows:
            return _Loop(job, kept, graph, rows).run()
    finally:
        kept.lock.release()


class _Loop:
    def __init__(self, job: Job, kept: KeptGraphs, graph: DecodeGraph, rows: Rows) -> None:
        self._job, self._kept, self._graph, self._rows = job, kept, graph, rows
        self._transcript = Transcript(job, rows)
        self._may_loop = any(each.loop_max_period for each in job.params)
        self._cache_name = job.cache_name or ""
        self._cache = job.model_kwargs[self._cache_name]
        self._cache_is_seen = job.config.return_dict_in_generate or hasattr(self._cache, "_is_user_defined")

    def run(self) -> Any:
        transcript = self._transcript
        try:
            self._seat(self._rows.sequences)
            pending = self._prompt_step()
            for _ in range(self._job.most_tokens - 1):
                arriving, pending = pending, self._step()
                if transcript.add(*(each() for each in arriving)):
                    break
            else:
                transcript.add(*(each() for each in pending))
            if self._cache_is_seen:
                self._graph.extend(self._cache, len(transcript.steps) - 1)
        finally:
            self._seat([])
            self._kept.trim(self._job)
        return transcript.output()

    def _seat(self, sequences: list[Any]) -> None:
        with capture.CAPTURING:
            self._graph.batch.assign(sequences)

    def _prompt_step(self) -> Any:
        job, graph, arguments = self._job, self._graph, self._job.model_kwargs
        logits = job.model._prefill(job.input_ids, job.config, arguments).logits[:, -1]
        result = graph.sampler.step(logits, graph.batch)
        arriving = self._noted(logits, result)
        graph.load(self._cache, arguments.get("attention_mask"), arguments["position_ids"][:, -1:])
        graph.feed(result)
        if not self._cache_is_seen:
            self._cache.layers.clear()  # transformers holds on to it until the call ends
        return arriving

    def _step(self) -> Any:
        full = self._graph
        if full.used == full.length:
            longer = self._kept.get(self._job, full.length + 1)
            longer.take_over(full)
            self._seat([])
            self._graph = longer
            self._seat(self._rows.sequences)
        self._graph.replay()
        return self._noted(self._graph.logits, self._graph.result)

    def _noted(self, logits: Any, result: Any) -> Any:
        arriving = [capture.download(result.tokens)]
        if self._may_loop:
            arriving.append(capture.download(result.status))
        self._rows.record(logits, result)
        self._transcript.keep_logits(logits)
        return arriving
