"""Sequences over many steps: penalties, DRY, bans, stopping, edits and speculative decoding."""

from functools import partial
from typing import Any

import numpy as np

from ..sampler import Sampler
from ..sequence import Sequence
from . import inputs
from .filters import ASSORTED
from .inputs import INF, NAN
from .trial import Case, Settings, Trial, seeded

WIDTH = 1301
# Few tokens are likely, so that histories repeat themselves.
LIKELY = A, B, C, D, E, F = 0, 31, 32, 700, 1299, 1300
PROMPT = (A, B, C, 5000, A, B, D, D, E, A, B, C, F, 9, A, B)
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.4}

RULES: dict[str, list[Settings]] = {
    "penalties": [
        {"repetition_penalty": 1.3},
        {"repetition_penalty": 0.8},
        {"repetition_penalty": 1.1, "repetition_compounds": True},
        {"frequency_penalty": 0.5},
        {"presence_penalty": -0.7},
        *({**PENALTIES, "penalize_prompt": rule} for rule in ("repetition", "all", "none")),
        {"repetition_penalty": 1e30, "repetition_compounds": True, "frequency_penalty": -3e38},
        {},
    ],
    "penalty-windows": [
        {**PENALTIES, "penalty_window": window, "penalize_prompt": rule}
        for window in (0, 1, 5, 20)
        for rule in ("repetition", "all", "none")
    ],
    "dry": [
        {"dry_multiplier": 0.8},
        {"dry_multiplier": 0.3, "dry_allowed_length": 1},
        {"dry_multiplier": 2, "dry_allowed_length": 3, "dry_base": 1},
        {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_window": 7},
        {"dry_multiplier": 1, "dry_window": 0},
        {"dry_multiplier": 1, "dry_allowed_length": 1, "dry_breaker_ids": [C, E, 5000]},
        {"dry_multiplier": 1e30, "dry_base": 1e30},
        {"dry_multiplier": 0.8, **PENALTIES, "logit_bias": {C: 1, D: -INF}},
    ],
    "bans": [
        *({"no_repeat_ngram_size": size} for size in (1, 2, 3, 256)),
        {"bad_words_ids": [[A, B, C], [B, D], [E], [A, A], [C, 5000], [*PROMPT, F], [9, *PROMPT, A]]},
        {"no_repeat_ngram_size": 1, "allowed_token_ids": [A, 1, 2, 3]},
        {"no_repeat_ngram_size": 2, "dry_multiplier": 1, "bad_words_ids": [[B, F]], **PENALTIES},
    ],
    "stopping": [
        {"stop_token_ids": LIKELY},
        *({"stop_token_ids": LIKELY, "min_tokens": count} for count in (1, 4, 100)),
        {"stop_token_ids": [A, B, 5000]},
        {"stop_token_ids": [C], "min_tokens": 5, "allowed_token_ids": [C]},
        {"stop_token_ids": [C], "min_tokens": 5, "allowed_token_ids": [C, 1, 2], "no_repeat_ngram_size": 1},
        {"stop_token_ids": [D, E], "min_tokens": 2, "logprobs": 2, **PENALTIES},
    ],
}
_MIXED: list[Settings] = [
    {},
    PENALTIES,
    {**PENALTIES, "penalty_window": 4, "penalize_prompt": "all", "logprobs": 3},
    {"dry_multiplier": 0.8, "dry_allowed_length": 1, "dry_window": 12},
    {"no_repeat_ngram_size": 2, "logprobs": 2, "logprobs_mode": "processed"},
    {"bad_words_ids": [[A, B], [C, C], [D, E, F]], "repetition_penalty": 1.1, "repetition_compounds": True},
    {"stop_token_ids": [A, D], "min_tokens": 3},
    {**PENALTIES, "penalty_window": 2, "penalize_prompt": "none"},
]


def _logits(key: int, rows: int) -> Any:
    logits = inputs.bell(key, rows, WIDTH, 1) - np.float32(9)
    logits[:, LIKELY] = inputs.bell(key + 1000, rows, len(LIKELY), 1) + np.float32(0.5)
    return logits


def _open(sampler: Sampler, rules: list[Settings], prompt: Any = PROMPT) -> list[Sequence]:
    settings = ({**ASSORTED[(row + 1) % len(ASSORTED)], **rule} for row, rule in enumerate(rules))
    return [sampler.add(params, prompt) for params in seeded(settings)]


def _advance(trial: Trial, sampler: Sampler, sequences: list[Sequence], key: int, steps: int = 1) -> None:
    """Looks at the distribution, and then takes plain steps."""
    trial.step(sampler, _logits(key, len(sequences)), sequences, accept=False, return_probs=True)
    for step in range(steps):
        trial.step(sampler, _logits(key + step, len(sequences)), sequences)


def _steps(rules: list[Settings], trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    for prompt, rounds in ((PROMPT, 4), ((), 2)):
        sequences = _open(sampler, rules, prompt)
        for key in range(rounds):
            _advance(trial, sampler, sequences, 100 + 3 * key, 3)
        trial.histories(sequences)


def _shifted(trial: Trial) -> None:
    """Ids are not columns, and part of the history lies on either side of the vocabulary."""
    sampler = trial.sampler(WIDTH, vocab_start=31)
    sequences = _open(sampler, _MIXED, (*PROMPT, 62, 63, 31, 1331, 1332, 62, 63))
    for key in (120, 124):
        _advance(trial, sampler, sequences, key, 4)


def _long(trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    rules: list[Settings] = [
        {"dry_multiplier": 0.01, "dry_base": 1.02},
        {"dry_multiplier": 0.5, "dry_base": 1.01, "dry_window": 200, "dry_breaker_ids": [9]},
        {"no_repeat_ngram_size": 256},
        {
            "frequency_penalty": 0.001,
            "penalize_prompt": "all",
            "penalty_window": 1500,
            "repetition_penalty": 1.2,
        },
        {"bad_words_ids": [[A] * 256, [*[A, B, C] * 85, A]]},
    ]
    prompts = (
        [A] * 700,
        [A, B, C] * 900,
        inputs.integers(130, 3000, WIDTH),
        [A, B] * 300 + [9] + [A, B] * 40,
    )
    _advance(trial, sampler, [each for prompt in prompts for each in _open(sampler, rules, prompt)], 131, 3)


def _edits(trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences, rows = _open(sampler, _MIXED), len(_MIXED)
    _advance(trial, sampler, sequences, 140, 2)
    sampler.accept(sequences, np.array([*LIKELY, -1, 5000])[inputs.integers(142, (rows, 9), 8)])
    _advance(trial, sampler, sequences, 143)
    sampler.rewind(sequences, [min(row + 1, each.position) for row, each in enumerate(sequences)])
    _advance(trial, sampler, sequences, 144, 2)
    sequences += [each.fork(seed=row) for row, each in enumerate(sequences)]
    _advance(trial, sampler, sequences[::-1], 146, 2)
    sampler.accept(sequences[:rows], np.array(LIKELY)[inputs.integers(148, (rows, 600), 6)])
    _advance(trial, sampler, sequences[1::2], 149)
    sampler.rewind(sequences[:rows], [each.position for each in sequences[:rows]])
    _advance(trial, sampler, sequences, 150)
    trial.histories(sequences)


def _turnover(trial: Trial) -> None:
    """New parameters, reused slots, and state that leaves the device and comes back."""
    sampler = trial.sampler(WIDTH)
    sequences = _open(sampler, _MIXED)
    _advance(trial, sampler, sequences, 160, 3)
    for sequence, params in zip(sequences, seeded(_MIXED[::-1]), strict=True):
        sequence.update(params)
    _advance(trial, sampler, sequences, 163, 2)
    snapshots = [each.snapshot() for each in sequences[:4]]
    for sequence in sequences[:4]:
        sequence.close()
    sequences[:4] = [*_open(sampler, _MIXED[1:5], ()), *map(sampler.restore, snapshots)]
    _advance(trial, sampler, sequences, 165)
    sampler.suspend()
    _advance(trial, sampler, sequences, 166, 2)
    trial.histories(sequences)


def _batch(trial: Trial) -> None:
    """Idle rows, and histories that fill up."""
    sampler = trial.sampler(WIDTH)
    sequences = _open(sampler, _MIXED[:4])
    params = [each.params for each in sequences]
    batch = sampler.batch(4, like=params, max_history=len(PROMPT) + 4)
    for step in range(7):
        batch.assign([None if row == step else each for row, each in enumerate(sequences)])
        trial.record("step of a Batch", params, sampler.step(_logits(170 + step, 4), batch))
    trial.histories(sequences)


def _drafts(sampler: Sampler, sequences: list[Sequence], logits: Any, key: int) -> Any:
    """What plain decoding would draw, with a few wrong tokens and early ends."""
    forks = [each.fork(each.seed) for each in sequences]
    drafts = np.stack(
        [sampler.step(logits[:, at], forks).tokens for at in range(logits.shape[1] - 1)], axis=1
    )
    spoil = inputs.integers(key, drafts.shape, 16)
    return np.select([spoil == 0, spoil == 1, spoil == 2], [C, -1, WIDTH], drafts)


def _verify(rules: list[Settings], with_probs: bool, trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences, rows = _open(sampler, rules), len(rules)
    for key, length in ((180, 4), (182, 1), (184, 7)):
        logits = _logits(key, rows * (length + 1)).reshape(rows, length + 1, WIDTH)
        drafts, options = _drafts(sampler, sequences, logits, key), {}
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
        _advance(trial, sampler, sequences, key + 1)
    trial.verify(sampler, _logits(186, rows)[:, None], sequences, np.zeros((rows, 0), np.int32))
    trial.histories(sequences)


def _all_top_k(trial: Trial) -> None:
    """With no row that races, as in most chat, a GPU runs trimmed kernels."""
    sampler = trial.sampler(WIDTH)
    rules = [{**rule, "top_k": 20} for rule in (*_MIXED, *RULES["dry"], *RULES["bans"], *RULES["stopping"])]
    sequences, rows = _open(sampler, rules), len(rules)
    for key in range(200, 204):
        mask = inputs.mask_words(inputs.integers(key, (rows, WIDTH), 12) > 0)
        trial.step(sampler, _logits(key, rows), sequences)
        trial.step(sampler, _logits(key + 4, rows), sequences, mask=mask)
    logits = _logits(208, rows * 4).reshape(rows, 4, WIDTH)
    trial.verify(sampler, logits, sequences, _drafts(sampler, sequences, logits, 208))
    trial.histories(sequences)


def _tokens_only(trial: Trial) -> None:
    """The same without logprobs, in each type, which takes the smallest kernels that have the rules."""
    sampler = trial.sampler(WIDTH)
    rules = [{**rule, "top_k": 20, "logprobs": None} for rule in (*_MIXED, *RULES["dry"])]
    sequences, rows = _open(sampler, rules), len(rules)
    for key, dtype in enumerate(("float32", "float16", "bfloat16") * 2, 210):
        mask = inputs.mask_words(inputs.integers(key, (rows, WIDTH), 12) > 0)
        trial.step(sampler, inputs.as_type(_logits(key, rows), dtype), sequences, mask=mask)
    trial.histories(sequences)


def _verify_wide(trial: Trial) -> None:
    """Flat rows, where the excess over the drafter's distribution is spread over thousands of tokens."""
    sampler, rows, width = trial.sampler(5003), len(ASSORTED), 5003
    sequences = [sampler.add(params) for params in seeded(ASSORTED, guidance_scale=1.5)]
    logits, unconditional = (
        inputs.bell(key, rows * 3, width, 0.25).reshape(rows, 3, width) for key in (190, 191)
    )
    q = inputs.integers(192, (rows, 2, width), 64).astype(np.float32) / 2**17
    drafts = inputs.integers(193, (rows, 2), width)
    trial.verify(sampler, logits, sequences, drafts, draft_probs=q, unconditional=unconditional)


def _verify_longest(trial: Trial) -> None:
    sampler = trial.sampler(WIDTH)
    sequences = _open(sampler, [_MIXED[2], _MIXED[3]])
    logits = _logits(195, 2 * 65).reshape(2, 65, WIDTH)
    forks = [each.fork(each.seed) for each in sequences]
    drafts = np.stack([sampler.step(logits[:, at], forks).tokens for at in range(64)], axis=1)
    trial.verify(sampler, logits, sequences, drafts)
    _advance(trial, sampler, sequences, 196)


_TO_VERIFY: dict[str, list[Settings]] = {"plain": [{}] * 10, "mixed": _MIXED, **RULES}

CASES: dict[str, Case] = {
    **{name: partial(_steps, rules) for name, rules in RULES.items()},
    "vocab-start": _shifted,
    "long-and-looping": _long,
    "accept-rewind-fork": _edits,
    "update-restore-suspend": _turnover,
    "batch": _batch,
    **{f"verify-{name}": partial(_verify, rules, False) for name, rules in _TO_VERIFY.items()},
    **{f"verify-probs-{name}": partial(_verify, _TO_VERIFY[name], True) for name in ("plain", "mixed")},
    "verify-probs-flat": _verify_wide,
    "verify-64-drafts": _verify_longest,
    "all-top-k": _all_top_k,
    "all-top-k-tokens-only": _tokens_only,
}
