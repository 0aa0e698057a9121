"""`Sampler`'s calls, for ranks that each hold some columns of the logits."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch
import torch.distributed as dist

from ...backends.base import Device
from ...errors import ParameterError
from ...inputs import values
from ...inputs.calls import Call, Expansion, TokenRange, accept_call, draw_call, read_history, rewind_call
from ...inputs.matrices import read_floats
from ...params import SamplingParams
from ...result import Result
from ...sampler import Sampler
from .needs import Need, need_of
from .ranks import Message, Ranks, Round
from .rows import Rows
from .sequence import ShardedSequence, refuse_attribute
from .shards import read_shard, spans_of
from .team import Team


def _on_host(edit: Call) -> Any:
    given = edit.inputs["tokens"]
    if given.address is not None:
        given.move_to_host()
    return given.data


def _drawers_and_scouts(members: list[ShardedSequence]) -> list[Any]:
    return [each._drawer for each in members] + [each._scout for each in members]


class ShardedSampler:
    """Gives every rank of `group` the token that one `Sampler` would draw from the whole row.

    All ranks make it, and make the same calls in the same order. docs/distributed.md has the rest.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        group: dist.ProcessGroup | None = None,
        vocab_start: int = 0,
        memory_limit: int | None = None,
        backend: str | Device | None = None,
        plan: str = "auto",
    ) -> None:
        ranks = Ranks(group)
        with ranks.round("ShardedSampler") as this:
            self._vocabulary = size, start = TokenRange.checked(vocab_size, vocab_start)
            self._sampler = Sampler(
                size, vocab_start=start, memory_limit=memory_limit, backend=backend, plan=plan
            )
            this.facts |= {"vocab_size": size, "vocab_start": start}
            this.sent = Team.introduction()
        self._team = Team(ranks, this.received)
        self._widths: list[int] = []  # of the ranks' logits, when last seen

    def add(self, params: SamplingParams, prompt: Any = (), *, tokens: Any = ()) -> ShardedSequence:
        """Opens a sequence. Without a seed in `params`, all ranks get the same random one."""
        with self._team.opening("add") as facts:
            history, length = read_history(prompt, tokens)
            prompt, tokens = history[:length], history[length:]
            drawer = self._sampler.add(SamplingParams(seed=self._team.fresh_seed()), prompt, tokens=tokens)
            drawer.update(params)
            facts |= {**params.to_dict(), "prompt": prompt.tolist(), "tokens": tokens.tolist()}
            return ShardedSequence(self._team, drawer)

    def restore(self, snapshot: Mapping[str, Any]) -> ShardedSequence:
        """Opens a sequence from a snapshot, sharded or not."""
        with self._team.opening("restore") as facts:
            drawer = self._sampler.restore(snapshot)
            facts["snapshot"] = drawer.snapshot()
            return ShardedSequence(self._team, drawer)

    def step(
        self,
        logits: Any,
        sequences: Iterable[ShardedSequence],
        *,
        mask: Any = None,
        unconditional: Any = None,
        accept: bool = True,
        return_probs: bool = False,
        return_kept: bool = False,
    ) -> Result:
        """As `Sampler.step`. The arrays hold this rank's columns, and the result is that of the whole row."""
        switches = {"accept": accept, "return_probs": return_probs, "return_kept": return_kept}
        with self._team.lock:
            result = self._step(logits, sequences, mask, unconditional, switches)
        return result if isinstance(logits, torch.Tensor) else result.numpy()

    def probs(
        self,
        logits: Any,
        sequences: Iterable[ShardedSequence],
        *,
        mask: Any = None,
        unconditional: Any = None,
    ) -> Any:
        """The distribution over the whole vocabulary that `step` would draw from."""
        inputs = {"mask": mask, "unconditional": unconditional}
        return self.step(logits, sequences, **inputs, accept=False, return_probs=True).probs

    def accept(self, sequences: Iterable[ShardedSequence], tokens: Any) -> None:
        """Adds tokens of the caller's choice, [rows] or [rows, m], to the histories. -1 is skipped."""
        with self._team.lock:
            self._accept(sequences, tokens)

    def rewind(self, sequences: Iterable[ShardedSequence], counts: Any) -> None:
        """Takes back each sequence's last tokens."""
        with self._team.lock:
            self._rewind(sequences, counts)

    def warm_up(self) -> None:
        """Compiles this rank's kernels. It waits for no other rank."""
        self._sampler.warm_up()

    def close(self) -> None:
        """Closes this rank's sequences, and frees the memory. It waits for no other rank."""
        with self._team.lock:
            self._sampler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            refuse_attribute(self, name, Sampler)

    def _step(
        self, logits: Any, sequences: Any, mask: Any, unconditional: Any, switches: dict[str, bool]
    ) -> Result:
        members, rows, needs, messages = self._share(logits, sequences, mask, unconditional, switches)
        if racing := [row for row, need in enumerate(needs) if need is Need.WINNERS]:
            with self._team.round("step's race") as this:
                rows.fill(messages)
                this.sent = rows.message(self._winners(rows, members, racing))
            messages = this.received
        with self._undone_on_failure(members), self._team.round("step's draw") as this:
            rows.fill(messages)
            drawers = [each._drawer for each in members]
            result = self._sampler.step(sequences=drawers, **rows.arrays, **switches)
            this.facts["tokens drawn"] = tokens = result.tolist(strict=False)
            if switches["accept"]:
                self._follow(members, tokens)
        return result

    def _accept(self, sequences: Any, tokens: Any) -> None:
        with self._team.round("accept") as this:
            members = self._members(sequences, this)
            given = _on_host(accept_call(tokens, len(members)))
            this.facts["tokens"] = added = [row[row >= 0].tolist() for row in given]
        with self._undone_on_failure(members), self._team.round("accept's end"):
            self._sampler.accept(_drawers_and_scouts(members), np.vstack([given, given]))
            for each, row in zip(members, added, strict=True):
                each._tokens += row

    def _rewind(self, sequences: Any, counts: Any) -> None:
        with self._team.round("rewind") as this:
            members = self._members(sequences, this)
            this.facts["counts"] = given = _on_host(rewind_call(counts, len(members)))[:, 0].tolist()
            for row, (each, count) in enumerate(zip(members, given, strict=True)):
                if not 0 <= count <= len(each._tokens):
                    message = f"counts[{row}] is {count}, but the position is {len(each._tokens)}"
                    raise ParameterError("counts", message)
        self._sampler.rewind(_drawers_and_scouts(members), given * 2)
        for each, count in zip(members, given, strict=True):
            del each._tokens[len(each._tokens) - count :]

    def _members(self, sequences: Any, this: Round) -> list[ShardedSequence]:
        members = list(values.items("sequences", sequences, "sequences"))
        for row, each in enumerate(members):
            if not isinstance(each, ShardedSequence):
                problem = f"is {type(each).__name__}, not a sequence from ShardedSampler.add"
                raise ParameterError("sequences", f"sequences[{row}] {problem}")
        drawers = [each._drawer for each in members]
        with self._sampler._runtime.lock:
            self._sampler._group(drawers)  # refuses closed and repeated ones
        this.facts["sequences"] = [each._label() for each in members]
        return members

    def _share(
        self, logits: Any, sequences: Any, mask: Any, unconditional: Any, switches: dict[str, bool]
    ) -> tuple[list[ShardedSequence], Rows, list[Need], list[Message]]:
        """Checks a step's arguments, and exchanges candidates. It starts over if the widths are new."""
        rank, size = self._team.ranks.rank, self._vocabulary.size
        while True:
            with self._team.round("step") as this:
                sequences = members = self._members(sequences, this)
                shard = read_shard(logits, len(members), mask, unconditional)
                this.facts |= {name: values.switch(name, value) for name, value in switches.items()}
                for name in ("mask", "unconditional", "logits"):
                    this.facts[name] = str(shard[name].dtype) if name in shard else None
                shows_survivors = switches["return_probs"] or switches["return_kept"]
                needs = [need_of(each.params, shows_survivors) for each in members]
                width = shard["logits"].shape[1]
                this.sent = Message((width, 0, 0))
                if self._widths and self._widths[rank] == width:
                    rows = Rows(shard, spans_of(self._widths, size), rank)
                    this.sent = rows.message(self._candidates(rows, members, needs))
            widths = [message.numbers[0] for message in this.received]
            if widths == self._widths:
                return members, rows, needs, this.received
            spans_of(widths, size)
            self._widths = widths

    def _candidates(self, rows: Rows, members: list[ShardedSequence], needs: list[Need]) -> torch.Tensor:
        if all(need is Need.EVERYTHING for need in needs):
            return ~rows.nothing()
        chosen = self._survivors(rows, [each._scout for each in members])[:, rows.own] | rows.first_nans()
        chosen[[row for row, need in enumerate(needs) if need is Need.EVERYTHING]] = True
        return chosen

    def _survivors(self, rows: Rows, scouts: list[Any]) -> torch.Tensor:
        """Not `return_kept`, which leaves out those of probability 0. Processed logprobs list them."""
        runtime, given = self._sampler._runtime, rows.arrays
        logits = read_floats("logits", given["logits"])
        call = draw_call(logits, len(scouts), logits.width, given.get("mask"), given.get("unconditional"))
        call.append, call.expansion = False, Expansion.SCORES
        with runtime.lock:
            scores: torch.Tensor = Result(runtime.draw(call, self._sampler._group(scouts))).probs
        return scores > -torch.inf

    def _winners(self, rows: Rows, members: list[ShardedSequence], racing: list[int]) -> torch.Tensor:
        """A race rounds scores relative to the row's best. With that known, it rounds as the draw will."""
        arrays = {name: array[racing] for name, array in rows.arrays.items()}
        drawers = [members[row]._drawer for row in racing]
        tokens = self._sampler.step(sequences=drawers, **arrays, accept=False).tokens
        chosen = rows.nothing()
        own_ids = torch.arange(rows.own.start, rows.own.stop, device=rows.device) + self._vocabulary.start
        chosen[racing] = own_ids == tokens[:, None]
        return chosen

    def _follow(self, members: list[ShardedSequence], tokens: list[int]) -> None:
        """Appends what a step did, to the scouts and on the host."""
        added = [-1 if each._has_stopped() else token for each, token in zip(members, tokens, strict=True)]
        self._sampler.accept([each._scout for each in members], np.array(added, np.int32))
        for each, token in zip(members, added, strict=True):
            each._tokens += [token] * (token >= 0)

    @contextmanager
    def _undone_on_failure(self, members: list[ShardedSequence]) -> Iterator[None]:
        """For a round that appends tokens, and learns only afterwards that another rank could not."""
        positions = [len(each._tokens) for each in members]
        try:
            yield
        except BaseException:
            for each, position in zip(members, positions, strict=True):
                del each._tokens[position:]
            twins = _drawers_and_scouts(members)
            counts = [each.position - before for each, before in zip(twins, positions * 2, strict=True)]
            if any(counts):
                self._sampler.rewind(twins, counts)
            raise
