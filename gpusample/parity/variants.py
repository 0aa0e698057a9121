"""Each kind of request in a call of its own, so that even the smallest variant of each kernel runs."""

from functools import partial
from itertools import product

import numpy as np

from . import inputs
from .filters import WIDTH
from .trial import Case, Settings, Trial, seeded

_FILTERS: list[Settings] = [
    {"temperature": 1.5, "top_k": 50, "top_p": 0.9},
    {"temperature": 3, "top_k": 600, "top_p": 0.9},
    {"temperature": 1.5, "top_p": 0.9},
    {"typical_p": 0.8},
]
_RULES: list[Settings] = [
    {},
    {"repetition_penalty": 1.3, "dry_multiplier": 0.8, "dry_allowed_length": 1},
    {"round_bf16": True},
]
_REPORTS: list[Settings] = [{}, {"logprobs": 2}, {"logprobs": 2, "logprobs_mode": "processed"}]


def _requests(dtype: str, trial: Trial) -> None:
    logits, sampler = inputs.peaked(30, 2, WIDTH), trial.sampler(WIDTH)
    likeliest = np.argsort(-logits, axis=1, kind="stable")[:, [0, 1, 2, 0]]
    for params in seeded({**a, **b, **c} for a, b, c in product(_FILTERS, _RULES, _REPORTS)):
        sequences = [sampler.add(params, prompt) for prompt in likeliest]
        trial.step(sampler, inputs.as_type(logits, dtype), sequences)


def _ties(trial: Trial) -> None:
    """They overflow the candidates, so the general kernel takes over from each shortcut."""
    logits = np.zeros((2, WIDTH), np.float32)
    for params in seeded({**a, **b} for a, b in product(_FILTERS[:3], _RULES)):
        trial.sample(logits, [params] * 2, position=[0, 1])


def _rare_stages(trial: Trial) -> None:
    for logits in (inputs.peaked(31, 2, WIDTH), np.zeros((2, WIDTH), np.float32)):
        for params in seeded(
            ({**a, **b} for a, b in product(_FILTERS, _RULES[:2])), mirostat_tau=3, forced_ids={1: 7}
        ):
            trial.sample(logits, [params] * 2, position=[0, 1])


def _large_top_k(trial: Trial) -> None:
    """Its tokens are gathered in scratch, unless so many tie that they find no room."""
    width = 20_011
    logits = np.vstack(
        [inputs.peaked(33, 1, width), inputs.bell(34, 1, width), inputs.levels(35, 1, width, 2)]
    )
    for params in seeded(({**a, **b} for a, b in product([{}, *_FILTERS[2:]], _RULES[:2])), top_k=1800):
        trial.sample(logits, [params] * 3)


def _trees(trial: Trial) -> None:
    logits, sampler = inputs.peaked(32, 3, WIDTH)[None], trial.sampler(WIDTH)
    drafts = np.argsort(-logits[:, 0], kind="stable")[:, :2]
    for params in seeded({**a, **b} for a, b in product(_FILTERS, _RULES)):
        trial.verify(sampler, logits, [sampler.add(params)], drafts, parents=[-1, -1])


CASES: dict[str, Case] = {
    **{dtype: partial(_requests, dtype) for dtype in ("float32", "float16", "bfloat16")},
    "ties": _ties,
    "trees": _trees,
    "rare-stages": _rare_stages,
    "large-top-k": _large_top_k,
}
