"""One draw per row, with an empty history."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np

from .backends.base import Device
from .engine import dispatch
from .engine.ledger import Entry, Group
from .engine.runtime import PLANS, Runtime
from .errors import ParameterError
from .inputs import values
from .inputs.calls import Expansion, TokenRange, draw_call
from .inputs.matrices import read_floats, read_on_host
from .params import SamplingParams
from .result import Result
from .sequence import checked_params

Params = SamplingParams | Iterable[SamplingParams] | None
_NEUTRAL = SamplingParams()
_LAST_POSITION = 2**32 - 1
_KEPT_BYTES = 32 << 20  # nobody can trim these runtimes, so a larger call gives its memory back


@lru_cache(maxsize=4)
def _runtime(device: Device, vocabulary: TokenRange, plan: str) -> Runtime:
    return Runtime(vocabulary, device, plan)


def _entries(params: Params, position: Any, rows: int, vocabulary: TokenRange) -> list[Entry]:
    if not isinstance(params, SamplingParams | dict) and isinstance(params, Iterable):
        all_params = [checked_params(each, vocabulary) for each in islice(params, rows + 1)]
        if len(all_params) != rows:
            sets = max(len(all_params), values.length_of(params))
            raise ParameterError("params", f"params lists {sets} sets for {rows} rows of logits")
    else:
        all_params = [checked_params(_NEUTRAL if params is None else params, vocabulary)] * rows
    if type(position) is int and 0 <= position <= _LAST_POSITION:
        return [Entry.at_position(each, position) for each in all_params]
    positions = read_on_host("position", position, max(rows, 1), (0, _LAST_POSITION))
    if positions.shape not in ((), (rows,)):
        raise positions.refusal(f"is neither one number nor one for each of {rows} rows")
    return list(map(Entry.at_position, all_params, np.broadcast_to(positions.data[0], rows).tolist()))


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
) -> Result:
    matrix = read_floats("logits", logits)
    if not 1 <= len(matrix.shape) <= 2 or not matrix.width:
        raise matrix.refusal("must be [vocab] or [rows, width], with at least one column")
    vocabulary = TokenRange.checked(matrix.width if vocab_size is None else vocab_size, vocab_start)
    call = draw_call(matrix, matrix.rows, vocabulary.size, mask, unconditional)
    call.append, call.room, call.expansion = False, 0, expansion
    group = Group(_entries(params, position, matrix.rows, vocabulary))
    runtime = _runtime(
        dispatch.device_for(backend, matrix.library), vocabulary, values.choice("plan", plan, PLANS)
    )
    with runtime.lock:
        engine = runtime.enter()
        # Whatever an interrupted call left goes with this one's rows.
        runtime.ledger.entries.update(group.entries)
        try:
            return Result(runtime.draw(call, group))
        finally:
            runtime.release(*runtime.ledger.entries)
            if engine.memory().total > _KEPT_BYTES:
                engine.suspend()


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
) -> Result:
    """Draws a token from each row. `params` and `position` are one for all rows, or one per row.

    Rows that share a seed and a position share their noise.
    """
    return _draw(
        Expansion.NONE, logits, params, position, mask, unconditional, vocab_size, vocab_start, backend, plan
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
