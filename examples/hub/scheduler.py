"""Continuous batching: every turn draws one token for each open sequence, in one `Sampler.step`."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import llguidance
import llguidance.numpy
import torch

import gpusample as gs

from .model import Model
from .text import TextStream

PROMPT_TOKENS_PER_TURN = 128  # so that a long prompt does not stall the other streams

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
    grammar: llguidance.LLMatcher | None
    outbox: asyncio.Queue[Delta | Exception]  # the request's
    news: list[Delta | Exception] = field(default_factory=list)  # for the outbox, after this turn
    cache: Any = None
    done: bool = False

    def fail(self, error: Exception) -> None:
        self.news.append(error)
        self.done = True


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
                    choice.sequence.close()
                    self.choices.remove(choice)
                if self.paused or not self.choices:
                    self._work.clear()
                    continue
                await asyncio.to_thread(self._take_turn, list(self.choices))
                for choice in self.choices:
                    while choice.news:
                        choice.outbox.put_nowait(choice.news.pop(0))

    def _take_turn(self, choices: list[Choice]) -> None:
        rows = {choice: logits for choice in choices if (logits := self._read(choice)) is not None}
        try:
            if rows:
                self._draw(list(rows), torch.stack(list(rows.values())))
        except Exception as error:  # the device's fault, not a request's: these fail, and the hub goes on
            logger.exception("a step failed")
            for choice in rows:
                choice.fail(error)

    def _read(self, choice: Choice) -> torch.Tensor | None:
        """Runs the model, and returns its logits once it has seen the whole prompt."""
        tokens, choice.unread = choice.unread[:PROMPT_TOKENS_PER_TURN], choice.unread[PROMPT_TOKENS_PER_TURN:]
        try:
            logits, choice.cache = self.model.read(tokens, choice.cache)
        except Exception as error:  # such as no memory for this sequence's cache
            logger.exception("the model failed")
            choice.fail(error)
            return None
        return None if choice.unread else logits

    def _draw(self, choices: list[Choice], logits: torch.Tensor) -> None:
        result = self.sampler.step(logits, [choice.sequence for choice in choices], mask=self._mask(choices))
        tokens = result.tolist(strict=False)  # a failed row is -1, and must not raise for the others
        for row, status in enumerate(result.status.tolist()):
            choice, token = choices[row], tokens[row]
            if status & gs.Status.NAN:
                choice.fail(RuntimeError("the model's logits hold NaN"))
            elif status & gs.Status.EMPTY:
                choice.fail(gs.NoTokenError("the request's bans and format allow no token", [row], tokens))
            elif choice.grammar and not choice.grammar.consume_token(token):
                choice.fail(gs.ParameterError("response_format", choice.grammar.get_error()))
            else:
                logprobs = _logprobs(choice, token, result, row)
                self._advance(choice, token, bool(status & gs.Status.STOP), logprobs)

    def _mask(self, choices: list[Choice]) -> Any:
        if not any(choice.grammar for choice in choices):
            return None
        mask = llguidance.numpy.allocate_token_bitmask(len(choices), self.model.pieces.vocab_size)
        for row, choice in enumerate(choices):
            if choice.grammar:  # other rows keep their ones, which allow everything
                llguidance.numpy.fill_next_token_bitmask(choice.grammar, mask, row)
        return mask

    def _advance(self, choice: Choice, token: int, is_stop: bool, logprobs: list[tuple[int, float]]) -> None:
        choice.unread = [token]
        choice.tokens_left -= 1
        ended = is_stop or bool(choice.grammar and choice.grammar.is_stopped())
        silent = is_stop or self.model.pieces.is_special_token(token)
        text = choice.text.push(b"" if silent else self.model.spell(token), ended or not choice.tokens_left)
        reason = "stop" if ended or choice.text.stopped else None if choice.tokens_left else "length"
        choice.news.append(Delta(choice.index, text, [] if silent else logprobs, reason))
        if reason:
            choice.done = True


def _logprobs(choice: Choice, token: int, result: gs.Result, row: int) -> list[tuple[int, float]]:
    if choice.sequence.params.logprobs is None:
        return []
    top = zip(result.top_ids[row].tolist(), result.top_logprobs[row].tolist(), strict=True)
    # Rows are padded with -1 to the widest request of the batch.
    return [(token, result.logprobs[row].item()), *(pair for pair in top if pair[0] >= 0)]
