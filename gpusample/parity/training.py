"""Kept sets, and the scores of given tokens."""

from functools import partial

import numpy as np

from . import histories, inputs, steering
from .filters import ASSORTED, BY_STAGE, special_rows
from .scenarios import LIKELY, PROMPT, WIDTH, likely_logits, open_all
from .trial import Case, Settings, Trial, seeded

_RUNNING = ("mirostat", "adaptive-p")
_REMEMBERING = [
    rule
    for name, rules in (histories.RULES | steering.RULES).items()
    for rule in rules[2::3]
    if name not in _RUNNING and "mirostat_tau" not in rule
]


def _kept_by_filters(trial: Trial) -> None:
    logits = np.vstack([special_rows(WIDTH), inputs.levels(450, 2, WIDTH, 5), inputs.peaked(451, 2, WIDTH)])
    params = seeded(each for settings in BY_STAGE.values() for each in settings[::2])
    for dtype, shift in (("float32", 0), ("bfloat16", 5)):
        rows = logits[(np.arange(len(params)) + shift) % len(logits)]
        trial.sample(inputs.as_type(rows, dtype), params, return_kept=True)
    for width in (1, 32, 33):
        trial.sample(logits[:, :width], params[: len(logits)], return_kept=True, vocab_start=7)


def _kept_by_rules(trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences = open_all(sampler, [*_REMEMBERING, *(steering.RULES[name][2] for name in _RUNNING)])
    for key in range(460, 463):
        logits = likely_logits(key, len(sequences))
        trial.step(sampler, logits, sequences, return_kept=True, return_probs=key == 461, accept=key != 460)
    trial.histories(sequences)


def _scores(rules: list[Settings], length: int, trial: Trial) -> None:
    rows, params = len(rules), seeded(rules)
    logits = likely_logits(470, rows * length).reshape(rows, length, WIDTH)
    logits[:, 1] = special_rows(WIDTH)[np.arange(rows) % 9]
    tokens = np.array([*LIKELY, *LIKELY, 5, 5000, -1])[inputs.integers(471, (rows, length), 15)]
    trial.score(logits, tokens, params, prompt=PROMPT, return_kept=True)
    mask = inputs.integers(472, (rows, 3, WIDTH), 9) > 0
    trial.score(inputs.as_type(logits[:, :3], "float16"), tokens[:, :3], params, mask=mask)


CASES: dict[str, Case] = {
    "kept-by-filters": _kept_by_filters,
    "kept-by-rules": _kept_by_rules,
    "score-filters": partial(_scores, ASSORTED[:-1], 6),
    "score-rules": partial(
        _scores, [{**ASSORTED[(row + 1) % len(ASSORTED)], **rule} for row, rule in enumerate(_REMEMBERING)], 5
    ),
    "score-long": partial(_scores, [histories.RULES["penalty-windows"][7], histories.RULES["dry"][-1]], 70),
    "score-running": partial(
        _scores,
        [steering.RULES["forced"][5], steering.RULES["mirostat"][3], *steering.RULES["adaptive-p"][2::6]],
        5,
    ),
}
