"""One request's place in a `Sampler`."""

from __future__ import annotations

from typing import Any, Self

from . import snapshots
from .calls import Vocabulary
from .engine.base import Entry, Group
from .engine.runtime import Runtime
from .errors import ParameterError
from .features import check_within, features_of
from .params import FIELD_CHECKS, SamplingParams, check_vocabulary


def checked_params(params: Any, vocabulary: Vocabulary, name: str = "params") -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise ParameterError(name, f"{name} must be SamplingParams, not {type(params).__name__}")
    check_vocabulary(params, vocabulary.start, vocabulary.size)
    return params


class Sequence:
    """Parameters, a seed and a history. `Sampler.add` makes one; close it when the request ends."""

    __slots__ = ("__weakref__", "_entry", "_runtime")

    def __init__(self, runtime: Runtime, entry: Entry) -> None:
        self._runtime, self._entry = runtime, entry
        with runtime.locked():
            runtime.entries.add(entry)

    @property
    def params(self) -> SamplingParams:
        return self._entry.params

    @property
    def seed(self) -> int:
        """The seed in use, also when the library picked it."""
        return self._entry.seed

    @property
    def position(self) -> int:
        """How many tokens were accepted. Waits for the device."""
        with self._runtime.locked():
            return self._runtime.engine.lengths(Group([self._open_entry()]))[0] - self._entry.prompt_length

    @property
    def tokens(self) -> list[int]:
        """The accepted tokens, without the prompt. Waits for the device."""
        tokens: list[int] = self._history()[self._entry.prompt_length :].tolist()
        return tokens

    def update(self, params: SamplingParams) -> None:
        """Changes the parameters. The history stays, and so does the seed unless `params` names one."""
        runtime = self._runtime
        features = features_of(checked_params(params, runtime.vocabulary))
        with runtime.locked():
            entry = self._open_entry()
            for pin, group in runtime.batches.items():
                if entry in group.members:
                    check_within(features, pin.features)
            before = entry.params, entry.features, entry.seed
            try:
                entry.params, entry.features = params, features
                entry.seed = entry.seed if params.seed is None else params.seed
                runtime.changed(entry)
            except BaseException:
                entry.params, entry.features, entry.seed = before
                raise

    def fork(self, seed: int | None = None) -> Sequence:
        """A copy that goes its own way, with `seed` or a fresh one. Waits for the device."""
        seed = FIELD_CHECKS["seed"]("seed", seed)
        with self._runtime.locked():
            params = self.params.replace(seed=seed)
            return Sequence(self._runtime, Entry(params, seed, self._history(), self._entry.prompt_length))

    def snapshot(self) -> dict[str, Any]:
        """The whole state as a JSON-ready dict, for `Sampler.restore`."""
        with self._runtime.locked():
            history, split = self._history().tolist(), self._entry.prompt_length
            return snapshots.write(
                snapshots.Snapshot(self.params, self.seed, history[:split], history[split:])
            )

    def close(self) -> None:
        """Frees the sequence's memory. In a batch, its row goes idle."""
        if not self._runtime.closed and not self._runtime.engine.device.forked:
            with self._runtime.locked():
                self._runtime.release(self._entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if self._entry in self._runtime.entries:
            self._runtime.abandoned.append(self._entry)

    def __reduce__(self) -> Any:
        raise TypeError("a Sequence cannot be copied or pickled; use fork() or snapshot()")

    def _open_entry(self) -> Entry:
        if self._entry not in self._runtime.entries:
            raise ParameterError("sequence", "this sequence is closed")
        return self._entry

    def _history(self) -> Any:
        with self._runtime.locked():
            return self._runtime.engine.history(self._open_entry())


def entries_of(runtime: Runtime, sequences: list[Any], idle_rows: bool = False) -> list[Entry | None]:
    entries: list[Entry | None] = []
    seen: set[Sequence] = set()
    for row, sequence in enumerate(sequences):
        if sequence is None and idle_rows:
            entries.append(None)
            continue
        if not isinstance(sequence, Sequence):
            problem = f"is {type(sequence).__name__}, not a Sequence from Sampler.add"
        elif sequence._runtime is not runtime:
            problem = "belongs to another Sampler"
        elif sequence._entry not in runtime.entries:
            problem = "is closed"
        elif sequence in seen:
            problem = "is listed twice"
        else:
            seen.add(sequence)
            entries.append(sequence._entry)
            continue
        raise ParameterError("sequences", f"sequences[{row}] {problem}")
    return entries


def listed(sequences: Any) -> list[Any]:
    try:
        return list(sequences)
    except TypeError:
        message = f"sequences must be a list of sequences, not {type(sequences).__name__}"
        raise ParameterError("sequences", message) from None
