"""The tokens still in the running, and the measures that filters take of them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from . import exact
from .exact import HUGE, F, Floats, saturate

_ONE = F(1)
SHARPNESS, INVERSE_WIDTH = F(10), F(1 / 0.3)


class Attraction(NamedTuple):
    """Under adaptive-p, z tells how near a token's p is to the target."""

    inverse_total: Floats  # from the weights that the scores give to p
    target: Floats
    offset: Floats  # no token's remoteness is less


def remoteness(p: Floats, target: Floats) -> Floats:
    x = np.abs(saturate(p - target)) * INVERSE_WIDTH
    return saturate(SHARPNESS * saturate(x * x) * exact.reciprocal(_ONE + x))


@dataclass(frozen=True)
class Survivors:
    columns: Any  # in rank order
    scores: Floats
    scale: Floats = _ONE
    temperature: Floats = _ONE  # 1 / scale
    attraction: Attraction | None = None
    forced: bool = False

    def __len__(self) -> int:
        return len(self.columns)

    def keep(self, stop: int, start: int = 0) -> "Survivors":
        if not start and stop >= len(self):
            return self
        return replace(self, columns=self.columns[start:stop], scores=self.scores[start:stop])

    @cached_property
    def z(self) -> Floats:
        if self.scores[0] == HUGE:
            z = np.where(self.scores == HUGE, F(0), -HUGE)
        else:
            z = saturate(saturate(self.scores - self.scores[0]) * self.scale)
        if self.attraction is None:
            return z
        inverse_total, target, offset = self.attraction
        nearness = saturate(offset - remoteness(saturate(exact.exp(z) * inverse_total), target))
        return np.where(z == -HUGE, z, np.minimum(nearness, F(0)))

    @cached_property
    def weights(self) -> Floats:
        return exact.exp(self.z)

    @cached_property
    def masses(self) -> Any:
        return exact.fixed(self.weights)

    @cached_property
    def total(self) -> Floats:
        return exact.from_fixed(self.masses.sum())

    @cached_property
    def mean_depth(self) -> Floats:
        """The expected -z. The entropy is this plus ln(total)."""
        return exact.from_fixed(exact.fixed(self.weights * -self.z).sum()) * exact.reciprocal(self.total)

    @cached_property
    def probabilities(self) -> Floats:
        return saturate(self.weights * exact.reciprocal(self.total))

    def count_within(self, gap: Floats) -> int:
        """How many have score - best >= gap, for a gap <= 0."""
        best = self.scores[0]
        if best == HUGE:
            return int(np.count_nonzero(self.scores == HUGE))
        threshold = saturate(best + gap)
        rounded_down = saturate(threshold - best) < gap
        return int(np.count_nonzero(self.scores > threshold if rounded_down else self.scores >= threshold))

    def count_above(self, z: Floats) -> int:
        """How many have at least this z."""
        if z == -HUGE:
            return len(self)
        return 0 if z > 0 else self.count_within(saturate(z * self.temperature))

    def count_weighing(self, weight: Floats) -> int:
        """How many have at least this weight, exp(z)."""
        return self.count_above(exact.log(saturate(weight)))


def count_to_reach(masses: Any, fraction: int) -> int:
    """How many of `masses`, in order, have less than `fraction` (of 2^32) of their sum ahead."""
    through = masses.cumsum()
    target = max(1, -(-int(through[-1]) * fraction >> 32))
    return int(through.searchsorted(target)) + 1
