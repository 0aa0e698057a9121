"""The CPU backend makes full noise for only a few tokens of a large lot, and must find the same winner."""

import numpy as np
import pytest

from gpusample.rules import draw, noise
from gpusample.rules.pruning import race

SIZE = 5000
SHAPES = {
    "equal": np.zeros(SIZE),
    "nearly equal": np.linspace(0, -1e-4, SIZE),
    "a heavy tail": np.r_[0, np.full(SIZE - 1, -8.5)],
    "steep": np.linspace(0, -50, SIZE),
    "the best last": np.linspace(-110, -60, SIZE),  # after a rejected draft, z is not in rank order
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_winner_is_the_plain_draws(shape):
    random, winners = np.random.default_rng(0), set()
    for seed in range(60):
        tokens = random.permutation(2 * SIZE)[:SIZE] + int(random.integers(2**31 - 2 * SIZE))
        lot = draw.Lot(
            tokens, SHAPES[shape].astype(np.float32), 2**64 - 1 - seed, seed, noise.Stream(seed % 4)
        )
        with np.errstate(all="ignore"):
            few = race.contenders(lot)
            (winner,) = draw.winners([few])
            assert [winner] == draw.winners([lot])
        assert len(few.tokens) < SIZE / 4 or shape == "the best last"
        winners.add(tokens.tolist().index(winner))
    assert max(winners) > 64  # so the leaders alone would not have done
