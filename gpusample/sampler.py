"""The stateful interface."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any, Self

from . import snapshots
from .backends.base import Device
from .batch import Batch
from .engine.base import Memory
from .engine.ledger import Entry, Group, Pin
from .engine.runtime import Runtime
from .errors import ParameterError
from .inputs import values
from .inputs.calls import (
    Call,
    Expansion,
    TokenRange,
    accept_call,
    draw_call,
    read_history,
    rewind_call,
)
from .inputs.drafts import add_parents, add_probabilities, draft_call, verify_call
from .inputs.matrices import read_floats
from .limits import MAX_BATCH_ROWS, MAX_HISTORY
from .params import SamplingParams
from .result import Result, Verified
from .rules.history import History
from .rules.settings import Settings
from .sequence import Sequence, checked_params, entries_of, listed

Rows = Iterable[Sequence] | Batch
_ENTRY_OF = attrgetter("_entry")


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
        self._runtime = Runtime(TokenRange.checked(vocab_size, vocab_start), backend, plan)
        self.memory_limit = memory_limit

    @property
    def device(self) -> Device:
        """Where it runs. Without a `backend`, logits on another device take it there."""
        with self._runtime.lock:
            self._runtime.enter()
            return self._runtime.engine_for().device

    def add(self, params: SamplingParams, prompt: Any = (), *, tokens: Any = ()) -> Sequence:
        """Opens a sequence. `tokens` count as already accepted."""
        params = checked_params(params, self._runtime.vocabulary)
        history, prompt_length = read_history(prompt, tokens)
        return Sequence(self._runtime, Entry(params, params.seed, History(history), prompt_length))

    def restore(self, snapshot: Mapping[str, Any]) -> Sequence:
        """Opens a sequence from `Sequence.snapshot`, taken on any backend, in any process."""
        params, seed, history, prompt_length = snapshots.read(snapshot)
        checked_params(params, self._runtime.vocabulary)
        return Sequence(self._runtime, Entry(params, seed, history, prompt_length))

    def step(
        self,
        logits: Any,
        sequences: Rows,
        *,
        mask: Any = None,
        unconditional: Any = None,
        accept: bool = True,
        return_probs: bool = False,
        return_kept: bool = False,
    ) -> Result:
        """Draws a token from row i for `sequences[i]`, and with `accept` adds it to the history."""
        runtime = self._runtime
        if accept is not True or return_probs is not False:
            accept, return_probs = (
                values.switch("accept", accept),
                values.switch("return_probs", return_probs),
            )
        with runtime.lock:
            group = self._group(sequences)
            matrix = read_floats("logits", logits)
            call = draw_call(matrix, len(group.entries), runtime.vocabulary.size, mask, unconditional)
            call.append = accept
            if return_probs:
                call.expansion = Expansion.PROBS
            if return_kept is not False:
                call.keeps = values.switch("return_kept", return_kept)
            return Result(runtime.draw(call, group))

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
        parents: Any = None,
        method: str = "token",
        return_kept: bool = False,
    ) -> Verified:
        """Tests drafts [rows, n] against logits [rows, n + 1, width], and accepts the tokens that result.

        With `parents` the drafts form a tree: each has the index of an earlier one, or -1.
        """
        matrix, runtime = read_floats("logits", logits), self._runtime
        with runtime.lock:
            group = self._group(sequences)
            rows, size = len(group.entries), runtime.vocabulary.size
            call = verify_call(matrix, rows, size, draft_tokens, mask, unconditional)
            if parents is not None:
                add_parents(call, rows, parents, draft_probs)
            if draft_probs is not None or not (isinstance(method, str) and method == "token"):
                add_probabilities(call, rows, size, draft_probs, method)
            if return_kept is not False:
                call.keeps = values.switch("return_kept", return_kept)
            return Verified(runtime.draw(call, group))

    def draft(self, sequences: Rows, count: int, *, min_match: int = 2) -> Any:
        """int32 [rows, count], padded with -1: what followed the longest suffix where it last occurred.

        The array is of the kind of the latest logits, on their device; before any, NumPy.
        """
        call = draft_call(count, min_match)
        with self._runtime.lock:
            group = self._group(sequences)
            return self._runtime.draft(call, group).field(0, (len(group.entries), call.positions))

    def accept(self, sequences: Rows, tokens: Any) -> None:
        """Adds tokens of the caller's choice, [rows] or [rows, m], to the histories. -1 is skipped."""
        with self._runtime.lock:
            group = self._group(sequences)
            call = accept_call(tokens, len(group.entries))
            self._check_room(call, group)
            self._runtime.edit(call, group)

    def rewind(self, sequences: Rows, counts: Any) -> None:
        """Takes back each sequence's last tokens. Checking counts on the host waits for the device."""
        with self._runtime.lock:
            group = self._group(sequences)
            call = rewind_call(counts, len(group.entries))
            self._check_positions(call, group)
            self._runtime.edit(call, group)

    def batch(self, rows: int, *, like: SamplingParams | Iterable[SamplingParams], max_history: int) -> Batch:
        """Pins `rows` rows of up to `max_history` tokens, prompt included, for the features of `like`."""
        values.check_length("like", like, "SamplingParams")
        given = values.items("like", iter(like), "SamplingParams") if isinstance(like, Iterable) else [like]
        examples: list[Settings] = [
            checked_params(params, self._runtime.vocabulary, "like") for params in given
        ]
        rows = values.integer("rows", rows, 1, MAX_BATCH_ROWS)
        max_history = values.integer("max_history", max_history, 1, MAX_HISTORY)
        return Batch(self._runtime, Pin(rows, examples or [SamplingParams()], max_history))

    def warm_up(self) -> None:
        """Opens the device and compiles the kernels, so that the first request does not wait for that."""
        with self._runtime.lock:
            self._runtime.enter()
            self._runtime.engine_for().warm_up()

    def memory(self) -> Memory:
        with self._runtime.lock:
            memory = self._runtime.enter().memory()
            histories = sum(entry.history.nbytes for entry in self._runtime.ledger.entries)
            return dataclasses.replace(memory, host=memory.host + histories)

    @property
    def memory_limit(self) -> int | None:
        """The most bytes that `memory().total` may reach. It can be set at any time."""
        return self._runtime.engine.memory_limit

    @memory_limit.setter
    def memory_limit(self, limit: int | None) -> None:
        limit = None if limit is None else values.integer("memory_limit", limit, 0)
        with self._runtime.lock:
            self._runtime.settled(setattr, self._runtime.enter(), "memory_limit", limit)

    def trim(self) -> None:
        """Returns scratch memory to the driver. An open batch keeps its own."""
        with self._runtime.lock:
            self._runtime.enter().trim()

    def suspend(self) -> None:
        """Returns all device memory to the driver. The next call goes on as if nothing had happened."""
        with self._runtime.lock:
            engine = self._runtime.enter()
            if self._runtime.ledger.pins:
                raise ParameterError(
                    "batch", "an open batch pins memory; call batch.close() before suspend()"
                )
            self._runtime.settled(engine.suspend)

    def close(self) -> None:
        """Closes every sequence and batch, and frees the memory. Results stay valid."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _scores(self, logits: Any, sequences: Rows, unconditional: Any) -> Any:
        """What `filter_logits` gives, but with the sequences' histories."""
        matrix, runtime = read_floats("logits", logits), self._runtime
        with runtime.lock:
            group = self._group(sequences)
            call = draw_call(matrix, len(group.entries), runtime.vocabulary.size, None, unconditional)
            call.append, call.expansion = False, Expansion.SCORES
            return Result(runtime.draw(call, group)).probs

    def _group(self, sequences: Rows) -> Group:
        """Begins a call, under the lock."""
        runtime = self._runtime
        if not isinstance(sequences, list):
            if isinstance(sequences, Batch):
                runtime.enter(tidy=False)
                return sequences._open_pin(runtime)
            sequences = listed(sequences)
        runtime.enter()
        ledger, group = runtime.ledger, runtime.ledger.derived.last_group
        try:
            entries = list(map(_ENTRY_OF, sequences))
        except AttributeError:
            entries = []
        if group is None or group.entries != entries or not entries:
            if len(ledger.entries.intersection(entries)) < len(sequences):
                entries = entries_of(runtime, sequences)  # it says which one is at fault
            group = ledger.derived.last_group = Group(entries)
        return group

    def _check_room(self, accept: Call, group: Group) -> None:
        given = accept.inputs["tokens"]
        if given.address is None and self._runtime.engine.may_overflow(group.members, accept.room):
            added = (given.data >= 0).sum(axis=1)
            for row, entry, length in self._measured(group):
                if length + added[row] > entry.longest:
                    raise given.refusal(f"would make the history of row {row} longer than {entry.longest}")

    def _check_positions(self, rewind: Call, group: Group) -> None:
        given = rewind.inputs["tokens"]
        for row, entry, length in self._measured(group) if given.address is None else ():
            count, position = given.data[row, 0], length - entry.prompt_length
            if count > position:
                raise ParameterError("counts", f"counts[{row}] is {count}, above the position of {position}")

    def _measured(self, group: Group) -> list[tuple[int, Entry, int]]:
        rows, members = [row for row, entry in enumerate(group.entries) if entry], group.members
        return list(zip(rows, members, self._runtime.engine.lengths(members), strict=True))
