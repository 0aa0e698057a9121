"""One request's place in a `ShardedSampler`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, Self

from ...params import SamplingParams
from ...rules.declared import FIELD_CHECKS
from ...sequence import Sequence
from .needs import scouts_params

if TYPE_CHECKING:
    from .team import Team


def refuse_attribute(instance: object, name: str, unsharded: type) -> NoReturn:
    kind = type(instance).__name__
    if hasattr(unsharded, name):
        raise AttributeError(f"{kind} does not offer {name}; gather the logits and use a Sampler")
    raise AttributeError(f"{kind!r} object has no attribute {name!r}")


class ShardedSequence:
    """As `Sequence`. Every rank must call `update` and `fork`; the rest waits for no other rank."""

    def __init__(self, team: Team, drawer: Sequence) -> None:
        self._team, self._tokens = team, drawer.tokens
        self._serial, self._drawer, self._scout = team.serial, drawer, _scout_for(drawer)

    @property
    def params(self) -> SamplingParams:
        return self._drawer.params

    @property
    def seed(self) -> int:
        """The seed in use, which is the same on every rank."""
        return self._drawer.seed

    @property
    def position(self) -> int:
        return self._drawer.position

    @property
    def tokens(self) -> list[int]:
        return self._drawer.tokens

    def update(self, params: SamplingParams) -> None:
        """Changes the parameters. The history stays, and so does the seed unless `params` names one."""
        with self._team.opening("update") as facts:
            drawer = self._drawer.fork(self.seed)  # the ranks may yet disagree
            drawer.update(params)
            scout = _scout_for(drawer)
            facts |= {"sequence": self._label(), **params.to_dict()}
            changed = {"_serial": self._team.serial, "_drawer": drawer, "_scout": scout}
        vars(self).update(changed)

    def fork(self, seed: int | None = None) -> ShardedSequence:
        """A copy that goes its own way, with `seed` or a fresh one."""
        with self._team.opening("fork") as facts:
            seed = FIELD_CHECKS["seed"]("seed", seed)
            drawer = self._drawer.fork(self._team.fresh_seed())
            drawer.update(self.params.replace(seed=seed))
            facts |= {"sequence": self._label(), "seed": seed}
            return ShardedSequence(self._team, drawer)

    def snapshot(self) -> dict[str, Any]:
        """For the `restore` of a `Sampler` or a `ShardedSampler`."""
        return self._drawer.snapshot()

    def close(self) -> None:
        with self._team.lock:
            self._drawer.close()
            self._scout.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError("a ShardedSequence cannot be copied or pickled; use fork() or snapshot()")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            refuse_attribute(self, name, Sequence)

    def _label(self) -> str:
        """The ranks agreed on every change to it, so equal labels mean equal parameters and histories."""
        return f"#{self._serial} at {len(self._tokens)}"

    def _has_stopped(self) -> bool:
        return bool(self._tokens) and self._tokens[-1] in self.params.stop_token_ids


def _scout_for(drawer: Sequence) -> Sequence:
    """A twin with the same history, which finds this rank's candidates."""
    scout = drawer.fork(0)
    scout.update(scouts_params(drawer.params))
    return scout
