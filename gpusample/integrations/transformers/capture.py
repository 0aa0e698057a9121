"""Records PyTorch code into a CUDA graph, or says why that cannot be."""

from __future__ import annotations

import gc
import logging
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# A wait for the whole device, as when a batch gets other members, would break another thread's capture.
CAPTURING = threading.RLock()
_WARM_UPS = 2  # the first allocates, so only the second runs as every later one does
_cuda: Any = torch.cuda
_anchors: dict[torch.device, Any] = {}  # a graph that keeps its pool of memory alive


class NoGraphError(Exception):
    """Raised before a job has changed anything, so that another loop can take it."""

    def __init__(self, reason: str, level: int = logging.INFO) -> None:
        super().__init__(reason)
        self.level = level


class Recorded(NamedTuple):
    replay: Callable[[], None]
    size: int  # bytes that it holds for intermediate results


class HostWatch(TorchDispatchMode):
    """Stops at the first operation that needs the host. CUDA would too, but leave PyTorch in disorder."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._kind = device.type

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        name, kinds = operation.overloadpacket.__name__, {each.device.type for each in tensors}
        if name == "index":
            passes = any(each.dtype == torch.bool for each in tensors[1:])
        elif name in ("copy_", "_to_copy"):
            kinds.add((kwargs.get("device") or tensors[0].device).type)
            passes = len(kinds) > 1
        else:
            passes = any(
                tag.name in ("data_dependent_output", "dynamic_output_shape") for tag in operation.tags
            )
        if passes and self._kind in kinds:
            raise RuntimeError(f"{operation} passes values between the host and the device")
        return operation(*args, **kwargs)


@cache
def _side_stream(device: torch.device) -> Any:
    return _cuda.Stream(device)


def _captured(work: Callable[[], object], pool: Any = None) -> Any:
    graph, pool = _cuda.CUDAGraph(), pool or _cuda.graph_pool_handle()
    collecting = gc.isenabled()
    gc.disable()  # freeing an old graph or sampler would break the capture
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        work()
        graph.capture_end()
    except BaseException:
        _abandon(graph, pool)
        raise
    finally:
        if collecting:
            gc.enable()
    return graph


def _abandon(graph: Any, pool: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # of an empty graph
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA gave up, so PyTorch's allocator and generator think that the capture goes on.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(_cuda.current_device(), pool)
            empty = _cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()


def _anchor_workspaces(device: torch.device) -> None:
    """Has the side stream's cuBLAS workspaces allocated in a pool that is never freed.

    A graph keeps their addresses, but PyTorch drops them whenever `torch.compile` records a graph of its own.
    """
    matrix, product = torch.zeros((2, 16, 16), dtype=torch.float16, device=device)

    def multiply() -> None:
        torch.mm(matrix, matrix, out=product)
        torch.addmm(matrix[0], matrix, matrix, out=product)  # a bias takes cuBLASLt

    multiply()  # cuBLAS cannot start within a capture
    with _cuda.stream(_side_stream(device)):
        pool = _anchors[device].pool() if device in _anchors else None
        _anchors.setdefault(device, _captured(multiply, pool))


def record(step: Callable[[], object], device: torch.device) -> Recorded:
    """Runs `step` a few times, and then captures it."""

    def watched() -> None:
        with HostWatch(device):
            step()

    stream = _side_stream(device)
    # Weights that autocast has converted ahead would be gone by the next call.
    autocast = torch.autocast(
        "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
    )
    with CAPTURING:
        _anchor_workspaces(device)
        stream.wait_stream(_cuda.current_stream(device))
        try:
            with _cuda.stream(stream), autocast:
                for _ in range(_WARM_UPS):
                    step()
                _captured(watched)  # a trial, since PyTorch picks other kernels while it is watched
                reserved = _cuda.memory_reserved(device)
                graph = _captured(step)
        finally:
            stream.synchronize()
    return Recorded(graph.replay, max(0, _cuda.memory_reserved(device) - reserved))


def download(tokens: torch.Tensor) -> Callable[[], list[int]]:
    """Starts a copy to the host. What it returns waits for that alone, and not for later work."""
    copied, event = tokens.to("cpu", non_blocking=True), _cuda.Event()
    event.record(_cuda.current_stream(tokens.device))

    def arrived() -> list[int]:
        event.synchronize()
        return copied.tolist()

    return arrived


def device_bytes(device: torch.device) -> int:
    return int(_cuda.get_device_properties(device).total_memory)
