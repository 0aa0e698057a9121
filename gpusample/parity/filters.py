"""Every stage, alone and in chains, on rows that take each path through the kernels."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..rules.filters import FILTERS
from . import inputs
from .inputs import INF, NAN
from .trial import Case, Settings, Trial, seeded

WIDTH = 5003
XTC = {"xtc_probability": 1, "xtc_threshold": 0.02}

BY_STAGE: dict[str, list[Settings]] = {
    "greedy": [{"temperature": 0}, {"top_k": 1}, {"top_k": 1, "temperature": 3, "top_p": 0.5}],
    "no-filter": [{}, *({"temperature": value} for value in (0.7, 1.5, 40, 0.005, 1e-7, 1e7, 1e-38, 1e38))],
    "top-k-few": [{"top_k": k, "temperature": 3} for k in (2, 5, 50, 64, 127, 128)],
    "top-k-hundreds": [{"top_k": k, "temperature": 5} for k in (129, 256, 257, 500, 1000)],
    "top-k-thousands": [{"top_k": k, "temperature": 9} for k in (1024, 1025, 2000, 2049, 4500, WIDTH, 2**30)],
    "top-p": [
        *({"top_p": p, "temperature": t} for p, t in ((0.9, 0.7), (0.5, 1), (0.95, 1.5), (0.999999, 1))),
        {"top_p": 0.9, "min_p": 0.05},
        {"top_p": 0.9, "temperature": 2, "order": ["top_p"]},
        {"top_p": 0.3, "min_keep": 7},
    ],
    "top-p-huge": [
        *({"top_p": p, "temperature": t} for p, t in ((0.9, 4), (0.5, 8), (0.1, 100), (0.02, 1000))),
        {"top_p": 0.6, "min_p": 0.01, "temperature": 4},
        {"top_p": 0.7, "temperature": 6, "min_keep": 2},
    ],
    "top-p-small": [{"top_p": p, "temperature": t} for p in (0, 1e-8, 0.005, 0.011) for t in (1, 30)],
    "min-p": [
        *({"min_p": p} for p in (1, 0.05, 1e-4, 1e-30)),
        {"min_p": 0.05, "temperature": 4},
        {"min_p": 0.05, "temperature": 4, "order": ["min_p"]},
        {"min_p": 0.9, "min_keep": 300, "temperature": 3},
    ],
    "typical-p": [
        *({"typical_p": p, "temperature": t} for p, t in ((0, 1), (0.2, 1), (0.9, 1), (0.5, 3))),
        {"typical_p": 0.1, "min_keep": 20},
        {"typical_p": 0.4, "top_k": 40},
        {"typical_p": 0.3, "temperature": 0, "order": ["typical_p"]},
    ],
    "top-n-sigma": [
        *({"top_n_sigma": n, "temperature": 2} for n in (0.01, 1, 3.5, 1e30)),
        {"top_n_sigma": 1.5, "top_k": 60, "order": ["top_k"]},
    ],
    "epsilon": [
        *({"epsilon_cutoff": value} for value in (1, 0.02, 3e-4, 1e-9)),
        {"epsilon_cutoff": 0.5, "min_keep": 4},
        {"epsilon_cutoff": 2e-4, "temperature": 3},
    ],
    "eta": [
        *({"eta_cutoff": value} for value in (1, 0.05, 2e-3, 1e-9)),
        {"eta_cutoff": 0.9, "min_keep": 200},
        {"eta_cutoff": 3e-3, "temperature": 3},
    ],
    "xtc": [
        XTC,
        {**XTC, "xtc_probability": 0.5},
        *({**XTC, "xtc_threshold": value} for value in (0, 1e-4, 0.6)),
        {**XTC, "top_k": 10, "min_keep": 8},
        {**XTC, "temperature": 0, "order": ["xtc"]},
        {**XTC, "top_k": 30, "top_p": 0.8, "order": ["xtc"]},
    ],
    "dynatemp": [
        {"dynatemp_range": 0.5},
        {"dynatemp_range": 2, "dynatemp_exponent": 2.5, "top_p": 0.9},
        {"dynatemp_range": 1, "dynatemp_exponent": 0, "temperature": 0},
        {"dynatemp_range": 1, "dynatemp_exponent": 1000},
        {"dynatemp_range": 0.7, "top_k": 40, "order": ["top_k"]},
        {"dynatemp_range": 0.7, "min_p": 1, "order": ["min_p"]},
    ],
}

LLAMA_CPP_ORDER = ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature")

# One of each kind, for cases that vary something else.
ASSORTED: list[Settings] = [
    {"temperature": 0},
    {"temperature": 1.3},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"temperature": 2, "top_k": 1000},
    {"temperature": 1.5, "top_p": 0.8},
    {"min_p": 0.05},
    {"typical_p": 0.6},
    {"top_n_sigma": 1.2, "dynatemp_range": 0.5},
    {"epsilon_cutoff": 1e-4, "eta_cutoff": 1e-3},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05, **XTC, "order": LLAMA_CPP_ORDER},
]

# The golden tokens of `orders` pin these, whatever other filters there are.
_ORDER = (
    "temperature",
    "top_n_sigma",
    "top_k",
    "top_p",
    "min_p",
    "typical_p",
    "epsilon_cutoff",
    "eta_cutoff",
    "xtc",
)
_EVERY_STAGE: Settings = {
    "temperature": 1.7, "top_n_sigma": 4, "top_k": 300, "top_p": 0.97, "min_p": 0.001, "typical_p": 0.95,
    "epsilon_cutoff": 1e-4, "eta_cutoff": 1e-3, **XTC,
}  # fmt: skip


def _stage(settings: list[Settings], trial: Trial) -> None:
    trial.alone_and_mixed(np.vstack([inputs.peaked(1, 3, WIDTH), inputs.bell(3, 1, WIDTH, 1)]), settings)


def _examples(examples: Iterable[Mapping[str, Any]], trial: Trial) -> None:
    """A filter's own, also on rows of ties and of special values."""
    settings = [dict(each) for each in examples]
    _stage(settings, trial)
    awkward = np.vstack(
        [np.zeros((1, WIDTH), np.float32), inputs.levels(13, 1, WIDTH, 24), special_rows(WIDTH)]
    )
    trial.alone_and_mixed(awkward, settings)


def _orders(trial: Trial) -> None:
    """Each stage comes first twice."""
    orders = [[*stages[at:], *stages[:at]] for stages in (_ORDER, _ORDER[::-1]) for at in range(len(_ORDER))]
    params = seeded(
        {**_EVERY_STAGE, "order": order, "dynatemp_range": index % 2, "min_keep": 1 + index % 3}
        for index, order in enumerate(orders)
    )
    trial.every_way(inputs.peaked(4, len(params), WIDTH), params)


def _rows(make: Callable[[], Any], trial: Trial) -> None:
    trial.alone_and_mixed(make(), ASSORTED)


def special_rows(width: int) -> Any:
    """NaN, infinities, the values that count as them, subnormals and signed zeros."""
    logits = inputs.peaked(5, 9, width)
    logits[0, ::7], logits[0, 1::3] = NAN, -INF
    logits[1, [3, width // 2, width - 1]] = INF, 1e30, 3e38
    logits[2] = -INF
    logits[3] = NAN
    logits[4, :-1] = -1e30
    logits[5] = np.array([0, -0.0, 1e-40, -1e-45, 2e-38, -2e-38], np.float32)[inputs.integers(6, width, 6)]
    logits[6] *= np.float32(2.0**97)
    logits[7, ::2] = INF
    logits[8].view(np.uint32)[-1] = 0xFFC00001  # a negative NaN
    return logits


def _special(trial: Trial) -> None:
    logits = special_rows(WIDTH)
    for params in seeded(ASSORTED):
        trial.every_way(logits, [params] * len(logits))


def _logprobs(trial: Trial) -> None:
    logits = np.vstack(
        [inputs.peaked(7, 4, WIDTH), inputs.levels(9, 2, WIDTH, 3), special_rows(WIDTH)[[1, 4]]]
    )
    for mode in ("raw", "processed"):
        for count in (0, 20, 256):
            trial.sample(logits, seeded(ASSORTED[:8], logprobs=count, logprobs_mode=mode))
    asks: list[Settings] = [
        {},
        {"logprobs": 0},
        {"logprobs": 9, "logprobs_mode": "processed"},
        {"logprobs": 2},
    ]
    trial.sample(logits, seeded({**ASSORTED[row], **asks[row % 4]} for row in range(8)))


_ROWS: dict[str, Callable[[], Any]] = {
    "all-equal": lambda: np.full((2, WIDTH), -2.5, np.float32),
    "all-equal-40001": lambda: np.zeros((1, 40_001), np.float32),
    "three-levels": lambda: inputs.levels(10, 2, WIDTH, 3),
    "ties-at-every-cut": lambda: np.rint(inputs.peaked(11, 3, WIDTH)),
    "ties-of-hundreds": lambda: inputs.levels(13, 2, WIDTH, 24),
    "adjacent-floats": lambda: inputs.adjacent(14, 2, WIDTH, 700),
    "flat-40001": lambda: inputs.bell(15, 1, 40_001, 2**-10),
    "peaked-40001": lambda: inputs.peaked(16, 2, 40_001),
    "rising-and-falling": lambda: np.outer([1 / 256, -1 / 256], np.arange(WIDTH)).astype(np.float32),
    "far-from-zero": lambda: inputs.peaked(18, 2, WIDTH) + np.array([[1e6], [-3e4]], np.float32),
    "steep": lambda: inputs.peaked(20, 2, WIDTH) * np.float32(64),
}

CASES: dict[str, Case] = {
    **{name: partial(_stage, settings) for name, settings in BY_STAGE.items()},
    **{
        name.replace("_", "-"): partial(_examples, each.examples)
        for name, each in FILTERS.items()
        if each.examples
    },
    "orders": _orders,
    **{name: partial(_rows, make) for name, make in _ROWS.items()},
    "nan-and-infinities": _special,
    "logprobs": _logprobs,
}
