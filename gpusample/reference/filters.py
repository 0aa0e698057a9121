"""The stages, one function each."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..operands import Operands, active_stages, operands_of
from . import exact, noise
from .exact import HUGE, F, Floats, saturate
from .scores import Row, scores_of
from .survivors import Survivors, count_to_reach

SPREAD_BITS = 20  # top-n-sigma counts distances from the best in this many bits
COLDEST = F(1e-37)  # the least dynamic temperature that has a reciprocal


def first(survivors: Survivors, _: Operands) -> Survivors:
    return survivors.keep(1)


def temperature(survivors: Survivors, operands: Operands) -> Survivors:
    return replace(survivors, scale=operands.scale, temperature=operands.temperature)


def dynatemp(survivors: Survivors, operands: Operands) -> Survivors:
    if len(survivors) == 1:
        return survivors
    entropy = exact.log(survivors.total) + survivors.mean_depth
    ratio = np.minimum(entropy * exact.reciprocal(exact.log(F(len(survivors)))), F(1))
    if ratio > 0:
        share = exact.exp(saturate(operands.dynatemp_exponent * exact.log(ratio)))
    else:
        share = F(operands.dynatemp_exponent == 0)
    chosen = saturate(operands.dynatemp_low + saturate(operands.dynatemp_span * share))
    if chosen == 0:
        return survivors.keep(1)
    chosen = np.maximum(chosen, COLDEST)
    return replace(survivors, scale=exact.reciprocal(chosen), temperature=chosen)


def _deviation(scores: Floats) -> Floats:
    """The population standard deviation of descending scores, from exact sums of integers."""
    gaps = saturate(scores[0] - scores)
    if gaps[-1] == 0:
        return F(0)
    power = min(SPREAD_BITS - 1 - ((int(exact.bits_of(gaps[-1])) >> 23) - 127), 126)
    steps = (saturate(gaps * F(2.0**power)) + F(0.5)).astype(np.int64)
    per_token = exact.reciprocal(F(len(scores)))
    steps -= int(exact.to_float(steps.sum()) * per_token)
    mean = F(steps.sum()) * per_token
    variance = exact.to_float(np.dot(steps, steps)) * per_token - mean * mean
    return saturate(exact.sqrt(variance) * F(2.0**-power)) if variance > 0 else F(0)


def top_n_sigma(survivors: Survivors, operands: Operands) -> Survivors:
    return survivors.keep(survivors.count_within(saturate(-operands.sigmas * _deviation(survivors.scores))))


def top_k(survivors: Survivors, operands: Operands) -> Survivors:
    kth = survivors.scores[min(operands.top_k, len(survivors)) - 1]
    return survivors.keep(int(np.count_nonzero(survivors.scores >= kth)))


def top_p(survivors: Survivors, operands: Operands) -> Survivors:
    return survivors.keep(max(count_to_reach(survivors.masses, operands.top_p), operands.min_keep))


def min_p(survivors: Survivors, operands: Operands) -> Survivors:
    return survivors.keep(max(survivors.count_above(operands.log_min_p), operands.min_keep))


def typical_p(survivors: Survivors, operands: Operands) -> Survivors:
    distances = np.abs(saturate(survivors.z + survivors.mean_depth))
    nearest = np.argsort(distances)
    count = max(count_to_reach(survivors.masses[nearest], operands.typical_p), operands.min_keep)
    kept = np.flatnonzero(distances <= distances[nearest[min(count, len(survivors)) - 1]])
    return survivors.keep(kept[-1] + 1, start=kept[0])


def _count_by_weight(survivors: Survivors, weight: Floats) -> int:
    return survivors.count_above(exact.log(saturate(weight)))


def epsilon_cutoff(survivors: Survivors, operands: Operands) -> Survivors:
    return survivors.keep(
        max(_count_by_weight(survivors, operands.epsilon * survivors.total), operands.min_keep)
    )


def eta_cutoff(survivors: Survivors, operands: Operands) -> Survivors:
    weight = np.minimum(operands.eta * survivors.total, operands.sqrt_eta * exact.exp(-survivors.mean_depth))
    return survivors.keep(max(_count_by_weight(survivors, weight), operands.min_keep))


def xtc(survivors: Survivors, operands: Operands) -> Survivors:
    dropped = _count_by_weight(survivors, operands.xtc_threshold * survivors.total) - 1
    if dropped < 1 or len(survivors) - dropped < operands.min_keep:
        return survivors
    return survivors.keep(len(survivors), start=dropped)


_STAGES: dict[str, Callable[[Survivors, Operands], Survivors]] = {
    stage.__name__: stage
    for stage in (
        first, temperature, dynatemp, top_n_sigma, top_k, top_p, min_p, typical_p, epsilon_cutoff,
        eta_cutoff, xtc,
    )
}  # fmt: skip


def survivors_of(row: Row) -> Survivors:
    """The tokens that the row draws from. There may be none."""
    operands, stages = operands_of(row.params), active_stages(row.params)
    scores = scores_of(row)
    opening = next((stage for stage in stages if stage != "temperature"), "")
    columns = exact.rank_order(scores, {"first": 1, "top_k": operands.top_k}.get(opening))
    survivors = Survivors(columns, scores[columns])
    if scores.max() == -HUGE:
        return survivors
    for stage in stages:
        if stage != "xtc" or noise.coin(row.seed, row.position, noise.Stream.XTC) < operands.xtc_probability:
            survivors = _STAGES[stage](survivors, operands)
    return survivors
