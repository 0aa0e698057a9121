"""Trees of drafts, block verification, and the drafter."""

from functools import partial
from typing import Any

import numpy as np

from ..sampler import Sampler
from ..sequence import Sequence
from . import histories, inputs, steering
from .inputs import INF, NAN
from .scenarios import LIKELY, WIDTH, A, B, C, advance, drafts_for, likely_logits, open_all
from .trial import Case, Settings, Trial

RULES: dict[str, list[Settings]] = {
    "chat": [{"top_k": 20, "top_p": 0.99, "typical_p": 1}] * 3,
    "filters": [{}] * 10,
    "histories": [rule for rules in histories.RULES.values() for rule in rules[1::2]],
    "steering": [rule for rules in steering.RULES.values() for rule in rules[1::3]],
}


def _tree(sampler: Sampler, sequences: list[Sequence], logits: Any, key: int) -> tuple[Any, Any]:
    """A random tree with a planted path of plain decoding's tokens, perhaps behind an equal sibling."""
    rows, length = len(sequences), logits.shape[1] - 1
    drafts = np.array([*LIKELY, -1, WIDTH])[inputs.integers(key, (rows, length), 8)]
    parents = inputs.integers(key + 1, (rows, length), 1 << 20) % np.arange(1, length + 1) - 1
    planted = np.arange(key % 2, length, 3)
    drafts[:, planted] = drafts_for(sampler, sequences, logits[:, [0, *(planted + 1)]], key)
    parents[:, planted] = [-1, *planted[:-1]]
    return drafts, parents


def _trees(rules: list[Settings], trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences, rows = open_all(sampler, rules), len(rules)
    for key, length in ((400, 8), (403, 2), (405, 11)):
        logits = likely_logits(key, rows * (length + 1)).reshape(rows, length + 1, WIDTH)
        drafts, parents = _tree(sampler, sequences, logits, key)
        options: dict[str, Any] = {"parents": parents.astype(np.int32) if length == 8 else parents}
        if length == 11:
            options |= {"mask": inputs.integers(key, logits.shape, 12) > 0, "return_kept": True}
            options["mask"][1, 2] = options["mask"][2, 0] = False
            logits[0, 2, 5] = logits[1, 1, 5] = NAN
        trial.verify(sampler, logits, sequences, drafts, **options)
        advance(trial, sampler, sequences, key + 1)
    trial.histories(sequences)


def _blocks(rules: list[Settings], trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences, rows = open_all(sampler, rules), len(rules)
    for key, length in ((420, 4), (422, 1), (424, 6)):
        logits = likely_logits(key, rows * (length + 1)).reshape(rows, length + 1, WIDTH)
        q = inputs.integers(key, (rows, length, WIDTH), 4).astype(np.float32) / 16384
        q[..., LIKELY] = inputs.integers(key + 1, (rows, length, len(LIKELY)), 120) / 256
        q[0, :, :2], q[1, -1] = (NAN, -1), 4  # the last leaves no excess to draw from
        options: dict[str, Any] = {"draft_probs": q, "method": "block"}
        drafts = drafts_for(sampler, sequences, logits, key)
        if length == 6:
            options |= {"mask": inputs.integers(key, logits.shape, 12) > 0, "return_kept": True}
            options["mask"][1, 2] = options["mask"][2, 0] = False
            logits[0, 1, 5], logits[0, 0, LIKELY[:2]] = NAN, INF
        trial.verify(sampler, logits, sequences, drafts, **options)
        advance(trial, sampler, sequences, key + 1)
    trial.histories(sequences)


def _drafter(trial: Trial) -> None:
    sampler, block = trial.sampler(WIDTH), inputs.integers(440, 300, WIDTH).tolist()
    prompts = [(), [A], [A, A], [A, B, C, 9, A, B, 5000, 7, C, A, B], [A] * 3000, [A, B, C] * 400]
    prompts += [[*block, 1, *block[20:], 2, *block[60:], 3, *block], [*block, *[A, B] * 2000, *block[:9]]]
    prompts += [inputs.integers(441, 5000, kinds).tolist() for kinds in (2, 7, 1000)]
    sequences = [each for prompt in prompts for each in open_all(sampler, [{}], prompt)]
    for count, min_match in ((4, 2), (64, 1), (1, 5), (7, 256)):
        advance(trial, sampler, sequences[-3:], 442 + count)
        trial.draft(sampler, sequences, count, min_match)


CASES: dict[str, Case] = {
    **{f"tree-{name}": partial(_trees, rules) for name, rules in RULES.items()},
    **{f"block-{name}": partial(_blocks, rules) for name, rules in RULES.items()},
    "drafter": _drafter,
}
