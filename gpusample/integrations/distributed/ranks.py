"""The one way in which ranks talk: a round, which succeeds on all of them or raises on all."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ...errors import DeviceError, GpuSampleError, ParameterError

Numbers = tuple[int, int, int]
_FAILED = 0  # in place of a digest, which is odd
_LONGEST_SHOWN = 60


class Message(NamedTuple):
    numbers: Numbers = (0, 0, 0)
    payload: torch.Tensor | None = None  # bytes. As received, it is padded to the longest.


@dataclass
class Round:
    facts: dict[str, Any]  # JSON values that must be equal on all ranks, by the argument that they come from
    sent: Message = field(default_factory=Message)
    received: list[Message] = field(default_factory=list)  # in rank order, once the round is over


def digest(value: Any) -> int:
    """64 bits that are the same in every process."""
    text = json.dumps(value, sort_keys=True)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _shown(value: Any) -> str:
    text = json.dumps(value, sort_keys=True)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}... (digest {digest(value):x})"


def _error_in(reports: list[dict[str, Any]]) -> GpuSampleError:
    for rank, report in enumerate(reports):
        if "error" in report:
            message = f"rank {rank} failed with {report['error']}"
            return ParameterError(report["name"], message) if report["name"] else GpuSampleError(message)
    first, *_ = facts = [report["facts"] for report in reports]
    name, rank = next(
        (name, rank) for name in first for rank, other in enumerate(facts) if other.get(name) != first[name]
    )
    return ParameterError(
        name,
        f"the ranks disagree on {name}: rank 0 has {first[name]}, and rank {rank} has {facts[rank][name]}",
    )


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise ParameterError("group", "there is no group yet; call torch.distributed.init_process_group")
        if not isinstance(group, dist.ProcessGroup | None):
            raise ParameterError("group", "group must be a ProcessGroup that this rank belongs to")
        self._group, self.rank, self._count = group, dist.get_rank(group), dist.get_world_size(group)
        on_cards = "cuda:nccl" in dist.get_backend_config(group)
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_cards else torch.device("cpu")
        self._in_step = True

    @contextmanager
    def round(self, call: str) -> Iterator[Round]:
        """The body does this rank's work, and fills in what it has to say. Leaving it waits for the others.

        Every round begins with a header of one size, so ranks in different calls still understand each other.
        """
        if not self._in_step:
            raise DeviceError("an exchange between the ranks was cut short; restore snapshots in a new group")
        this = Round({"call": call})
        try:
            yield this
        except Exception as error:
            self._exchange(this, error)
            raise
        if refusal := self._exchange(this, None):
            raise refusal

    def _exchange(self, this: Round, error: Exception | None) -> GpuSampleError | None:
        self._in_step, refusal = False, None
        numbers, payload = this.sent
        mark = _FAILED if error else digest(this.facts) >> 1 | 1
        headers = self._gather_numbers(mark, 0 if payload is None else len(payload), *numbers)
        if error or any(header[0] != mark for header in headers):
            refusal = _error_in(self._gather_reports(this, error))
        else:
            payloads = self._gather_bytes(payload, max(header[1] for header in headers))
            this.received = [
                Message((a, b, c), each) for (_, _, a, b, c), each in zip(headers, payloads, strict=True)
            ]
        self._in_step = True
        return refusal

    def _gather_reports(self, this: Round, error: Exception | None) -> list[dict[str, Any]]:
        report: dict[str, Any]
        if error:
            name = error.name if isinstance(error, ParameterError) else None
            report = {"error": f"{type(error).__name__}: {error}", "name": name}
        else:
            report = {"facts": {name: _shown(value) for name, value in this.facts.items()}}
        text = bytearray(json.dumps(report).encode())
        sizes = [size for (size,) in self._gather_numbers(len(text))]
        texts = self._gather_bytes(torch.frombuffer(text, dtype=torch.uint8), max(sizes))
        return [json.loads(bytes(each[:size].tolist())) for each, size in zip(texts, sizes, strict=True)]

    def _gather_numbers(self, *numbers: int) -> list[list[int]]:
        return self._gather(torch.tensor(numbers, dtype=torch.int64, device=self._device)).tolist()

    def _gather_bytes(self, payload: torch.Tensor | None, longest: int) -> torch.Tensor:
        padded = torch.zeros(longest, dtype=torch.uint8, device=self._device)
        if payload is not None:
            padded[: len(payload)] = payload
        return self._gather(padded)

    def _gather(self, mine: torch.Tensor) -> torch.Tensor:
        everyones = mine.new_empty(self._count, len(mine))
        try:
            if len(mine):
                dist.all_gather(list(everyones), mine, self._group)
        except RuntimeError as error:
            raise DeviceError(f"another rank has died, or did not answer in time: {error}") from error
        return everyones
