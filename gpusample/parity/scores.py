"""The score rules that need no history."""

from functools import partial

import numpy as np

from . import inputs
from .filters import ASSORTED, WIDTH, special_rows
from .inputs import INF
from .trial import Case, Settings, Trial, seeded

_CHAINS = ASSORTED[:5]


def _best(count: int) -> list[int]:
    """The row of `_rule` is known, so that rules can aim at the tokens that matter."""
    best: list[int] = np.argsort(-inputs.peaked(30, 1, WIDTH)[0], kind="stable")[:count].tolist()
    return best


def _rule(trial: Trial, *rules: Settings) -> None:
    logits = inputs.peaked(30, 1, WIDTH).repeat(2, axis=0)
    trial.alone_and_mixed(logits, [{**chain, **rule} for rule in rules for chain in _CHAINS])


def _bias(trial: Trial) -> None:
    best = _best(3)
    many = dict(zip(range(0, WIDTH, 3), inputs.bell(32, 1, WIDTH, 4)[0].tolist(), strict=False))
    _rule(
        trial,
        {"logit_bias": {best[0]: -INF, best[1]: -1.25, best[2]: 0.3, 0: 14, WIDTH - 1: 13.5}},
        {"logit_bias": many},
        {"logit_bias": {1: 3e38, 2: 1e300, 3: 1e-45, best[0]: -3e38}},
    )


def _allowed(trial: Trial) -> None:
    _rule(
        trial,
        {"allowed_token_ids": [WIDTH - 1]},
        {"allowed_token_ids": range(1, WIDTH, 5), "logit_bias": {0: 50, 6: 9, 11: -INF}},
    )


def _stops(trial: Trial) -> None:
    best = _best(4)
    _rule(
        trial,
        {"stop_token_ids": [*best, WIDTH + 9], "min_tokens": 1},
        {"stop_token_ids": best, "min_tokens": 500, "allowed_token_ids": best[1:]},
        {"bad_words_ids": [[best[0]], [best[1]], [5, best[2]], [WIDTH + 1]]},
    )


def _rounding(trial: Trial) -> None:
    _rule(trial, {"round_bf16": True})
    halfway = (inputs.integers(33, (2, WIDTH), 600) * 0x8000 + 0x40000000).astype(np.int32).view(np.float32)
    trial.every_way(np.vstack([halfway, special_rows(WIDTH)[:8]]), seeded(ASSORTED, round_bf16=True))


def _guidance(dtype: str, trial: Trial) -> None:
    logits, unconditional = inputs.peaked(34, 10, WIDTH), inputs.bell(36, 10, WIDTH)
    params = seeded(
        {**chain, "guidance_scale": (1.5, 3, 1, 0, -0.7)[row % 5], "round_bf16": row > 6}
        for row, chain in enumerate(ASSORTED)
    )
    for other in (unconditional, unconditional[:1]):
        trial.every_way(inputs.as_type(logits, dtype), params, unconditional=inputs.as_type(other, dtype))


def _extremes(trial: Trial) -> None:
    """Infinite scores skip arithmetic, and finite ones saturate."""
    special, ordinary = special_rows(WIDTH), inputs.peaked(37, 9, WIDTH)
    for scale in (2.5, 1e37):
        params = seeded(ASSORTED[:9], guidance_scale=scale, logit_bias={3: -5, 7: 1e30, WIDTH - 1: -INF})
        trial.every_way(special, params, unconditional=ordinary)
        trial.every_way(ordinary, params, unconditional=special)


def _masks(as_words: bool, trial: Trial) -> None:
    logits = inputs.peaked(39, 10, WIDTH)
    logits[1, :40] = INF
    allowed = (
        inputs.integers(41, (10, WIDTH), 1000)
        < np.array([500, 3, 990, 100, 30, 0, 1000, 500, 1, 50])[:, None]
    )
    allowed[1, :40] = False
    allowed[8, -1] = True
    mask = inputs.mask_words(allowed) if as_words else allowed
    trial.every_way(logits, seeded(ASSORTED), mask=mask)
    trial.every_way(logits, seeded(ASSORTED[::-1], logit_bias={5: 12}), mask=mask)
    trial.alone_and_mixed(logits[:2], _CHAINS, mask=mask[4])


CASES: dict[str, Case] = {
    "logit-bias": _bias,
    "allowed-ids": _allowed,
    "stops-and-banned-words": _stops,
    "round-bf16": _rounding,
    **{f"guidance-{dtype}": partial(_guidance, dtype) for dtype in ("float32", "float16", "bfloat16")},
    "extremes": _extremes,
    "bool-masks": partial(_masks, False),
    "word-masks": partial(_masks, True),
}
