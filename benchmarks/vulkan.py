"""Timings on Vulkan, in µs. For tuning: `time_ours_vulkan("chat", 64, "bfloat16")`."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch

import gpusample as gs

from .inputs import Arguments, argument_sets, logit_sets
from .rig import Rig, step_wall_time, wall_time
from .workloads import VOCABULARY, Cell

STEPS = 50  # in one submission

_EMPTY_SHADER = (
    (0x07230203, 0x00010000, 0, 5, 0),  # SPIR-V 1.0, ids below 5
    (0x00020011, 1),  # OpCapability Shader
    (0x0003000E, 0, 1),  # OpMemoryModel Logical GLSL450
    (0x0005000F, 5, 1, 0x6E69616D, 0),  # OpEntryPoint GLCompute %1 "main"
    (0x00060010, 1, 17, 1, 1, 1),  # OpExecutionMode %1 LocalSize 1 1 1
    (0x00020013, 2),  # %2 = OpTypeVoid
    (0x00030021, 3, 2),  # %3 = OpTypeFunction %2
    (0x00050036, 2, 1, 0, 3),  # %1 = OpFunction %2 None %3
    (0x000200F8, 4),  # %4 = OpLabel
    (0x000100FD,),  # OpReturn
    (0x00010038,),  # OpFunctionEnd
)


def _upload(array: torch.Tensor) -> Any:
    import kp

    device = gs.get_device("vulkan")
    data = array.cpu().view(torch.uint8).numpy().reshape(-1)
    if data.size % 4:
        data = np.pad(data, (0, 2))
    tensor = device.manager.tensor_t(data.view(np.uint32))
    device.manager.sequence().record(kp.OpTensorSyncDevice([tensor])).eval()
    return device.view(tensor, tuple(array.shape), str(array.dtype).removeprefix("torch."))


@lru_cache(maxsize=1)
def _uploaded_logits(rows: int, dtype: str, inputs: str, vocab: int) -> list[Any]:
    return [_upload(logits) for logits in logit_sets(rows, dtype, inputs, vocab)]


def device_sets(cell: Cell) -> list[Arguments]:
    """The cell's arguments, in tensors of the shared manager."""
    mask = _upload(argument_sets(cell)[0].mask) if cell.spec.masked else None
    return [
        Arguments(view, mask) for view in _uploaded_logits(cell.rows, cell.dtype, cell.inputs, cell.vocab)
    ]


def time_ours_vulkan(
    workload: str, rows: int, dtype: str = "float32", inputs: str = "real", vocab: int = VOCABULARY
) -> float:
    """One step's share of a submission of `STEPS`, by the host's clock. The tokens are checked."""
    cell = Cell(workload, rows, dtype, inputs, vocab)
    sets, times = device_sets(cell), list[float]()
    with Rig(cell, "vulkan") as rig:
        rig.pin(STEPS)
        rig.call(sets[0]).tolist()
        rig.check(calls=1)
        rig.rewind(1)
        steps = itertools.islice(itertools.cycle(sets), STEPS)
        replay = gs.get_device("vulkan").replayer(lambda: list(map(rig.call, steps)))
        rig.check(STEPS)
        while len(times) < 3 or (len(times) < 9 and sum(times) < 0.006):
            rig.rewind(STEPS)  # refused if any row fell short, as a FULL one would
            start = time.perf_counter()
            replay()
            times.append(time.perf_counter() - start)
        rig.check(STEPS)
    return statistics.median(times) * 1e6 / STEPS


def wall_ours_vulkan(
    workload: str, rows: int, dtype: str = "float32", inputs: str = "real", vocab: int = VOCABULARY
) -> float:
    """Wall time, with the logits already on the device."""
    cell = Cell(workload, rows, dtype, inputs, vocab)
    return step_wall_time(cell, "vulkan", device_sets(cell))


def _host_rows(cell: Cell) -> list[Any]:
    return [arguments.logits.cpu().numpy() for arguments in argument_sets(cell)]


def wall_ours_from_numpy(
    workload: str, rows: int, dtype: str = "float32", inputs: str = "real", vocab: int = VOCABULARY
) -> float:
    cell = Cell(workload, rows, dtype, inputs, vocab)
    return step_wall_time(cell, "vulkan", [Arguments(logits) for logits in _host_rows(cell)])


def empty_dispatch(manager: Any, upload_words: int = 0) -> Callable[[Any], None]:
    """Submits one empty dispatch and waits. With `upload_words`, it first uploads its float32 argument."""
    import kp

    tensor = manager.tensor(np.zeros(max(1, upload_words), np.float32))
    spirv = np.array(list(itertools.chain(*_EMPTY_SHADER)), np.uint32).tobytes()
    sequence = manager.sequence()
    if upload_words:
        sequence.record(kp.OpTensorSyncDevice([tensor]))
    sequence.record(kp.OpAlgoDispatch(manager.algorithm([tensor], spirv, (1, 1, 1))))
    twin = tensor.data()

    def submit(array: Any) -> None:
        if upload_words:
            twin[:] = array
        sequence.eval()

    return submit


def wall_empty_dispatch() -> float:
    return wall_time(empty_dispatch(gs.get_device("vulkan").manager), [None])


def wall_bare_upload(rows: int = 1, vocab: int = VOCABULARY) -> float:
    """Kompute's own upload of float32 logits, and an empty dispatch."""
    arrays = [logits.reshape(-1) for logits in _host_rows(Cell("chat", rows, vocab=vocab))]
    return wall_time(empty_dispatch(gs.get_device("vulkan").manager, rows * vocab), arrays)
