"""Users' own stages: every reading, operation and outcome, also where a value is undefined or extreme."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..rules.stage_tracing import stage
from . import inputs
from .filters import special_rows
from .scenarios import WIDTH, steps, verification
from .trial import Case, Settings, Trial

_Function = Callable[[Any], Any]
_STAGES: list[_Function] = [
    lambda s: s.with_p_at_least(0.2 * s.best_p * s.best_p),
    lambda s: s.with_p_at_least(s.minimum(0.01, 0.1 * s.exp(-s.entropy))),
    lambda s: s.with_score_at_least(s.best_score - 1.5 * s.std_score),
    lambda s: s.with_score_at_least((s.mean_score + s.best_score) / 2),
    lambda s: s.first(s.sqrt(s.count) + s.position / 3),
    lambda s: s.with_mass(1 - 1 / (2 + s.log(s.count))),
    lambda s: s.at_temperature(s.where(s.entropy > 2, 0.5, s.maximum(s.entropy, 1.25))),
    lambda s: s.at_temperature(s.where(s.position == 1, 0, 3) * (s.count >= 2)),
]
_EXTREMES: list[_Function] = [
    *(lambda s, x=x: s.with_p_at_least(x) for x in (2, -1, float("nan"))),
    *(lambda s, x=x: s.first(x) for x in (-3, 1e30)),
    *(lambda s, x=x: s.with_mass(x) for x in (-1, 1)),
    lambda s: s.with_score_at_least(1 / (s.count - s.count)),
    lambda s: s.first((s.count - s.count) / 0),
    lambda s: s.first(s.where(s.log(-s.best_p) < 0, 2, 3)),
    lambda s: s.first(s.where(s.count != 0, 3, s.sqrt(-1))),
    lambda s: s.at_temperature(s.exp(s.best_score * 100) * 1e-38),
    lambda s: s.at_temperature(s.best_p * 1e-37),
]
# Values that become the temperature, so that the logprobs show each of their bits.
_VALUES: list[_Function] = [
    lambda s: abs(s.mean_score) / (s.std_score + 1e-37),
    lambda s: s.entropy / -s.best_score * -1,
    lambda s: s.sqrt(s.best_p * 1e-29) * 1e15 + s.log(s.best_p) * s.log(0) / 1e30,
    lambda s: s.position / 1e9,
]


def _with(*functions: _Function, **settings: Any) -> Settings:
    return {"stages": [stage(each, name=f"own{index}")() for index, each in enumerate(functions)], **settings}


def _rows() -> Any:
    return np.vstack([inputs.peaked(400, 2, WIDTH), inputs.levels(402, 1, WIDTH, 24)])


def _alone(functions: list[_Function], trial: Trial) -> None:
    trial.alone_and_mixed(np.vstack([_rows(), special_rows(WIDTH)]), map(_with, functions))


def _in_chains(trial: Trial) -> None:
    after_top_k = [_with(each, temperature=1.5, top_k=k) for each in _STAGES for k in (30, 500)]
    chains = [
        _with(*_STAGES[4:], top_p=0.95, order=["own2", "top_p", "own0"]),
        _with(*_STAGES[:4], min_keep=5, min_p=0.001, order=["min_p", "own3"]),
        _with(_STAGES[6], _STAGES[0], temperature=0, xtc_probability=1, order=["own0", "xtc"]),
        _with(_STAGES[2], top_k=40, mirostat_tau=2),
    ]
    trial.alone_and_mixed(_rows(), [*after_top_k, *chains])


def _arithmetic(trial: Trial) -> None:
    functions = [lambda s, value=value: s.at_temperature(value(s)) for value in _VALUES]
    settings = [_with(each, logprobs=4, logprobs_mode="processed", seed=1) for each in functions]
    trial.alone_and_mixed(_rows() * np.float32(0.37), settings)


CASES: dict[str, Case] = {
    "alone": partial(_alone, _STAGES),
    "extremes": partial(_alone, _EXTREMES),
    "chains": _in_chains,
    "arithmetic": _arithmetic,
    "steps": partial(steps, list(map(_with, _STAGES))),
    "verify-probs": partial(verification, list(map(_with, _STAGES)), True),
}
