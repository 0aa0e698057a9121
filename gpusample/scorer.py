"""What the sampler would have made of given tokens, at every position in one call.

To the engine each position is a row of its own. Its sequence holds the history up to the start of a run of
tokens, and the row names the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .backends.base import Device
from .engine import dispatch
from .engine.ledger import NO_HISTORY, Entry, Group
from .engine.runtime import Runtime
from .errors import ParameterError
from .inputs import values
from .inputs.array_libraries import NUMPY
from .inputs.calls import Action, Call, TokenRange, read_history, score_inputs
from .inputs.matrices import Matrix, evened, read_floats, read_on_host
from .layout.needs import RESCORING
from .limits import MAX_DRAFT, MAX_HISTORY, MAX_TOKEN_ID
from .params import SamplingParams
from .result import Scores
from .rules.history import History
from .rules.recipe import recipe_of
from .stateless import Params, params_for_rows

_MOST_STATE = 256 << 20  # bytes. Every run has the history's counts, so their sum grows with its square.
_TIMELESS = frozenset({"logit_bias", "allowed_token_ids", *RESCORING})
# From one sequence's parameters, prompt and tokens: an entry and the given words of each position.
Layout = Callable[[SamplingParams, Any, Any], tuple[list[Entry], Any]]


def _apart(params: SamplingParams, prompt: Any, tokens: Any) -> tuple[list[Entry], Any]:
    """No rule looks at the history or the position."""
    return [Entry(params, 0, NO_HISTORY, 0)] * len(tokens), tokens[:, None]


def _in_runs(params: SamplingParams, prompt: Any, tokens: Any) -> tuple[list[Entry], Any]:
    real = tokens >= 0
    history, ahead = np.concatenate([prompt, tokens[real]]), np.cumsum(real) - real
    runs, depths = np.divmod(ahead, MAX_DRAFT)
    starts = range(len(prompt), len(history) + 1, MAX_DRAFT)
    entries = [Entry(params, params.seed, History(history[:start]), len(prompt)) for start in starts]
    in_rows = np.full((len(starts), MAX_DRAFT), -1, np.int32)
    in_rows.flat[: real.sum()] = tokens[real]
    given = np.column_stack([in_rows[runs], depths])
    given[np.arange(len(tokens)), depths] = tokens
    return [entries[run] for run in runs], given


def _in_turn(params: SamplingParams, prompt: Any, tokens: Any) -> tuple[list[Entry], Any]:
    """A running value depends on the position before, so each token is appended before the next is scored."""
    given = np.zeros((len(tokens), MAX_DRAFT + 1), np.int32)
    given[:, 0] = tokens
    return [Entry(params, params.seed, History(prompt), len(prompt))] * len(tokens), given


def _layout(all_params: list[SamplingParams]) -> Layout:
    recipes = list(map(recipe_of, all_params))
    if any(recipe.running for recipe in recipes):
        return _in_turn
    rolls_dice = any(params.xtc_probability for params in all_params)
    return (
        _in_runs
        if rolls_dice or any(recipe.scoring - _TIMELESS or recipe.rare for recipe in recipes)
        else _apart
    )


def _for_scoring(params: SamplingParams) -> SamplingParams:
    if params.seed is None and 0 < params.xtc_probability < 1:
        raise ParameterError("seed", "XTC acts by chance, so scoring needs the seed: pass Sequence.seed")
    if params.logprobs is None and not params.logprob_token_ids:
        return params
    return params.replace(logprobs=None, logprob_token_ids=())


def _prompts(prompt: Any, shape: tuple[int, ...]) -> list[Any]:
    """One list of ids is every row's. Rows of a batch's may be padded with -1."""
    rows = shape[0] if len(shape) == 2 else 1
    given = read_on_host("prompt", evened("prompt", prompt, MAX_HISTORY), MAX_HISTORY, (-1, MAX_TOKEN_ID))
    if len(given.shape) == 1:
        return [given.data[0]] * rows
    if given.shape != (rows, given.width):
        raise given.refusal(f"is neither one list of token ids nor one for each of {rows} rows")
    return list(given.data)


def score(
    logits: Any,
    tokens: Any,
    params: Params = None,
    *,
    prompt: Any = (),
    mask: Any = None,
    unconditional: Any = None,
    return_kept: bool = False,
    vocab_size: int | None = None,
    vocab_start: int = 0,
    memory_limit: int | None = None,
    backend: str | Device | None = None,
    plan: str = "auto",
) -> Scores:
    """Scores `tokens[j]` under `logits[j]`, as if the tokens before it had been accepted.

    The logprobs have the bits that `step` reports with logprobs_mode="processed". Logits are [n, width], or
    [rows, n, width] with `params` and `prompt` for all rows or for each. A token of -1 is skipped.
    """
    matrix = read_floats("logits", logits)
    if not 2 <= len(matrix.shape) <= 3 or not matrix.width:
        raise matrix.refusal("must be [n, width] or [rows, n, width], with at least one column")
    shape = tuple(matrix.shape[:-1])
    given = read_on_host("tokens", evened("tokens", tokens, MAX_HISTORY), MAX_HISTORY, (-1, MAX_TOKEN_ID))
    if given.shape != shape:
        raise given.refusal(f"does not fit logits of shape {list(matrix.shape)}")
    vocabulary = TokenRange.checked(matrix.width if vocab_size is None else vocab_size, vocab_start)
    call = Call(Action.SCORE, score_inputs(matrix, shape, vocabulary.size, mask, unconditional))
    call.keeps = values.switch("return_kept", return_kept)
    limit = None if memory_limit is None else values.integer("memory_limit", memory_limit, 0)
    all_params = params_for_rows(params, given.rows, vocabulary)
    prepared = {id(each): _for_scoring(each) for each in {id(each): each for each in all_params}.values()}

    layout = _layout(list(prepared.values()))
    call.append, call.room = (True, given.width) if layout is _in_turn else (False, MAX_DRAFT)
    entries: list[Entry] = []
    words = []
    for each, own_prompt, row in zip(all_params, _prompts(prompt, shape), given.data, strict=True):
        history, length = read_history(own_prompt[own_prompt >= 0], row[row >= 0])  # it checks their length
        own_entries, own_words = layout(prepared[id(each)], history[:length], row.astype(np.int32))
        entries += own_entries
        words.append(own_words)
    table = np.concatenate(words or [np.zeros((0, 1), np.int32)], dtype=np.int32)
    call.inputs["tokens"] = Matrix("tokens", NUMPY, table, "int32")

    runtime = Runtime(vocabulary, dispatch.device_for(backend, matrix.library), plan)
    try:
        with runtime.lock:
            runtime.enter().memory_limit = limit
            runtime.engine.limit_state(_MOST_STATE)
            runtime.ledger.entries.update(entries)
            return Scores(runtime.draw(call, Group(entries)), shape)
    finally:
        runtime.close()
