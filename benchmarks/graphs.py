"""GPU time by CUDA graphs and events."""

from __future__ import annotations

import contextlib
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

_cuda: Any = torch.cuda  # its streams, events and graphs are untyped
_MILLISECONDS = 6.0  # spent on the replays of one graph
_failed_graphs: list[Any] = []  # PyTorch can abort when it destroys a half-captured graph


def calls_for(rows: int) -> int:
    """Calls in one graph: enough for small batches to meet every real row, and to hide the graph's launch."""
    return 64 if rows == 1 else 16 if rows <= 8 else 8


class _Recorder:
    """A stream and a memory pool for all captures. `torch.cuda.graph` would free the pool each time."""

    def __init__(self) -> None:
        self.stream, self.pool = _cuda.Stream(), _cuda.graph_pool_handle()
        # A pool lives while a graph uses it. This capture also resets PyTorch's generator after a failed one.
        self._anchor = _cuda.CUDAGraph()
        with _cuda.stream(self.stream):
            self._anchor.capture_begin(pool=self.pool, capture_error_mode="relaxed")
            self._word = torch.zeros(1, device=self.stream.device)
            self._anchor.capture_end()


@cache
def _recorder() -> _Recorder:
    return _Recorder()


@contextlib.contextmanager
def capture_stream() -> Iterator[None]:
    """Warm-up, capture and replay all go inside this, since libraries keep their workspaces by stream."""
    _cuda.synchronize()
    with _cuda.stream(_recorder().stream):
        yield
    _cuda.synchronize()


def capture(call: Callable[[_Input], _Output], sets: Sequence[_Input], calls: int) -> tuple[Any, _Output]:
    """A graph of calls over the sets in turn, and what the last one returned."""
    graph = _cuda.CUDAGraph()
    _cuda.synchronize()
    gc.disable()  # a finaliser that frees device memory would spoil the capture
    try:
        graph.capture_begin(pool=_recorder().pool, capture_error_mode="relaxed")
        for given in itertools.islice(itertools.cycle(sets), calls):
            last = call(given)
        graph.capture_end()
    except Exception:
        _abandon(graph)
        raise
    finally:
        gc.enable()
    return graph, last


def _abandon(graph: Any) -> None:
    """Leaves capture mode, and starts afresh, so that the next cell is not harmed."""
    recorder = _recorder()
    _failed_graphs.append((graph, recorder))
    with contextlib.suppress(RuntimeError):
        graph.capture_end()
    with contextlib.suppress(RuntimeError, AttributeError):  # a failed capture_end skips this
        torch._C._cuda_endAllocateToPool(recorder.stream.device.index, recorder.pool)
    _recorder.cache_clear()


def replay_time(graph: Any, calls: int, before: Callable[[], None] = lambda: None) -> float:
    """Median µs per call. `before` is queued ahead of each replay, outside the events."""

    def replay(count: int) -> list[float]:
        events = [[_cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in events:
            before()
            start.record()
            graph.replay()
            end.record()
        _cuda.synchronize()
        return [start.elapsed_time(end) for start, end in events]

    (first,) = replay(1)
    return statistics.median(replay(max(3, min(15, int(_MILLISECONDS / first))))) * 1e3 / calls


def graph_time(call: Callable[[_Input], object], sets: Sequence[_Input], calls: int) -> float:
    """Median GPU µs of a call without state."""
    with capture_stream():
        call(sets[0])
        graph, _ = capture(call, sets, calls)
        return replay_time(graph, calls)
