"""The graphs that a model keeps between calls."""

from __future__ import annotations

import logging
import threading
import weakref
from typing import Any

import torch

from ...errors import ParameterError
from ...layout.needs import merged, needs_of
from ...layout.sizes import power_of_two, round_up
from ...sampler import Sampler
from . import capture
from .capture import NoGraphError
from .decode_graph import DecodeGraph
from .job import Job

MOST_GRAPHS = 16
SHARE_OF_MEMORY = 1 / 8
SHORTEST_CACHE = 256
_DOUBLING_UP_TO = 2048  # beyond it, unused places cost more than another capture

_PLAIN = (bool, int, float, str, type(None))
_KEPT: weakref.WeakKeyDictionary[Any, KeptGraphs] = weakref.WeakKeyDictionary()


def cache_length(places: int) -> int:
    doubled = power_of_two(max(places, SHORTEST_CACHE))
    return doubled if doubled <= _DOUBLING_UP_TO else round_up(places, doubled // 4)


def _state_of(job: Job) -> list[Any]:
    """What a graph rests on: where the weights lie, and switches such as an adapter's."""
    model = job.model
    state: list[Any] = [job.options.vocab_size, job.options.plan, model.config._attn_implementation]
    state += torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    for module in model.modules():
        state.append(type(module))
        for name, value in vars(module).items():
            if type(value) in _PLAIN:
                state.append(value)
            elif name in ("_parameters", "_buffers"):
                state += [
                    (each.data_ptr(), each.dtype, each.shape) for each in value.values() if each is not None
                ]
            elif name == "forward":
                state.append(id(value))
            elif value.__class__ in (list, dict, set) and value:
                members = value.items() if isinstance(value, dict) else enumerate(value)
                state += [pair for pair in members if type(pair[1]) in _PLAIN]
    return state


class KeptGraphs:
    """One call uses them at a time, under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._state: list[Any] = []
        self._graphs: dict[Any, DecodeGraph] = {}  # the one used last is last
        self._sampler: Sampler | None = None
        self._failure: str | None = None

    def refresh(self, job: Job) -> None:
        if (state := _state_of(job)) != self._state:
            self._forget()
            self._state = state
        if self._failure:
            raise NoGraphError(self._failure)

    def first(self, job: Job, places: int) -> DecodeGraph:
        """`get`, for a job that can still take another loop."""
        try:
            return self.get(job, places)
        except ParameterError:
            raise
        except Exception as error:  # a model's own code can raise anything
            cause = str(error).strip().partition("\n")[0]
            reason = f"{type(job.model).__name__} cannot be captured: {cause}"
            self._forget()
            self._failure = None if isinstance(error, torch.cuda.OutOfMemoryError) else reason
            raise NoGraphError(reason, logging.WARNING) from error

    def get(self, job: Job, places: int) -> DecodeGraph:
        length = cache_length(places)
        key = len(job.params), length, merged(frozenset(map(needs_of, job.params)))
        graph = self._graphs.pop(key, None)
        if graph is None:
            self.trim(job, spare_last=True)
            with torch.inference_mode(False), torch.no_grad():  # a later call may be outside that mode
                graph = DecodeGraph(job, length, lambda width: self._open_sampler(job, width))
        self._graphs[key] = graph
        return graph

    def trim(self, job: Job, spare_last: bool = False) -> None:
        """Drops those that were used longest ago, until the rest are within the bounds."""
        allowed, graphs = SHARE_OF_MEMORY * capture.device_bytes(job.model.device), self._graphs
        while len(graphs) > spare_last and (len(graphs) > MOST_GRAPHS or self.size > allowed):
            graphs.pop(next(iter(graphs))).close()

    @property
    def size(self) -> int:
        """In bytes."""
        own = self._sampler.memory().total if self._sampler else 0
        return own + sum(graph.size for graph in self._graphs.values())

    def _open_sampler(self, job: Job, width: int) -> Sampler:
        if self._sampler is None:
            options = job.options
            self._sampler = Sampler(
                options.vocab_size or width, backend=str(job.model.device), plan=options.plan
            )
        return self._sampler

    def _forget(self) -> None:
        self._graphs, self._sampler, self._failure = {}, None, None


def graphs_of(model: Any) -> KeptGraphs:
    return _KEPT.setdefault(model, KeptGraphs())


def forget_graphs(model: Any) -> None:
    """Also those of a model inside a wrapper."""
    for module in model.modules():
        _KEPT.pop(module, None)
