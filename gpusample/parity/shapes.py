"""Types, widths, padding, first ids and row counts."""

from functools import partial

import numpy as np

from . import inputs
from .filters import ASSORTED, WIDTH, special_rows
from .inputs import INF, NAN
from .trial import Case, Trial, seeded


def _width(width: int, trial: Trial) -> None:
    logits = inputs.peaked(width, 2, width)
    logits[1, -1] = 14  # a kernel that loses the row's end loses the likeliest token
    trial.alone_and_mixed(logits, ASSORTED)


def _model_sized(trial: Trial) -> None:
    trial.alone_and_mixed(inputs.peaked(50, 1, 151_936), ASSORTED[1:5], vocab_size=151_669)


def _dtype(dtype: str, trial: Trial) -> None:
    tiny = inputs.bell(52, 1, WIDTH, 2**-18)  # subnormal in float16, but not in float32
    rows = [inputs.peaked(53, 2, WIDTH), inputs.bell(55, 1, WIDTH, 2**-8) + np.float32(8), tiny]
    trial.alone_and_mixed(np.vstack(rows), ASSORTED, dtype)
    trial.every_way(inputs.as_type(special_rows(WIDTH), dtype), seeded(ASSORTED[:9]))


def _padded(dtype: str, trial: Trial) -> None:
    for width in (WIDTH + 1, WIDTH + 117):
        logits = inputs.peaked(56, 5, width)
        logits[::2, WIDTH:], logits[1::2, WIDTH:] = INF, NAN
        trial.every_way(inputs.as_type(logits, dtype), seeded(ASSORTED[:5]), vocab_size=WIDTH)


def _views(trial: Trial) -> None:
    logits = inputs.peaked(58, 10, 2 * WIDTH + 1)
    for view in (logits[::2, 1 : WIDTH + 1], logits[:4:-1, 1::2], np.asfortranarray(logits[:5, :WIDTH])):
        trial.sample(view, seeded(ASSORTED[:5]))


def _vocab_start(start: int, trial: Trial) -> None:
    logits = inputs.peaked(60, 2, WIDTH)
    rules = {"logit_bias": {start: 12, start + WIDTH - 1: 12}, "stop_token_ids": [start], "min_tokens": 1}
    mask = inputs.integers(62, WIDTH, 8) > 0
    trial.alone_and_mixed(logits, ASSORTED[:5], vocab_start=start)
    trial.every_way(logits, seeded([{}, {"top_k": 20}], **rules), mask=mask, vocab_start=start)


def _many_rows(trial: Trial) -> None:
    rows = 300
    trial.sample(inputs.bell(63, rows, 33), seeded(ASSORTED[row % 10] for row in range(rows)))


def _seeds_and_positions(trial: Trial) -> None:
    seeds = (0, 1, 2**31, 2**32 - 1, 2**32, 2**63, 2**64 - 1, -2)
    positions = [0, 1, 2**16, 2**31 - 1, 2**31, 2**32 - 1, 2**24 + 1, 77]
    for chain in ({}, {"top_k": 100}):
        params = seeded({**chain, "seed": seed} for seed in seeds)
        trial.sample(inputs.bell(64, 8, WIDTH, 0.25), params, position=positions)


CASES: dict[str, Case] = {
    **{f"width-{width}": partial(_width, width) for width in (1, 2, 33, 128, 513, 1024, 2049, 8192)},
    "width-151669": _model_sized,
    **{dtype: partial(_dtype, dtype) for dtype in ("float16", "bfloat16")},
    **{f"padded-{dtype}": partial(_padded, dtype) for dtype in ("float32", "float16", "bfloat16")},
    "views": _views,
    **{f"vocab-start-{start}": partial(_vocab_start, start) for start in (1, 4096, 151_670, 2_000_000_003)},
    "300-rows": _many_rows,
    "seeds-and-positions": _seeds_and_positions,
}
