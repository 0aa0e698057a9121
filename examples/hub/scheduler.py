"""Continuous batching: every turn runs the model over the open sequences, then one `Sampler.step`."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

import gpusample as gs

from .grammar import Grammar
from .model import Model
from .text import TextStream

PROMPT_TOKENS_PER_TURN = 128  # a turn starts no new piece past this, so prompts do not stall the streams
MASK_WAIT_SECONDS = 0.02  # a choice whose mask takes longer sits the turn out

logger = logging.getLogger(__name__)


class Delta(NamedTuple):
    """What one token adds to a choice."""

    choice: int
    text: str
    logprobs: list[tuple[int, float]]  # of the drawn token, then of the likeliest; empty unless asked for
    finish_reason: str | None


@dataclass(eq=False)
class Choice:
    """One of a request's `n` completions: a row of the batch."""

    index: int
    sequence: gs.Sequence
    unread: list[int]  # what the model has yet to see: the prompt, then each drawn token
    tokens_left: int
    text: TextStream
    grammar: Grammar | None
    outbox: asyncio.Queue[Delta | Exception]  # the request's
    news: list[Delta | Exception] = field(default_factory=list)  # for the outbox, after this turn
    cache: Any = None
    done: bool = False

    def close(self) -> None:
        self.sequence.close()
        if self.grammar:
            self.grammar.mask.cancel()


class Scheduler:
    """Public methods belong to the event loop. A turn runs in a thread, so the loop stays free."""

    def __init__(self, model: Model, sampler: gs.Sampler) -> None:
        self.model, self.sampler = model, sampler
        self.choices: list[Choice] = []
        self.paused = False
        self._work = asyncio.Event()
        self._turn = asyncio.Lock()

    def join(self, choices: list[Choice]) -> None:
        self.choices += choices
        self._work.set()

    def leave(self, choices: list[Choice]) -> None:
        # Only `run` closes sequences: one closed under a running turn would fail the step for every row.
        for choice in choices:
            choice.done = True
        self._work.set()

    async def yield_memory(self) -> None:
        """Pauses as well, or the next step would take the memory straight back."""
        self.paused = True
        async with self._turn:
            await asyncio.to_thread(self.sampler.suspend)

    def resume(self) -> None:
        self.paused = False
        self._work.set()

    async def run(self) -> None:
        while await self._work.wait():
            async with self._turn:
                for choice in [choice for choice in self.choices if choice.done]:
                    choice.close()
                    self.choices.remove(choice)
                if self.paused or not self.choices:
                    self._work.clear()
                    continue
                await asyncio.to_thread(self._take_turn, list(self.choices))
                for choice in self.choices:
                    while choice.news:
                        choice.outbox.put_nowait(choice.news.pop(0))

    def _take_turn(self, choices: list[Choice]) -> None:
        futures.wait([choice.grammar.mask for choice in choices if choice.grammar], MASK_WAIT_SECONDS)
        rows = self._read([choice for choice in choices if not choice.grammar or choice.grammar.mask.done()])
        if rows:
            with _failing(*rows):
                self._draw(list(rows), torch.stack(list(rows.values())))

    def _read(self, choices: list[Choice]) -> dict[Choice, torch.Tensor]:
        """Runs the model, and returns its logits for the choices whose whole prompt it has seen."""
        rows: dict[Choice, torch.Tensor] = {}
        running = [
            each
            for each in choices
            if self.model.batched and each.cache is not None and len(each.unread) == 1
        ]
        for start in range(0, len(running), self.model.rows_per_pass):
            group = running[start : start + self.model.rows_per_pass]
            with _failing(*group):
                tokens, caches = [each.unread[0] for each in group], [each.cache for each in group]
                rows.update(zip(group, self.model.read_batch(tokens, caches), strict=True))

        budget = PROMPT_TOKENS_PER_TURN
        alone = [choice for choice in choices if choice not in running]
        for choice in sorted(alone, key=lambda choice: len(choice.unread)):  # a short prompt starts at once
            if budget <= 0:
                break
            # Not cut at `budget`: the pieces, and so the rounding, would depend on other requests.
            piece = choice.unread[:PROMPT_TOKENS_PER_TURN]
            choice.unread, budget = choice.unread[len(piece) :], budget - len(piece)
            with _failing(choice):
                logits, choice.cache = self.model.read(piece, choice.cache)
                if not choice.unread:
                    rows[choice] = logits
        return rows

    def _draw(self, choices: list[Choice], logits: torch.Tensor) -> None:
        result = self.sampler.step(logits, [choice.sequence for choice in choices], mask=self._mask(choices))
        tokens = result.tolist(strict=False)  # a failed row is -1, and must not raise for the others
        for row, (choice, status) in enumerate(zip(choices, result.status.tolist(), strict=True)):
            with _failing(choice):
                if status & gs.Status.NAN:
                    raise RuntimeError("the model's logits hold NaN")
                if status & gs.Status.EMPTY:
                    raise gs.NoTokenError("the request's bans and format allow no token", [row], tokens)
                logprobs = _logprobs(choice, tokens[row], result, row)
                self._advance(choice, tokens[row], status, logprobs)

    def _mask(self, choices: list[Choice]) -> Any:
        if not any(choice.grammar for choice in choices):
            return None
        mask = np.full((len(choices), (self.model.pieces.vocab_size + 31) // 32), -1, np.int32)
        for row, choice in enumerate(choices):
            if choice.grammar:  # other rows keep their ones, which allow everything
                mask[row] = np.frombuffer(choice.grammar.mask.result(), np.int32, count=mask.shape[1])
        return mask

    def _advance(self, choice: Choice, token: int, status: int, logprobs: list[tuple[int, float]]) -> None:
        choice.unread = [token]
        choice.tokens_left -= 1
        is_stop, loops = bool(status & gs.Status.STOP), bool(status & gs.Status.LOOP)
        ended = bool(choice.grammar and choice.grammar.accept(token)) or is_stop
        silent = is_stop or self.model.pieces.is_special_token(token)
        cut = "length" if not choice.tokens_left else "repetition" if loops else None  # vLLM's word
        text = choice.text.push(b"" if silent else self.model.spell(token), ended or cut is not None)
        reason = "stop" if ended or choice.text.stopped else cut
        choice.news.append(Delta(choice.index, text, [] if silent else logprobs, reason))
        if reason:
            choice.done = True


@contextmanager
def _failing(*choices: Choice) -> Iterator[None]:
    """An error, such as a device out of memory, ends these choices, and the hub goes on."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, gs.ParameterError | gs.NoTokenError):  # those are the client's to read
            logger.exception("a turn failed")
        for choice in choices:
            choice.news.append(error)
            choice.done = True


def _logprobs(choice: Choice, token: int, result: gs.Result, row: int) -> list[tuple[int, float]]:
    if choice.sequence.params.logprobs is None:
        return []
    top = zip(result.top_ids[row].tolist(), result.top_logprobs[row].tolist(), strict=True)
    # Rows are padded with -1 to the widest request of the batch.
    return [(token, result.logprobs[row].item()), *(pair for pair in top if pair[0] >= 0)]
