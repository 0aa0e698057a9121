"""Pairs of inputs a hair apart that give different tokens. Random inputs almost never land on one.

Each pair is found by bisection on the reference.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from ..params import SamplingParams
from ..rules import noise
from ..stateless import sample
from . import inputs
from .filters import WIDTH
from .trial import Case, Settings, Trial

SEED = 7
# (position, token) under SEED, found by search: the first word of the noise is all zeros, or all ones.
LUCKIEST = (559_496, 2510)
UNLUCKIEST = (573_003, 875)

# name: the parameter to bisect, its range, the other settings, and the rank of the token on the edge.
_CUTS: dict[str, tuple[str, float, float, Settings, int]] = {
    "top-p": ("top_p", 0, 1, {"temperature": 0.7}, 4),
    "top-p-hundreds": ("top_p", 0, 1, {"temperature": 3}, 400),
    "top-p-huge": ("top_p", 0, 1, {"temperature": 8}, 3500),
    "top-p-after-top-k": ("top_p", 0, 1, {"top_k": 50}, 12),
    "top-p-before-temperature": ("top_p", 0, 1, {"temperature": 2, "order": ["top_p"]}, 20),
    "min-p": ("min_p", 0, 1, {"temperature": 1.3}, 15),
    "min-p-huge": ("min_p", 0, 1, {"temperature": 8}, 3500),
    "min-p-after-top-p": ("min_p", 0, 1, {"top_p": 0.99}, 9),
    "typical-p": ("typical_p", 0, 1, {}, 25),
    "typical-p-head": ("typical_p", 0, 1, {"top_k": 50, "temperature": 2}, 0),
    "typical-p-huge": ("typical_p", 0, 1, {"temperature": 8}, 4500),
    "top-n-sigma": ("top_n_sigma", 2**-10, 16, {"temperature": 2}, 30),
    "epsilon": ("epsilon_cutoff", 0, 1, {}, 18),
    "eta": ("eta_cutoff", 0, 1, {}, 22),
    "xtc-threshold": ("xtc_threshold", 0, 1, {"xtc_probability": 1}, 3),
    "xtc-coin": ("xtc_probability", 0, 1, {"xtc_threshold": 0.02, "top_k": 40}, 0),
}
_DRAWS: dict[str, Settings] = {
    "no-filter": {},
    "temperature": {"temperature": 1.7},
    "top-k": {"top_k": 50, "temperature": 0.7},
    "top-p": {"top_p": 0.95, "temperature": 2},
    "dynatemp": {"dynatemp_range": 0.5},
}


def _token(row: Any, params: SamplingParams, position: int) -> int:
    return sample(row, params, position=position, backend="cpu", plan="sort").tolist()[0]


def _flip(holds: Callable[[int], bool], low: int, high: int) -> int:
    """An integer at which `holds` differs from what it is just below."""
    at_low = holds(low)
    if holds(high) == at_low:
        raise AssertionError("the case has no near-tie")
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) == at_low else (low, middle)
    return high


def _lucky_position(token: int) -> int:
    """Where the token's noise is large enough to win, if a filter lets it."""
    words = noise.philox((token >> 2, 0, np.arange(1 << 17), noise.Stream.DRAW), SEED)
    return int(words[token & 3].argmin())


@cache
def _around_cut(name: str) -> tuple[Any, list[SamplingParams], int]:
    parameter, low, high, others, rank = _CUTS[name]
    row = inputs.peaked(70, 1, WIDTH)
    token = int(np.argsort(-row[0], kind="stable")[rank])
    position, steps = _lucky_position(token), 1 << 34

    def params_at(step: int) -> SamplingParams:
        settings: Settings = {**others, parameter: low + (high - low) * step / steps}
        return SamplingParams(seed=SEED, **settings)

    edge = _flip(lambda step: _token(row, params_at(step), position) == token, 0, steps)
    params = [params_at(edge + offset) for offset in (-(1 << 14), -(1 << 9), -1, 0, 1 << 9, 1 << 14)]
    return row.repeat(len(params), axis=0), params, position


def _cut(name: str, trial: Trial) -> None:
    logits, params, position = _around_cut(name)
    trial.every_way(logits, params, position=position)


def _top_k(trial: Trial) -> None:
    """The token after the k-th is one float below it, level with it, or one above."""
    row = inputs.peaked(70, 1, WIDTH)
    order = np.argsort(-row[0], kind="stable")
    for k in (2, 50, 1000, 3000):
        logits = row.repeat(3, axis=0)
        logits.view(np.int32)[:, order[k]] = row.view(np.int32)[0, order[k - 1]] + np.arange(-1, 2)
        params = SamplingParams(seed=SEED, top_k=k, temperature=8)
        trial.every_way(logits, [params] * 3, position=_lucky_position(int(order[k])))


def _around_win(row: Any, token: int, params: SamplingParams, position: int) -> Any:
    """Rows in which the token's logit is the least that wins, and the floats around that."""

    def rows_at(*bits: int) -> Any:
        rows = row.repeat(len(bits), axis=0)
        rows.view(np.int32)[:, token] = bits
        return rows

    low, high = np.array([2**-4, 64], np.float32).view(np.int32).tolist()
    edge = _flip(lambda bits: _token(rows_at(bits), params, position) == token, low, high)
    return rows_at(*range(edge - 2, edge + 2))


@cache
def _around_draws(name: str) -> tuple[Any, SamplingParams]:
    params, row = SamplingParams(seed=SEED, **_DRAWS[name]), inputs.peaked(72, 1, WIDTH)
    tokens = (0, 1234, 2501, WIDTH - 1)
    return np.vstack([_around_win(row, token, params, at) for at, token in enumerate(tokens)]), params


def _draw(name: str, trial: Trial) -> None:
    logits, params = _around_draws(name)
    for each in (params, params.replace(logprobs=1, logprobs_mode="processed")):
        trial.sample(logits, [each] * len(logits), position=np.arange(len(logits)) // 4)


def _extreme_noise(position: int, token: int, trial: Trial) -> None:
    """The second word decides the noise here, and a ban holds however large it is."""
    row = inputs.bell(74, 1, WIDTH, 1) + np.float32(24)
    for params in (SamplingParams(seed=SEED), SamplingParams(seed=SEED, min_p=1e-30)):
        logits = _around_win(row, token, params, position)
        trial.every_way(logits, [params] * len(logits), position=position)
        trial.sample(logits, [params] * len(logits), position=position, mask=np.arange(WIDTH) != token)


CASES: dict[str, Case] = {
    "top-k": _top_k,
    **{name: partial(_cut, name) for name in _CUTS},
    **{f"draw-{name}": partial(_draw, name) for name in _DRAWS},
    "uniform-near-0": partial(_extreme_noise, *LUCKIEST),
    "uniform-near-1": partial(_extreme_noise, *UNLUCKIEST),
}
