"""Philox, the Gumbel noise made from it, and the extreme uniforms."""

import float64
import numpy as np
import pytest

import gpusample as gs
from gpusample.parity import inputs
from gpusample.parity.near_ties import LUCKIEST, SEED, UNLUCKIEST
from gpusample.rules import noise

WIDTH = 4096
# Random123's known answers for philox4x32 with 10 rounds: counter, key, output.
VECTORS = [
    ((0, 0, 0, 0), (0, 0), (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)),
    ((0xFFFFFFFF,) * 4, (0xFFFFFFFF,) * 2, (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)),
    (
        (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344),
        (0xA4093822, 0x299F31D0),
        (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
    ),
]


@pytest.mark.parametrize(("counter", "key", "output"), VECTORS)
def test_philox_known_answers(counter, key, output):
    assert tuple(map(int, noise.philox(counter, key[1] << 32 | key[0]))) == output
    assert float64.philox(counter, key) == output


@pytest.mark.parametrize("stream", range(4))
def test_noise_follows_token_seed_position_and_stream(stream):
    tokens, seed, position = np.arange(2**31 - 5000, 2**31 - 1), 0xFEDCBA9876543210, 2**32 - 3
    got = noise.gumbel(noise.noise_bits(tokens, seed, position, stream))
    np.testing.assert_allclose(got, float64.gumbel(tokens, seed, position, stream), rtol=0, atol=3e-6)


def test_noise_is_accurate_at_every_magnitude_of_both_ends():
    random = inputs.integers(1, (64, 500), 2**63).astype(np.uint64)
    bits = (random >> np.arange(64, dtype=np.uint64)[:, None]).ravel()
    assert bits.min() == 0
    small = (bits.astype(float) + 0.5) / 2**64
    np.testing.assert_allclose(noise.gumbel(bits), -np.log(-np.log1p(-small)), rtol=0, atol=6e-6)
    np.testing.assert_allclose(noise.gumbel(~bits), -np.log(-np.log(small)), rtol=0, atol=6e-6)


def test_a_uniform_is_never_0_or_1():
    lowest, highest = noise.uniform(np.array([0, 2**64 - 1], np.uint64))
    assert 0 < lowest < highest < 1


def test_the_searched_draws_are_extreme():
    assert float64.uniform([LUCKIEST[1]], SEED, LUCKIEST[0])[0] < 2**-32
    assert float64.uniform([UNLUCKIEST[1]], SEED, UNLUCKIEST[0])[0] > 1 - 2**-32


@pytest.mark.parametrize("settings", [{}, {"top_k": 2}, {"min_p": 1e-20}], ids=str)
@pytest.mark.parametrize(("position", "token"), [LUCKIEST, UNLUCKIEST])
def test_an_extreme_uniform_gets_its_full_noise(position, token, settings, target):
    own, rivals = float64.gumbel([token, 0], SEED, position)
    logits = np.full((2, WIDTH), -100, np.float32)
    logits[:, 0], logits[:, token] = 0, rivals - own + np.array([-2e-5, 2e-5])
    params = gs.SamplingParams(seed=SEED, **settings)
    assert gs.sample(logits, params, position=position, **target).tolist() == [0, token]


def test_the_luckiest_token_cannot_win_when_banned_or_cut(target):
    position, token = LUCKIEST
    ways = [
        {"logit_bias": {token: -np.inf}},
        {"allowed_token_ids": [0, 1]},
        {"bad_words_ids": [[token]]},
        {"stop_token_ids": [token], "min_tokens": position + 1},
        {"top_k": 2},
        {"top_p": 0.9},
        {"min_p": 0.01},
        {"temperature": 0},
    ]
    row = np.full(WIDTH, -60, np.float32)
    row[[0, 1, token]] = 0, 0, -5

    def draw(logits, **settings):
        mask, params = settings.pop("mask", None), gs.SamplingParams(seed=SEED, **settings)
        return gs.sample(logits, params, position=position, mask=mask, **target).tolist()[0]

    assert draw(row) == token
    for way in [*ways, {"mask": np.arange(WIDTH) != token}]:
        assert draw(row, **way) in (0, 1), way
    for banned in (-np.inf, np.nan, -1e30):
        row[token] = banned
        for temperature in (1, 1e6, 1e38):
            assert draw(row, temperature=temperature) != token


@pytest.mark.parametrize("logit", [0, -9.9e29])
def test_the_unluckiest_token_wins_when_it_alone_is_allowed(logit, target):
    position, token = UNLUCKIEST
    row = np.full(WIDTH, -np.inf, np.float32)
    row[token] = logit
    params = [gs.SamplingParams(seed=SEED, temperature=temperature) for temperature in (1, 1e6, 1e38)]
    assert gs.sample(np.tile(row, (3, 1)), params, position=position, **target).tolist() == [token] * 3
