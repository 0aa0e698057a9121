"""Top-H, on rows with known answers and against float64."""

import numpy as np
import pytest
from agreement import assert_agrees

import gpusample as gs
from gpusample.rules.filters import FILTERS

# The terms -p ln p are 2, 2, 1.5 and 1.5 sevenths of the entropy.
HALVING = np.log([0.5, 0.25, 0.125, 0.125])
FLAT = np.zeros(300)


@pytest.mark.parametrize(
    ("logits", "settings", "count"),
    [
        (HALVING, {"top_h": 0}, 1),
        (HALVING, {"top_h": 0.57}, 1),
        (HALVING, {"top_h": 0.58}, 2),
        (HALVING, {"top_h": 0.79}, 3),
        (HALVING, {"top_h": 0.999}, 3),
        (HALVING, {"top_h": 1}, 4),
        (HALVING, {"top_h": 0.1, "min_keep": 3}, 1),
        (FLAT, {"top_h": 0.255}, 25),
        (FLAT, {"top_h": 0.25}, 25),
        (FLAT, {"top_h": 0.4}, 40),
        (FLAT, {"top_h": 0.9}, 90),
        (FLAT[:5], {"top_h": 0.6}, 3),
        (FLAT, {"top_h": 1}, 100),
        (np.arange(0, -0.03, -1e-4), {"top_h": 0.53, "top_k": 10, "order": ["top_k"]}, 5),
        ([0, -200, -200], {"top_h": 0.5}, 1),
    ],
)
def test_known_rows(target, logits, settings, count):
    (scores,) = gs.filter_logits(logits, gs.SamplingParams(**settings), **target)
    assert np.flatnonzero(scores > -np.inf).tolist() == list(range(count))


def test_real_rows_agree_with_float64(target, real_rows):
    for row, settings in enumerate(FILTERS["top_h"].examples):
        params = gs.SamplingParams(**settings, seed=row, logprobs=8, logprobs_mode="processed")
        assert_agrees(target, real_rows[5 * row, :8192].astype(np.float32), params)
