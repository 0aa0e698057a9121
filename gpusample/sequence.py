"""One request's place in a `Sampler`."""

from __future__ import annotations

from typing import Any, Self, cast

from . import snapshots
from .engine.ledger import Entry
from .engine.runtime import Runtime
from .errors import ParameterError
from .explaining.explanation import Explanation
from .explaining.reading import detached, host_call
from .explaining.trace import Trace
from .inputs.calls import TokenRange
from .params import SamplingParams
from .rules.declared import FIELD_CHECKS
from .rules.history import History
from .rules.settings import check_vocabulary


def checked_params(params: Any, vocabulary: TokenRange, name: str = "params") -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise ParameterError(name, f"{name} must be SamplingParams, not {type(params).__name__}")
    check_vocabulary(params, vocabulary.start, vocabulary.size)
    return params


class Sequence:
    """Parameters, a seed and a history. `Sampler.add` makes one; close it when the request ends."""

    __slots__ = ("__weakref__", "_entry", "_runtime")

    def __init__(self, runtime: Runtime, entry: Entry) -> None:
        self._runtime, self._entry = runtime, entry
        with runtime.lock:
            runtime.enter()
            runtime.ledger.entries.add(entry)

    @property
    def params(self) -> SamplingParams:
        return cast(SamplingParams, self._entry.settings)

    @property
    def seed(self) -> int:
        """The seed in use, also when the library picked it."""
        return self._entry.seed

    @property
    def position(self) -> int:
        """How many tokens were accepted. Waits for the device."""
        with self._runtime.lock:
            return self._runtime.enter().lengths([self._open_entry()])[0] - self._entry.prompt_length

    @property
    def tokens(self) -> list[int]:
        """The accepted tokens, without the prompt. Waits for the device."""
        tokens: list[int] = self._history().tokens[self._entry.prompt_length :].tolist()
        return tokens

    def update(self, params: SamplingParams) -> None:
        """Changes the parameters. The history stays, and so does the seed unless `params` names one."""
        runtime = self._runtime
        checked_params(params, runtime.vocabulary)
        with runtime.lock:
            runtime.enter()
            runtime.update(self._open_entry(), params)

    def fork(self, seed: int | None = None) -> Sequence:
        """A copy that goes its own way, with `seed` or a fresh one. Waits for the device."""
        seed = FIELD_CHECKS["seed"]("seed", seed)
        with self._runtime.lock:
            params = self.params.replace(seed=seed)
            return Sequence(self._runtime, Entry(params, seed, self._history(), self._entry.prompt_length))

    def snapshot(self) -> dict[str, Any]:
        """The whole state as a JSON-ready dict, for `Sampler.restore`."""
        with self._runtime.lock:
            return snapshots.write(
                snapshots.Snapshot(self.params, self.seed, self._history(), self._entry.prompt_length)
            )

    def explain(self, logits: Any, *, mask: Any = None, unconditional: Any = None) -> Explanation:
        """What each rule would do to this row in the next step. Changes no state. Waits for the device."""
        vocabulary = self._runtime.vocabulary
        with self._runtime.lock:
            entry = detached(self._entry, self._history())
        return Explanation(Trace(host_call(logits, vocabulary, mask, unconditional), entry, vocabulary))

    def close(self) -> None:
        """Frees the sequence's memory. In a batch, its row goes idle."""
        with self._runtime.lock:
            if self._runtime.usable:
                self._runtime.enter()
                self._runtime.release(self._entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if (
            hasattr(self, "_entry") and self._entry in self._runtime.ledger.entries
        ):  # Ctrl-C may have cut __init__ short
            self._runtime.abandoned.append(self._entry)

    def __reduce__(self) -> Any:
        raise TypeError("a Sequence cannot be copied or pickled; use fork() or snapshot()")

    def _open_entry(self) -> Entry:
        if self._entry not in self._runtime.ledger.entries:
            raise ParameterError("sequence", "this sequence is closed")
        return self._entry

    def _history(self) -> History:
        with self._runtime.lock:
            return self._runtime.enter().history(self._open_entry())


def entries_of(runtime: Runtime, sequences: list[Any], idle_rows: bool = False) -> list[Any]:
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
        elif sequence._entry not in runtime.ledger.entries:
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
    """Stops early at a member that is no sequence, which `entries_of` then refuses."""
    try:
        members = iter(sequences)
    except TypeError:
        message = f"sequences must be a list of sequences, not {type(sequences).__name__}"
        raise ParameterError("sequences", message) from None
    found = []
    for member in members:
        found.append(member)
        if not isinstance(member, Sequence | None):
            break
    return found
