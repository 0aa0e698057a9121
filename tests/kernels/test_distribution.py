"""Draws follow the distribution. Seeds are fixed, so these tests never fail by luck."""

import float64
import numpy as np
import pytest
from scipy import stats

import gpusample as gs
from gpusample.parity import inputs

SIGNIFICANCE = 1e-3
CHAINS = {
    "none": {},
    "top-p": {"temperature": 1.5, "top_p": 0.7},
    "chat": {"temperature": 0.7, "top_k": 8, "top_p": 0.97},
    "typical": {"typical_p": 0.8, "dynatemp_range": 0.5},
    "xtc": {"min_p": 0.05, "xtc_probability": 0.3, "xtc_threshold": 0.06},
}
ROW = inputs.bell(1, 1, 16, 1.5)[0]
DRAWS = 2000


def fit(tokens, probabilities):
    """The chi-square p-value. Rare tokens share one cell."""
    seen = np.bincount(tokens, minlength=len(probabilities))
    assert not seen[probabilities == 0].any()
    rare = probabilities * len(tokens) < 5
    cells = np.where(rare, np.argmax(rare), np.arange(len(rare)))
    observed, expected = np.bincount(cells, seen), np.bincount(cells, probabilities * len(tokens))
    return stats.chisquare(observed[expected > 0], expected[expected > 0]).pvalue


def expected(row, params):
    """Averaged over the XTC coin."""
    heads, tails = (
        float64.final(row, params.replace(xtc_probability=side)).spread(len(row)) for side in (1, 0)
    )
    return params.xtc_probability * heads + (1 - params.xtc_probability) * tails


def draws(row, params, count, target):
    logits = np.broadcast_to(row, (count, len(row)))
    return gs.sample(logits, params, position=np.arange(count), **target).tokens


@pytest.mark.long
@pytest.mark.parametrize("chain", CHAINS)
def test_draws_over_positions(chain, target):
    params = gs.SamplingParams(seed=11, **CHAINS[chain])
    assert fit(draws(ROW, params, DRAWS, target), expected(ROW, params)) > SIGNIFICANCE


def test_the_test_notices_a_wrong_temperature():
    tokens = draws(ROW, gs.SamplingParams(seed=11, temperature=1.25), DRAWS, {"backend": "cpu"})
    assert fit(tokens, expected(ROW, gs.SamplingParams())) < SIGNIFICANCE


@pytest.mark.parametrize("between", ["positions", "seeds", "high words of seeds", "choices"])
def test_neighbouring_draws_are_independent(between):
    row, count, first = np.float32([0, -0.5, 0.3, -1]), 3000, gs.SamplingParams(seed=5)
    params = {
        "positions": lambda index: first,
        "seeds": lambda index: gs.SamplingParams(seed=index),
        "high words of seeds": lambda index: gs.SamplingParams(seed=index << 32),
        "choices": first.for_choice,
    }[between]
    position = np.arange(count) if between == "positions" else 0
    tokens = gs.sample(
        np.tile(row, (count, 1)), map(params, range(count)), position=position, backend="cpu"
    ).tokens
    p = expected(row, first)
    assert fit(tokens[::2] * 4 + tokens[1::2], np.outer(p, p).ravel()) > SIGNIFICANCE


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS)
def test_many_draws_from_a_real_row(chain, real_rows):
    row, params = real_rows[3, :4096].astype(np.float32), gs.SamplingParams(seed=12, **CHAINS[chain])
    assert fit(draws(row, params, 50_000, {"backend": "cpu"}), expected(row, params)) > SIGNIFICANCE


def on_device(device, row, rows):
    if device.backend == "cuda":
        import cupy

        return cupy.broadcast_to(cupy.asarray(row), (rows, len(row)))
    if device.info.runtime == "direct":
        return np.tile(row, (rows, 1))
    import kp

    tensor = device.manager.tensor(np.tile(row, rows))
    device.manager.sequence().record(kp.OpTensorSyncDevice([tensor])).eval()
    return device.view(tensor, (rows, len(row)), "float32")


def tail_wins(device, row, count):
    """(seed, position, token) of each draw that token 0 lost."""
    rows = min(1000, count, device.limits.buffer_bytes // row.nbytes)
    logits = on_device(device, row, rows)
    with gs.Sampler(len(row), backend=device) as sampler:
        sequences = [sampler.add(gs.SamplingParams(seed=seed)) for seed in range(rows)]
        for _ in range(-(-count // rows)):
            sampler.step(logits, sequences)
        tokens = np.array([sequence.tokens for sequence in sequences])
    return [(int(seed), int(position), tokens[seed, position]) for seed, position in np.argwhere(tokens)]


@pytest.mark.gpu
def test_the_tail_gets_its_share(gpu_backend):
    """Noise from a 24-bit uniform stops at 17.3, and would give the tail next to nothing."""
    device = gs.get_device(gpu_backend)
    if device.info.kind == "software":
        pytest.skip("a million wide rows need a real GPU")
    row = np.float32([0] + [-20] * 131_072)
    wins = tail_wins(device, row, 1_000_000)
    print(f"the tail won {len(wins)} times in a million")
    assert abs(len(wins) - 270.1) < 4 * 270.1**0.5
    assert fit([(token - 1) // 16_384 for *_, token in wins], np.full(8, 1 / 8)) > SIGNIFICANCE / 10
    for seed, position, token in wins[::50]:
        assert np.argmax(row + float64.gumbel(np.arange(len(row)), seed, position)) == token
