"""One draw per row, with an empty history."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from .backends.base import Device
from .engine import dispatch
from .engine.ledger import NO_HISTORY, Entry, Group
from .engine.runtime import PLANS, Runtime
from .errors import ParameterError
from .inputs import values
from .inputs.calls import Expansion, TokenRange, draw_call
from .inputs.matrices import read_floats, read_on_host
from .limits import MAX_POSITION
from .params import SamplingParams
from .result import Result
from .sequence import checked_params

Params = SamplingParams | Iterable[SamplingParams] | None
_NEUTRAL, _NOBODYS = SamplingParams(), SamplingParams(seed=0)
_KEPT_ROWS = 4  # more are placed faster together than rewritten one by one
_KEPT_BYTES = 32 << 20  # nobody can trim these runtimes, so a larger call gives its memory back


@lru_cache(maxsize=4)
def _runtime(device: Device, vocabulary: TokenRange, plan: str) -> Runtime:
    return Runtime(vocabulary, device, plan)


def params_for_rows(params: Params, rows: int, vocabulary: TokenRange) -> list[SamplingParams]:
    if isinstance(params, SamplingParams | dict) or not isinstance(params, Iterable):
        return [checked_params(_NEUTRAL if params is None else params, vocabulary)] * rows
    all_params = [checked_params(each, vocabulary) for each in islice(params, rows + 1)]
    if len(all_params) != rows:
        sets = max(len(all_params), values.length_of(params))
        raise ParameterError("params", f"params lists {sets} sets for {rows} rows of logits")
    return all_params


def _positions(position: Any, rows: int) -> list[int]:
    if type(position) is int and 0 <= position <= MAX_POSITION:
        return [position] * rows
    positions = read_on_host("position", position, max(rows, 1), (0, MAX_POSITION))
    if positions.shape not in ((), (rows,)):
        raise positions.refusal(f"is neither one number nor one for each of {rows} rows")
    return list(np.broadcast_to(positions.data[0], rows).tolist())


def _seat(runtime: Runtime, all_params: list[SamplingParams], positions: list[int]) -> Group:
    """Takes the rows that the last call left, if they are as many. Their blocks need only new records."""
    entries = runtime.ledger.entries
    if len(entries) != len(all_params):
        runtime.release(*entries)
        entries.update([Entry(_NEUTRAL, 0, NO_HISTORY, 0) for _ in all_params])
    rows = list(entries)
    for entry, params, position in zip(rows, all_params, positions, strict=True):
        entry.stand_at(params, position)
    return Group(rows)


def _vacate(runtime: Runtime) -> None:
    entries = runtime.ledger.entries
    if len(entries) > _KEPT_ROWS:
        runtime.release(*entries)
    for entry in entries:
        entry.stand_at(_NOBODYS, 0)  # the caller's parameters must not be kept alive
    if runtime.engine.device_bytes() > _KEPT_BYTES:
        runtime.engine.suspend()


def _draw(
    expansion: Expansion,
    logits: Any,
    params: Params,
    position: Any,
    mask: Any,
    unconditional: Any,
    vocab_size: int | None,
    vocab_start: int,
    backend: str | Device | None,
    plan: str,
    keeps: bool = False,
) -> Result:
    matrix = read_floats("logits", logits)
    if not 1 <= len(matrix.shape) <= 2 or not matrix.width:
        raise matrix.refusal("must be [vocab] or [rows, width], with at least one column")
    vocabulary = TokenRange.checked(matrix.width if vocab_size is None else vocab_size, vocab_start)
    call = draw_call(matrix, matrix.rows, vocabulary.size, mask, unconditional)
    call.append, call.room, call.expansion, call.keeps = False, 0, expansion, keeps
    all_params, positions = (
        params_for_rows(params, matrix.rows, vocabulary),
        _positions(position, matrix.rows),
    )
    runtime = _runtime(
        dispatch.device_for(backend, matrix.library), vocabulary, values.choice("plan", plan, PLANS)
    )
    with runtime.lock:
        runtime.enter()
        try:
            return Result(runtime.draw(call, _seat(runtime, all_params, positions)))
        finally:
            _vacate(runtime)


def sample(
    logits: Any,
    params: Params = None,
    *,
    position: Any = 0,
    mask: Any = None,
    unconditional: Any = None,
    vocab_size: int | None = None,
    vocab_start: int = 0,
    backend: str | Device | None = None,
    plan: str = "auto",
    return_kept: bool = False,
) -> Result:
    """Draws a token from each row. `params` and `position` are one for all rows, or one per row.

    Rows that share a seed and a position share their noise.
    """
    arguments = logits, params, position, mask, unconditional, vocab_size, vocab_start, backend, plan
    return _draw(
        Expansion.NONE, *arguments, return_kept is not False and values.switch("return_kept", return_kept)
    )


def probs(
    logits: Any,
    params: Params = None,
    *,
    position: Any = 0,
    mask: Any = None,
    unconditional: Any = None,
    vocab_size: int | None = None,
    vocab_start: int = 0,
    backend: str | Device | None = None,
    plan: str = "auto",
) -> Any:
    """The float32 [rows, vocab] distribution that `sample` draws from. A failed row is all zeros."""
    arguments = logits, params, position, mask, unconditional, vocab_size, vocab_start, backend, plan
    return _draw(Expansion.PROBS, *arguments).probs


def filter_logits(
    logits: Any,
    params: Params = None,
    *,
    position: Any = 0,
    mask: Any = None,
    unconditional: Any = None,
    vocab_size: int | None = None,
    vocab_start: int = 0,
    backend: str | Device | None = None,
    plan: str = "auto",
) -> Any:
    """The float32 [rows, vocab] scores, before temperature, with -inf at every dropped token."""
    arguments = logits, params, position, mask, unconditional, vocab_size, vocab_start, backend, plan
    return _draw(Expansion.SCORES, *arguments).probs
