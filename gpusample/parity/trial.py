"""Runs a case on one backend and plan, and keeps all that it answered."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ..params import SamplingParams
from ..result import Result, Scores, Verified
from ..sampler import Sampler
from ..scorer import score
from ..sequence import Sequence
from ..stateless import filter_logits, probs, sample
from .inputs import as_type

Settings = dict[str, Any]  # SamplingParams' arguments

_FIELDS = (
    "tokens",
    "status",
    "counts",
    "logprobs",
    "ranks",
    "top_ids",
    "top_logprobs",
    "id_logprobs",
    "probs",
    "kept",
    "kept_counts",
    "entropy",
    "path",
)


class Record(NamedTuple):
    """One call's answer. The first axis of every field is the row."""

    call: str
    params: list[SamplingParams]
    fields: dict[str, Any]


def seeded(settings: Iterable[Settings], **common: Any) -> list[SamplingParams]:
    """Each gets a seed of its own, which fills both words of the key."""
    return [
        SamplingParams(**{"seed": (index + 1) * 0x9E3779B97F4A7C15 % 2**64, **common, **each})
        for index, each in enumerate(settings)
    ]


class Trial(ExitStack):
    """The library's calls, recorded."""

    def __init__(self, backend: str, plan: str) -> None:
        super().__init__()
        self._target: dict[str, Any] = {"backend": backend, "plan": plan}
        self.records: list[Record] = []

    def record(self, call: str, params: list[SamplingParams], result: Result | Verified | Scores) -> Any:
        fields = {name: value for name in _FIELDS if (value := getattr(result, name, None)) is not None}
        self.records.append(Record(call, params, fields))
        return fields.get("tokens")

    def sample(self, logits: Any, params: list[SamplingParams], **options: Any) -> None:
        call = f"sample of {logits.dtype} {list(logits.shape)}"
        self.record(call, params, sample(logits, params, **options, **self._target))

    def every_way(self, logits: Any, params: list[SamplingParams], **options: Any) -> None:
        """A plain draw, and then each report, since asking for one changes the kernels' path."""
        self.sample(logits, params, **options)
        self.sample(logits, [each.replace(logprobs=5) for each in params], **options)
        self.sample(
            logits, [each.replace(logprobs=3, logprobs_mode="processed") for each in params], **options
        )
        for expand in (probs, filter_logits):
            rows = expand(logits, params, **options, **self._target)
            call = f"{expand.__name__} of {logits.dtype} {list(logits.shape)}"
            self.records.append(Record(call, params, {expand.__name__: rows}))

    def alone_and_mixed(
        self, logits: Any, settings: Iterable[Settings], dtype: str = "float32", **options: Any
    ) -> None:
        """Each setting on all rows in a call of its own, since a batch's kernels suit all its rows.

        Then one row for each setting, together.
        """
        params, rows = seeded(settings), len(logits)
        for each in params:
            self.sample(as_type(logits, dtype), [each] * rows, position=np.arange(rows), **options)
        picked = np.arange(len(params)) % rows
        self.every_way(as_type(logits[picked], dtype), params, position=picked + 100, **options)

    def sampler(self, vocab_size: int, vocab_start: int = 0) -> Sampler:
        return self.enter_context(Sampler(vocab_size, vocab_start=vocab_start, **self._target))

    def step(self, sampler: Sampler, logits: Any, sequences: list[Sequence], **options: Any) -> Any:
        call = f"step({', '.join(options)}) of {logits.dtype} {list(logits.shape)}"
        return self.record(
            call, [each.params for each in sequences], sampler.step(logits, sequences, **options)
        )

    def verify(
        self, sampler: Sampler, logits: Any, sequences: list[Sequence], drafts: Any, **options: Any
    ) -> None:
        call = f"verify({', '.join(options)}) of {logits.dtype} {list(logits.shape)}"
        self.record(
            call, [each.params for each in sequences], sampler.verify(logits, sequences, drafts, **options)
        )

    def score(self, logits: Any, tokens: Any, params: list[SamplingParams], **options: Any) -> None:
        call = f"score({', '.join(options)}) of {logits.dtype} {list(logits.shape)}"
        self.record(call, params, score(logits, tokens, params, **options, **self._target))

    def draft(self, sampler: Sampler, sequences: list[Sequence], count: int, min_match: int) -> None:
        drafts = sampler.draft(sequences, count, min_match=min_match)
        call = f"draft of {count} after {min_match}"
        self.records.append(Record(call, [each.params for each in sequences], {"tokens": drafts}))

    def histories(self, sequences: list[Sequence]) -> None:
        tokens = [each.tokens for each in sequences]
        longest = max(map(len, tokens))
        padded = np.array([row + [-1] * (longest - len(row)) for row in tokens], np.int32)
        self.records.append(
            Record("Sequence.tokens", [each.params for each in sequences], {"history": padded})
        )


Case = Callable[[Trial], None]


def run(case: Case, backend: str, plan: str = "auto") -> list[Record]:
    with Trial(backend, plan) as trial:
        case(trial)
        return trial.records


def run_reference(case: Case) -> list[Record]:
    """On the CPU, with no shortcut."""
    return run(case, "cpu", "sort")
