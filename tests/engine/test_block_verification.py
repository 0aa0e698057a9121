"""Block verification gives the target's distribution, and keeps no fewer drafts than testing each alone."""

from collections import defaultdict
from itertools import product

import numpy as np
import pytest
from scipy import special, stats
from support import CPU

import gpusample as gs
from gpusample import SamplingParams
from gpusample.rules import block, draw


def markov(seed, size):
    """The probabilities after each token; the last row is for the start."""
    return np.random.default_rng(seed).dirichlet(np.ones(size), size + 1)


def chance_of(table, tokens, after=-1):
    return np.prod([table[a, b] for a, b in zip((after, *tokens), tokens, strict=False)])


def verify_all(p, q, drafts, seeds):
    last = np.column_stack([np.full(len(drafts), -1), drafts])
    with gs.Sampler(p.shape[1], **CPU) as sampler, np.errstate(divide="ignore"):
        sequences = [sampler.add(SamplingParams(seed=seed)) for seed in seeds]
        return sampler.verify(np.log(p[last]), sequences, drafts, draft_probs=q[last[:, :-1]], method="block")


def enumerate_outputs(monkeypatch, p, q, drafts):
    """The exact chance of each output of `verify`, given each draft, found by setting its coins."""
    rows, length = drafts.shape
    coins, lots, winners = np.zeros((rows, length + 1), np.float32), {}, draw.winners
    monkeypatch.setattr(block, "chance", lambda row, position: coins[row.seed, position])
    monkeypatch.setattr(
        draw, "winners", lambda given: lots.update({each.seed: each for each in given}) or winners(given)
    )
    outputs, undecided = [defaultdict(float) for _ in drafts], np.ones(rows)
    for position in reversed(range(length + 1)):
        coins[:], low, high = 2, np.full(rows, float(position == 0)), np.ones(rows)
        coins[:, 0] = 0.5
        for _ in range(22 * bool(position)):  # the largest coin that ends the row here
            coins[:, position] = middle = (low + high) / 2
            ends = verify_all(p, q, drafts, range(rows)).counts == position + 1
            low, high = np.where(ends, middle, low), np.where(ends, high, middle)
        coins[:, position] = low / 2 + 1e-12
        verify_all(p, q, drafts, range(rows))
        for row in np.flatnonzero(low):
            for token, share in zip(
                lots[row].tokens, special.softmax(lots[row].z.astype(float)), strict=True
            ):
                outputs[row][*drafts[row, :position], token] += undecided[row] * low[row] * share
        undecided *= 1 - low
    return outputs


def kept_one_by_one(p, q, length):
    """The mean number of drafts that the default method keeps."""
    shared = np.minimum(p, q)
    return sum(
        chance_of(shared, x) for n in range(1, length + 1) for x in product(range(p.shape[1]), repeat=n)
    )


THIRDS = np.tile([1 / 3, 2 / 3], (3, 1))
SPARSE = np.array([[0, 0.5, 0.5], [1, 0, 0], [0.2, 0.3, 0.5], [0.6, 0.4, 0]])


@pytest.mark.parametrize(
    ("p", "q", "length", "gain"),
    [
        (THIRDS, 1 - THIRDS, 2, 1 / 9),  # the example of Sun et al.: 11/9 against 10/9
        (markov(1, 3), markov(2, 3), 3, None),
        (SPARSE, markov(3, 3), 2, 0),
        (markov(4, 3), SPARSE, 3, None),
        (markov(5, 4), markov(6, 4), 1, 0),
        (THIRDS, THIRDS, 3, 0),
    ],
)
def test_the_distribution_and_the_gain_by_exact_enumeration(monkeypatch, p, q, length, gain):
    size = p.shape[1]
    drafts = np.array([x for x in product(range(size), repeat=length) if chance_of(q, x)])
    outputs = defaultdict(float)
    for draft, given in zip(drafts, enumerate_outputs(monkeypatch, p, q, drafts), strict=True):
        for output, chance in given.items():
            outputs[output] += chance_of(q, draft) * chance
    for text in product(range(size), repeat=length + 1):  # an output goes on by plain decoding
        total = sum(
            outputs.get(text[:n], 0) * chance_of(p, text[n:], text[n - 1]) for n in range(1, length + 2)
        )
        assert total == pytest.approx(chance_of(p, text), abs=1e-5), text
    gained = sum((len(output) - 1) * chance for output, chance in outputs.items()) - kept_one_by_one(
        p, q, length
    )
    assert gained > 1e-3 if gain is None else gained == pytest.approx(gain, abs=1e-5)


@pytest.mark.long
def test_blocks_in_a_row_follow_the_target(target):
    """A block looks at coins past its end, which would bias a later one that met them again."""
    rows, rng, p = 1500, np.random.default_rng(0), np.array([0.3, 0.7])
    q = np.tile(np.float32([0.8, 0.2]), (rows, 3, 1))
    with gs.Sampler(2, **target) as sampler:
        sequences = [sampler.add(SamplingParams(seed=seed)) for seed in range(rows)]
        texts = [[] for _ in sequences]
        while live := [row for row in range(rows) if len(texts[row]) < 3]:
            drafts = (rng.random((len(live), 3)) < 0.2).astype(np.int32)
            drafts[:, 2][drafts[:, 1] == 1] = -1  # where a draft ends may depend on its tokens
            logits, members = np.tile(np.log(p), (len(live), 4, 1)), [sequences[row] for row in live]
            result = sampler.verify(logits, members, drafts, draft_probs=q[: len(live)], method="block")
            for row, tokens in zip(live, result.tolist(), strict=True):
                texts[row] += tokens
    observed = np.bincount([4 * a + 2 * b + c for a, b, c, *_ in texts], minlength=8)
    assert stats.chisquare(observed, rows * np.einsum("a,b,c", p, p, p).ravel()).pvalue > 1e-4


def test_no_two_blocks_share_a_coin(monkeypatch):
    coins, chance = [], block.chance
    monkeypatch.setattr(
        block, "chance", lambda *at: coins.append(float(chance(*at))) or np.float32(coins[-1])
    )
    with gs.Sampler(2, **CPU) as sampler:
        sequence, q = sampler.add(SamplingParams(seed=1)), np.tile(np.float32([0.9, 0.1]), (1, 4, 1))
        for _ in range(8):
            sampler.verify(np.zeros((1, 5, 2)), [sequence], [[0] * 4], draft_probs=q, method="block")
        assert sequence.position < len(coins) == len(set(coins)) == 40
