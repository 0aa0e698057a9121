"""Rows so wide that several workgroups split their long passes."""

from functools import partial

import numpy as np

from . import inputs
from .filters import XTC, special_rows
from .trial import Case, Settings, Trial, seeded

WIDTH = 16_411

UNBOUNDED: list[Settings] = [
    {"top_n_sigma": 1},
    {"typical_p": 0.9},
    {"typical_p": 0.5, "temperature": 3, "min_keep": 3000},
    {"eta_cutoff": 1e-3},
    {"dynatemp_range": 0.9, "top_p": 0.8},
    {**XTC, "temperature": 2},
    {"top_k": 5000, "top_p": 0.99, "temperature": 4},
    {"mirostat_tau": 5},
    {"adaptive_target": 0.1},
    {"top_n_sigma": 9, "epsilon_cutoff": 1e-9, "eta_cutoff": 1e-9, "dynatemp_range": 0.5, **XTC},
]


def _alone(trial: Trial) -> None:
    logits = np.vstack([inputs.peaked(500, 1, WIDTH), inputs.bell(502, 1, WIDTH)])
    for params in seeded(UNBOUNDED):
        trial.sample(logits, [params] * 2)


def _beside_shortcuts(rules: Settings, trial: Trial) -> None:
    """Rows that the shortcuts finish, and rows of ties that they leave."""
    params = seeded([*UNBOUNDED[:6], {"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}], **rules)
    sampler, rows = trial.sampler(WIDTH), len(params)
    sequences = [sampler.add(each, range(0, WIDTH, 40)) for each in params]
    trial.step(sampler, inputs.levels(503, rows, WIDTH, 2), sequences, return_kept=bool(rules))
    trial.step(sampler, special_rows(WIDTH)[:rows], sequences)


def _drafts(trial: Trial) -> None:
    """The second row's draft leaves no excess, and so it draws twice."""
    sampler, logits = trial.sampler(WIDTH), inputs.bell(504, 4, WIDTH).reshape(2, 2, WIDTH)
    sequences = [sampler.add(params) for params in seeded([{}, {"dynatemp_range": 0.5}])]
    q = np.full((2, 1, WIDTH), 1 / 8192, np.float32)
    q[1] = 4
    trial.verify(sampler, logits, sequences, [[7], [7]], draft_probs=q)


CASES: dict[str, Case] = {
    "alone": _alone,
    "mixed": partial(_beside_shortcuts, {}),
    "mixed-with-rules": partial(_beside_shortcuts, {"presence_penalty": -3, "logprobs": 1}),
    "drafts": _drafts,
}
