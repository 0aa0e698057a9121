"""What a case can put a list of settings through, each as a sequence."""

from typing import Any

import numpy as np

from ..sampler import Sampler
from ..sequence import Sequence
from . import inputs
from .filters import ASSORTED
from .inputs import NAN
from .trial import Settings, Trial, seeded

WIDTH = 1301
# Few tokens are likely, so that histories repeat themselves.
LIKELY = A, B, C, D, E, F = 0, 31, 32, 700, 1299, 1300
PROMPT = (A, B, C, 5000, A, B, D, D, E, A, B, C, F, 9, A, B)


def likely_logits(key: int, rows: int) -> Any:
    logits = inputs.bell(key, rows, WIDTH, 1) - np.float32(9)
    logits[:, LIKELY] = inputs.bell(key + 1000, rows, len(LIKELY), 1) + np.float32(0.5)
    return logits


def open_all(sampler: Sampler, rules: list[Settings], prompt: Any = PROMPT) -> list[Sequence]:
    settings = ({**ASSORTED[(row + 1) % len(ASSORTED)], **rule} for row, rule in enumerate(rules))
    return [sampler.add(params, prompt) for params in seeded(settings)]


def advance(trial: Trial, sampler: Sampler, sequences: list[Sequence], key: int, count: int = 1) -> None:
    """Looks at the distribution, and then takes plain steps."""
    trial.step(sampler, likely_logits(key, len(sequences)), sequences, accept=False, return_probs=True)
    for step in range(count):
        trial.step(sampler, likely_logits(key + step, len(sequences)), sequences)


def steps(rules: list[Settings], trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    for prompt, rounds in ((PROMPT, 4), ((), 2)):
        sequences = open_all(sampler, rules, prompt)
        for key in range(rounds):
            advance(trial, sampler, sequences, 100 + 3 * key, 3)
        trial.histories(sequences)


def edits(rules: list[Settings], trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences, rows = open_all(sampler, rules), len(rules)
    advance(trial, sampler, sequences, 140, 2)
    sampler.accept(sequences, np.array([*LIKELY, -1, 5000])[inputs.integers(142, (rows, 9), 8)])
    advance(trial, sampler, sequences, 143)
    sampler.rewind(sequences, [min(row + 1, each.position) for row, each in enumerate(sequences)])
    advance(trial, sampler, sequences, 144, 2)
    sequences += [each.fork(seed=row) for row, each in enumerate(sequences)]
    advance(trial, sampler, sequences[::-1], 146, 2)
    sampler.accept(sequences[:rows], np.array(LIKELY)[inputs.integers(148, (rows, 600), 6)])
    advance(trial, sampler, sequences[1::2], 149)
    sampler.rewind(sequences[:rows], [each.position for each in sequences[:rows]])
    advance(trial, sampler, sequences, 150)
    trial.histories(sequences)


def turnover(rules: list[Settings], trial: Trial) -> None:
    """New parameters, reused slots, and state that leaves the device and comes back."""
    sampler = trial.sampler(WIDTH)
    sequences = open_all(sampler, rules)
    advance(trial, sampler, sequences, 160, 3)
    for sequence, params in zip(sequences, seeded(rules[::-1]), strict=True):
        sequence.update(params)
    advance(trial, sampler, sequences, 163, 2)
    snapshots = [each.snapshot() for each in sequences[:4]]
    for sequence in sequences[:4]:
        sequence.close()
    sequences[:4] = [*open_all(sampler, rules[1:5], ()), *map(sampler.restore, snapshots)]
    advance(trial, sampler, sequences, 165)
    sampler.suspend()
    advance(trial, sampler, sequences, 166, 2)
    trial.histories(sequences)


def in_a_batch(rules: list[Settings], trial: Trial) -> None:
    """Idle rows, and histories that fill up."""
    sampler = trial.sampler(WIDTH)
    sequences = open_all(sampler, rules[:4])
    params = [each.params for each in sequences]
    batch = sampler.batch(4, like=params, max_history=len(PROMPT) + 4)
    for step in range(7):
        batch.assign([None if row == step else each for row, each in enumerate(sequences)])
        trial.record("step of a Batch", params, sampler.step(likely_logits(170 + step, 4), batch))
    trial.histories(sequences)


def drafts_for(sampler: Sampler, sequences: list[Sequence], logits: Any, key: int) -> Any:
    """What plain decoding would draw, with a few wrong tokens and early ends."""
    forks = [each.fork(each.seed) for each in sequences]
    drafts = np.stack(
        [sampler.step(logits[:, at], forks).tokens for at in range(logits.shape[1] - 1)], axis=1
    )
    spoil = inputs.integers(key, drafts.shape, 16)
    return np.select([spoil == 0, spoil == 1, spoil == 2], [C, -1, WIDTH], drafts)


def verification(rules: list[Settings], with_probs: bool, trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences, rows = open_all(sampler, rules), len(rules)
    for key, length in ((180, 4), (182, 1), (184, 7)):
        logits = likely_logits(key, rows * (length + 1)).reshape(rows, length + 1, WIDTH)
        drafts, options = drafts_for(sampler, sequences, logits, key), {}
        if with_probs:
            q = inputs.integers(key, (rows, length, WIDTH), 4).astype(np.float32) / 16384
            q[..., LIKELY] = inputs.integers(key + 1, (rows, length, len(LIKELY)), 80) / 256
            q[0, :, :2], q[1, -1] = (NAN, -1), 4  # the last leaves no excess to draw from
            options["draft_probs"] = q
        if length == 7:
            options["mask"] = inputs.integers(key, logits.shape, 12) > 0
            options["mask"][2, 1] = options["mask"][3, 0] = False
            logits[4, 0, 5] = logits[5, -1, 5] = NAN
        trial.verify(sampler, logits, sequences, drafts, **options)
        advance(trial, sampler, sequences, key + 1)
    trial.verify(sampler, likely_logits(186, rows)[:, None], sequences, np.zeros((rows, 0), np.int32))
    trial.histories(sequences)
