"""The steering rules under verify, accept, rewind, fork and snapshots."""

import json

import numpy as np
import pytest
from float64_steering import Chain
from support import refused

import gpusample as gs
from gpusample import SamplingParams as P

WIDTH = 12
ROWS = np.random.default_rng(4).normal(0, 1.5, (40, WIDTH)).astype(np.float32)
RUNNING = {
    "mirostat": P(mirostat_tau=1.5, mirostat_eta=0.5, seed=1),
    "adaptive-p": P(adaptive_target=0.25, adaptive_decay=0.5, seed=1),
}


@gs.stage
def widening(survivors):
    return survivors.first(1 + survivors.position / 4)


ALL = RUNNING | {
    "biases": P(
        sequence_bias=[([a, (a + 1) % WIDTH], 2) for a in range(WIDTH)], begin_suppress_ids=range(9), seed=1
    ),
    "forcing": P(forced_ids={1: 0, 2: 0, 11: 3}, mirostat_tau=2, seed=1),
    "thinking": P(
        thinking_budget=2, thinking_start_ids=[1], thinking_end_ids=[3], thinking_closing_ids=[2, 3], seed=1
    ),
    "breakers": P(dry_multiplier=3, dry_allowed_length=1, dry_breaker_sequences=[[1, 2]], top_k=3, seed=1),
    "xtc": P(xtc_probability=0.7, xtc_protected_ids=[0, 1, 2], seed=1),
    "stage": P(stages=[widening()], seed=1),
}
running = pytest.mark.parametrize("params", RUNNING.values(), ids=RUNNING)


@pytest.fixture
def sampler():
    with gs.Sampler(WIDTH, backend="cpu") as sampler:
        yield sampler


def decode(sampler, sequence, stop):
    """Goes on to this position, and returns the bits of each step's distribution."""
    rows = ROWS[sequence.position : stop]
    return [sampler.step(row, [sequence], return_probs=True).probs.tobytes() for row in rows]


@pytest.mark.parametrize("params", ALL.values(), ids=ALL)
def test_verify_equals_plain_decoding(sampler, params):
    params = params.replace(logprob_token_ids=[0, 7], logprobs_mode="processed")
    plain, drafted = sampler.add(params, [1]), sampler.add(params, [1])
    logprobs = np.concatenate([sampler.step(row, [plain]).id_logprobs for row in ROWS])
    tokens = plain.tokens
    for right in (4, 0, 2, 4, 1, 3, 4):
        at = drafted.position
        drafts = [(token + (place == right)) % WIDTH for place, token in enumerate(tokens[at : at + 4])]
        verified = sampler.verify(ROWS[None, at : at + 5], [drafted], [drafts])
        assert verified.tolist() == [tokens[at : at + right + 1]]
        np.testing.assert_array_equal(verified.id_logprobs[0, : right + 1], logprobs[at : at + right + 1])
    sampler.rewind([plain], len(ROWS) - drafted.position)
    assert drafted.snapshot() == plain.snapshot()


@pytest.mark.parametrize("with_probs", [False, True])
def test_verify_ends_at_a_loop(sampler, with_probs):
    tokens = [5, 1, 2, 1, 2, 1, 2]
    rows = [sampler.add(P(temperature=0, loop_max_period=period, loop_count=2)) for period in (2, 1)]
    logits = np.tile(np.eye(WIDTH, dtype=np.float32)[tokens], (2, 1, 1))
    verified = sampler.verify(
        logits, rows, [tokens[:-1]] * 2, draft_probs=logits[:, :-1] if with_probs else None
    )
    assert verified.tolist() == [row.tokens for row in rows] == [tokens[:5], tokens]
    assert verified.status.tolist() == [gs.Status.LOOP, 0]


def test_a_forced_token_replaces_a_draft_however_sure(sampler):
    sequence, sure = sampler.add(P(forced_ids={0: 3, 1: 4})), np.eye(WIDTH, dtype=np.float32)[None, [3, 9]]
    assert sampler.verify(ROWS[None, :3], [sequence], [[3, 9]], draft_probs=sure).tolist() == [[3, 4]]


@running
def test_given_tokens_leave_the_running_value(sampler, params):
    sequence, chain = sampler.add(params, tokens=[3, 4]), Chain(params)
    chain.accepted += [3, 4]
    for step, row in enumerate(ROWS[:12]):
        probs = sampler.step(row, [sequence], return_probs=True).probs[0]
        np.testing.assert_allclose(probs, chain.step(row), rtol=0, atol=1e-5)
        if step % 3 == 2:
            sampler.step(ROWS[-1], [sequence], accept=False)
            sampler.accept([sequence], [[7, -1, 8]])
            chain.accepted += [7, 8]
    assert sequence.tokens == chain.accepted


@running
@pytest.mark.parametrize("back_to", [0, 1, 2, 5, 6, 7, 9])
def test_rewind_restores_the_running_value(sampler, params, back_to):
    def lived(stop):
        sequence = sampler.add(params, [1], tokens=[3, 4][:stop])
        decode(sampler, sequence, min(stop, 5))
        sampler.accept([sequence], [[-1, 7, 8][: max(stop - 4, 1)]])
        decode(sampler, sequence, stop)
        return sequence

    rewound = lived(12)
    sampler.rewind([rewound], 12 - back_to)
    assert decode(sampler, rewound, 20) == decode(sampler, lived(back_to), 20)


@running
def test_a_snapshot_and_a_fork_carry_every_positions_value(sampler, params):
    sequence = sampler.add(params, [1], tokens=[2])
    decode(sampler, sequence, 15)
    snapshot = json.loads(json.dumps(sequence.snapshot()))
    assert snapshot["version"] == 2
    copies = [sampler.restore(snapshot), sequence.fork(seed=params.seed)]
    forgetful = sampler.add(params, [1], tokens=sequence.tokens)
    following = decode(sampler, sequence, 30)
    assert decode(sampler, forgetful, 30) != following
    assert [decode(sampler, each, 30) for each in copies] == [following] * 2
    assert [each.tokens for each in copies] == [sequence.tokens] * 2
    sampler.rewind([sequence, *copies], 24)
    assert [decode(sampler, each, 12) for each in copies] == [decode(sampler, sequence, 12)] * 2


@running
def test_a_snapshot_is_version_1_again_once_the_rule_is_off(sampler, params):
    sequence = sampler.add(params)
    assert sampler.restore(sequence.snapshot()).snapshot()["version"] == 2
    decode(sampler, sequence, 3)
    sequence.update(P(seed=1))
    assert sequence.snapshot() == sampler.add(P(seed=1), tokens=sequence.tokens).snapshot()
    assert sequence.snapshot()["version"] == 1


@running
@pytest.mark.parametrize(
    "damage",
    [
        lambda stored: stored.pop("running"),
        lambda stored: stored["running"].pop(),
        lambda stored: stored["running"].append([1, 1]),
        lambda stored: stored["running"].reverse(),
        lambda stored: stored["running"][0].pop(),
        lambda stored: stored["running"][1].__setitem__(0, stored["running"][1][0] + 1e-3),
        lambda stored: stored["running"][1].__setitem__(0, float("nan")),
        lambda stored: stored["running"][1].__setitem__(1, "1"),
        lambda stored: stored.update(running="none"),
        lambda stored: stored.update(running=[1, 2, 3, 4]),
        lambda stored: stored.update(params={"seed": "1"}),
        lambda stored: stored["tokens"].pop(),
        lambda stored: stored.update(version=3),
        lambda stored: stored.update(version=1),
    ],
)
def test_a_damaged_snapshot_is_refused(sampler, params, damage):
    sequence = sampler.add(params)
    decode(sampler, sequence, 4)
    stored = sequence.snapshot()
    damage(stored)
    with refused("snapshot"):
        sampler.restore(stored)
