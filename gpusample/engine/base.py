"""What the host's and the devices' engines have in common."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from ..calls import Action, Call, Vocabulary
from ..features import Features, features_of, merged
from ..limits import MAX_HISTORY, MAX_TOKEN_ID
from ..params import SamplingParams
from ..result import Fields, Output

if TYPE_CHECKING:
    from ..backends.base import Device
    from ..state import Block

NO_HISTORY = np.zeros(0, np.int32)


class Entry:
    """One sequence's state. While it has a `block` on a device, the `history` here is out of date."""

    __slots__ = ("block", "features", "history", "limit", "params", "prompt_length", "seed", "stateless")

    def __init__(self, params: SamplingParams, seed: int | None, history: Any, prompt_length: int) -> None:
        self.params = params
        self.features = features_of(params)
        self.seed = secrets.randbits(64) if seed is None else seed
        self.history = history  # int32; replaced, never written to
        self.prompt_length = prompt_length
        self.limit: int | None = None  # a batch's max_history
        self.stateless = False
        self.block: Block | None = None

    @classmethod
    def at_position(cls, params: SamplingParams, position: int) -> Entry:
        """A row of `sample`. Its position, the history's length less the prompt's, needs no tokens."""
        entry = cls(params, params.seed, NO_HISTORY, -position)
        entry.stateless = True
        return entry

    @property
    def longest(self) -> int:
        return MAX_HISTORY if self.limit is None else self.limit

    def stop_token(self) -> int | None:
        """The token that the host's history has stopped on."""
        if len(self.history) > max(self.prompt_length, 0) and self.history[-1] in self.params.stop_token_ids:
            return int(self.history[-1])
        return None


@dataclass(eq=False)
class Pin:
    """What a `Batch` holds fixed."""

    rows: int
    like: list[SamplingParams]
    features: Features
    max_history: int


class Group:
    """The sequences of one call, in row order. None is an idle row."""

    __slots__ = ("entries", "features", "members", "pin")

    def __init__(self, entries: list[Entry | None], pin: Pin | None = None) -> None:
        self.entries = entries
        self.members = [entry for entry in entries if entry is not None]
        self.pin = pin
        self.features = pin.features if pin else merged(entry.features for entry in self.members)


@dataclass(frozen=True)
class Memory:
    """Bytes that a sampler holds. `state`, `scratch` and their `total` are on the device."""

    state: int
    scratch: int
    total: int
    host: int


class Engine:
    """Runs one sampler's calls on one device. Its caller holds the sampler's lock.

    The defaults are those of an engine that keeps everything on the host.
    """

    memory_limit: int | None = None

    def __init__(self, device: Device, vocabulary: Vocabulary, plan: str) -> None:
        self.device, self.vocabulary, self.plan = device, vocabulary, plan

    def draw(self, call: Call, group: Group) -> Output:
        """Runs a step or a verification."""
        raise NotImplementedError

    def remember(self, call: Call, group: Group, logits: Any, fields: Fields) -> None:
        """Offers the step just drawn, whose only input was `logits`, for `repeat`."""

    def repeat(self, logits: Any, group: Group, push: bool) -> Output | None:
        """Runs the remembered step on new logits, or returns None if this step is not like it."""
        return None

    def edit(self, call: Call, group: Group) -> None:
        """Accepts or rewinds, on the host's histories."""
        matrix = call.inputs["tokens"]
        if matrix.address is not None:
            matrix.move_to_host()
        for entry, values in zip(group.entries, matrix.data, strict=True):
            if entry and call.action == Action.ACCEPT:
                tokens = values[(values >= 0) & (values <= MAX_TOKEN_ID)].astype(np.int32)
                entry.history = np.append(entry.history, tokens)[: entry.longest]
            elif entry:
                entry.history = entry.history[
                    : max(entry.prompt_length, len(entry.history) - max(int(values[0]), 0))
                ]

    def lengths(self, group: Group) -> list[int]:
        """The members' history lengths."""
        return [len(entry.history) for entry in group.members]

    def history(self, entry: Entry) -> Any:
        return entry.history

    def may_overflow(self, group: Group, room: int) -> bool:
        """Whether `room` more tokens might not fit in some history. This does not wait."""
        return True

    def release(self, entry: Entry) -> None:
        """Forgets a closed sequence."""

    def changed(self) -> None:
        """Notes that some entry's parameters or limit have changed."""

    def pin(self, group: Group) -> None:
        """Brings a batch's rows up to date at once, since a graph's replay runs no Python."""

    def unpin(self, pin: Pin) -> None:
        """Frees a closed batch's memory."""

    def warm_up(self) -> None:
        """Compiles the kernels."""

    def memory(self) -> Memory:
        return Memory(0, 0, 0, 0)

    def trim(self) -> None:
        """Returns scratch memory to the driver."""

    def suspend(self) -> None:
        """Moves every history to the host and returns all memory to the driver."""

    def close(self) -> None:
        """Returns all memory, without saving the histories."""
