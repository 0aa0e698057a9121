"""The stateful interface."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, Self

import numpy as np

from . import checks, snapshots
from .arrays import Matrix, on_host, read_floats, read_integers
from .backends.base import Device
from .batch import Batch
from .calls import Expansion, Vocabulary, accept_call, draw_call, rewind_call, verify_call
from .engine.base import Entry, Group, Memory, Pin
from .engine.runtime import Runtime
from .errors import ParameterError
from .features import features_of, merged
from .limits import MAX_BATCH_ROWS, MAX_HISTORY, MAX_TOKEN_ID
from .params import SamplingParams
from .result import Result, Verified
from .sequence import Sequence, checked_params, entries_of, listed

Rows = Iterable[Sequence] | Batch
_ENTRY_OF = attrgetter("_entry")


def _token_list(name: str, value: Any, room: int) -> Matrix:
    tokens = read_integers(name, value)
    if tokens.rows != 1 or not tokens.shape:
        raise tokens.refusal("must be one list of token ids")
    if tokens.width > room:
        raise tokens.refusal(f"makes a history longer than the limit of {MAX_HISTORY} tokens")
    return tokens


class Sampler:
    """Draws tokens for sequences whose histories live on the device. Any thread may call it."""

    def __init__(
        self,
        vocab_size: int,
        *,
        vocab_start: int = 0,
        memory_limit: int | None = None,
        backend: str | Device | None = None,
        plan: str = "auto",
    ) -> None:
        self._runtime = Runtime(Vocabulary.checked(vocab_size, vocab_start), backend, plan)
        self.memory_limit = memory_limit

    @property
    def device(self) -> Device:
        """Where it runs. Without a `backend`, logits on another device take it there."""
        with self._runtime.locked():
            return self._runtime.engine_for().device

    def add(self, params: SamplingParams, prompt: Any = (), *, tokens: Any = ()) -> Sequence:
        """Opens a sequence. `tokens` count as already accepted."""
        params = checked_params(params, self._runtime.vocabulary)
        return self._open(params, params.seed, prompt, tokens)

    def restore(self, snapshot: Mapping[str, Any]) -> Sequence:
        """Opens a sequence from `Sequence.snapshot`, taken on any backend, in any process."""
        params, seed, prompt, tokens = snapshots.read(snapshot)
        return self._open(checked_params(params, self._runtime.vocabulary), seed, prompt, tokens)

    def step(
        self,
        logits: Any,
        sequences: Rows,
        *,
        mask: Any = None,
        unconditional: Any = None,
        accept: bool = True,
        return_probs: bool = False,
    ) -> Result:
        """Draws a token from row i for `sequences[i]`, and with `accept` adds it to the history."""
        runtime = self._runtime
        simple = mask is None and unconditional is None and not return_probs
        with runtime.locked():
            group = self._group(sequences)
            if simple and (output := runtime.engine.repeat(logits, group, accept)):
                return Result(output)
            matrix = read_floats("logits", logits)
            call = draw_call(matrix, len(group.entries), runtime.vocabulary.size, mask, unconditional)
            call.push = bool(accept)
            if return_probs:
                call.expansion = Expansion.PROBS
            output = runtime.draw(call, group)
            if simple:
                runtime.engine.remember(call, group, logits, output.fields)
            return Result(output)

    def probs(self, logits: Any, sequences: Rows, *, mask: Any = None, unconditional: Any = None) -> Any:
        """The float32 [rows, vocab] distribution that `step` would draw from. Changes no state."""
        result = self.step(
            logits, sequences, mask=mask, unconditional=unconditional, accept=False, return_probs=True
        )
        return result.probs

    def verify(
        self,
        logits: Any,
        sequences: Rows,
        draft_tokens: Any,
        *,
        draft_probs: Any = None,
        mask: Any = None,
        unconditional: Any = None,
    ) -> Verified:
        """Tests drafts [rows, n] against logits [rows, n + 1, width], and accepts the tokens that result."""
        matrix, runtime = read_floats("logits", logits), self._runtime
        with runtime.locked():
            group = self._group(sequences)
            rows, size = len(group.entries), runtime.vocabulary.size
            call = verify_call(matrix, rows, size, draft_tokens, draft_probs, mask, unconditional)
            return Verified(runtime.draw(call, group))

    def accept(self, sequences: Rows, tokens: Any) -> None:
        """Adds tokens of the caller's choice, [rows] or [rows, m], to the histories. -1 is skipped."""
        with self._runtime.locked():
            group = self._group(sequences)
            call = accept_call(tokens, len(group.entries))
            given = call.inputs["tokens"]
            if given.address is None and self._runtime.engine.may_overflow(group, call.room):
                added = (given.data >= 0).sum(axis=1)
                for row, entry, length in self._measured(group):
                    if length + added[row] > entry.longest:
                        raise given.refusal(
                            f"would make the history of row {row} longer than {entry.longest}"
                        )
            self._runtime.edit(call, group)

    def rewind(self, sequences: Rows, counts: Any) -> None:
        """Takes back each sequence's last tokens. Checking counts on the host waits for the device."""
        with self._runtime.locked():
            group = self._group(sequences)
            call = rewind_call(counts, len(group.entries))
            given = call.inputs["tokens"]
            if given.address is None:
                for row, entry, length in self._measured(group):
                    count, position = given.data[row, 0], length - entry.prompt_length
                    if count > position:
                        raise ParameterError(
                            "counts", f"counts[{row}] is {count}, above the position of {position}"
                        )
            self._runtime.edit(call, group)

    def batch(self, rows: int, *, like: SamplingParams | Iterable[SamplingParams], max_history: int) -> Batch:
        """Pins `rows` rows of up to `max_history` tokens, prompt included, for the features of `like`."""
        given = like if isinstance(like, Iterable) else [like]
        examples = [checked_params(params, self._runtime.vocabulary, "like") for params in given] or [
            SamplingParams()
        ]
        rows = checks.integer("rows", rows, 1, MAX_BATCH_ROWS)
        max_history = checks.integer("max_history", max_history, 1, MAX_HISTORY)
        return Batch(self._runtime, Pin(rows, examples, merged(map(features_of, examples)), max_history))

    def warm_up(self) -> None:
        """Opens the device and compiles the kernels, so that the first request does not wait for that."""
        with self._runtime.locked():
            self._runtime.engine_for().warm_up()

    def memory(self) -> Memory:
        with self._runtime.locked():
            engine = self._runtime.engine
            memory = engine.memory()
            histories = sum(entry.history.nbytes for entry in self._runtime.entries)
            return dataclasses.replace(memory, host=memory.host + histories)

    @property
    def memory_limit(self) -> int | None:
        """The most bytes that `memory().total` may reach. It can be set at any time."""
        return self._runtime.engine.memory_limit

    @memory_limit.setter
    def memory_limit(self, limit: int | None) -> None:
        with self._runtime.locked():
            self._runtime.engine.memory_limit = (
                None if limit is None else checks.integer("memory_limit", limit, 0)
            )

    def trim(self) -> None:
        """Returns scratch memory to the driver. An open batch keeps its own."""
        with self._runtime.locked():
            self._runtime.engine.trim()

    def suspend(self) -> None:
        """Returns all device memory to the driver. The next call goes on as if nothing had happened."""
        with self._runtime.locked():
            engine = self._runtime.engine
            if self._runtime.batches:
                raise ParameterError(
                    "batch", "an open batch pins memory; call batch.close() before suspend()"
                )
            engine.suspend()

    def close(self) -> None:
        """Closes every sequence and batch, and frees the memory. Results stay valid."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self, params: SamplingParams, seed: int | None, prompt: Any, tokens: Any) -> Sequence:
        prompt = _token_list("prompt", prompt, MAX_HISTORY)
        tokens = _token_list("tokens", tokens, MAX_HISTORY - prompt.width)
        parts = [on_host(part, 0, MAX_TOKEN_ID).data[0].astype(np.int32) for part in (prompt, tokens)]
        return Sequence(self._runtime, Entry(params, seed, np.concatenate(parts), prompt.width))

    def _group(self, sequences: Rows) -> Group:
        runtime = self._runtime
        if not isinstance(sequences, list):
            if isinstance(sequences, Batch):
                return sequences._group(runtime)
            sequences = listed(sequences)
        last = runtime.last_group
        try:
            if last and last.entries == list(map(_ENTRY_OF, sequences)):
                return last
        except AttributeError:
            pass  # entries_of says which one is no Sequence
        runtime.last_group = Group(entries_of(runtime, sequences))
        return runtime.last_group

    def _measured(self, group: Group) -> list[tuple[int, Entry, int]]:
        rows = [row for row, entry in enumerate(group.entries) if entry]
        return list(zip(rows, group.members, self._runtime.engine.lengths(group), strict=True))
