"""What a `ShardedSampler` and its sequences share."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .ranks import Message, Ranks, Round, digest


class Team:
    """The ranks of one sampler. They count the sequences that they open, and derive seeds from one secret."""

    def __init__(self, ranks: Ranks, introductions: list[Message]) -> None:
        self.ranks, self.lock, self.serial = ranks, threading.RLock(), 0
        self._secret = introductions[0].numbers

    @staticmethod
    def introduction() -> Message:
        return Message((secrets.randbits(63), secrets.randbits(63), secrets.randbits(63)))

    def fresh_seed(self) -> int:
        """For the sequence that is being opened."""
        return digest([self._secret, self.serial])

    @contextmanager
    def round(self, call: str) -> Iterator[Round]:
        with self.lock, self.ranks.round(call) as this:
            this.facts["sampler"] = digest(self._secret)
            yield this

    @contextmanager
    def opening(self, call: str) -> Iterator[dict[str, Any]]:
        """A round that uses up a serial number. If it fails, the garbage collector closes what it opened."""
        with self.lock:
            with self.round(call) as this:
                this.facts["sequences opened"] = self.serial
                yield this.facts
            self.serial += 1
