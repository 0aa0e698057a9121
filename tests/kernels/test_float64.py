"""Real and awkward rows, against the float64 computation."""

import float64
import numpy as np
import pytest
from agreement import assert_agrees, float32_scores

import gpusample as gs
from gpusample.parity import filters, histories, inputs
from gpusample.parity.trial import seeded

CPU = {"backend": "cpu"}
MODES = ("raw", "processed")


def reporting(settings):
    return seeded(
        {**each, "logprobs": 8, "logprobs_mode": MODES[row % 2]} for row, each in enumerate(settings)
    )


@pytest.mark.long
@pytest.mark.parametrize("stage", filters.BY_STAGE)
def test_each_stage_on_real_rows(stage, real_rows):
    for row, params in enumerate(reporting(filters.BY_STAGE[stage])):
        assert_agrees(CPU, real_rows[(7 * row + len(stage)) % 64].astype(np.float32), params)


def test_chains_on_every_backend(target, real_rows):
    for row, params in enumerate(reporting(filters.ASSORTED[1::2])):
        assert_agrees(target, real_rows[row, :8192].astype(np.float32), params)


@pytest.mark.parametrize("row", range(9))
def test_nan_infinities_and_subnormals(row):
    for params in reporting(filters.ASSORTED):
        assert_agrees(CPU, filters.special_rows(300)[row], params)


@pytest.mark.parametrize("best", [-1e4, 0.0, 17.3])
def test_raw_logprobs_when_every_weight_errs_alike(best):
    for gap in np.linspace(8, 8.7, 15):
        logits = np.full(40_000, best - gap, np.float32)
        logits[0] = best
        (logprob,) = gs.sample(logits, gs.SamplingParams(temperature=0, logprobs=0), **CPU).logprobs
        assert logprob == pytest.approx(-np.log(np.exp(logits.astype(float) - logits[0]).sum()), abs=1e-5)


def test_score_rules_on_a_real_row(real_rows):
    logits, unconditional = real_rows[:2].astype(np.float32)
    likely = np.argsort(-logits)[:8]
    history = likely[inputs.integers(1, 400, 4)].tolist()
    params = gs.SamplingParams(
        guidance_scale=1.5, logit_bias={int(likely[5]): 2.5}, repetition_penalty=1.01,
        repetition_compounds=True, frequency_penalty=0.02, presence_penalty=0.3, penalty_window=150,
        dry_multiplier=0.8, dry_window=300, no_repeat_ngram_size=6, top_p=0.95, seed=1, logprobs=5,
    )  # fmt: skip
    assert_agrees(CPU, logits, params, history[:300], history[300:], unconditional=unconditional)


@pytest.mark.parametrize("rule", ["penalties", "penalty-windows", "dry", "bans", "stopping"])
def test_history_rules_at_every_length(rule):
    logits = inputs.bell(1, 1, histories.WIDTH)[0]
    accepted = np.array(histories.LIKELY)[inputs.integers(2, 24, 4)].tolist()
    for params in seeded(histories.RULES[rule]):
        if max(params.repetition_penalty, params.dry_base) > 1e9:
            continue  # these saturate float32, and overflow float64
        for length in range(len(accepted)):
            float32_scores(logits, params, histories.PROMPT, accepted[:length], None, None, 0)


@pytest.mark.parametrize("depth", [14, 21, 28])
def test_the_largest_vocabulary_loses_no_mass(depth):
    """Two million tokens, each far too light to count alone, against one."""
    logits = np.full(2**21, -depth, np.float32)
    logits[5] = 0
    total = 1 + (2**21 - 1) * np.exp(-depth)
    with gs.Sampler(2**21, **CPU) as sampler:
        sequence = sampler.add(gs.SamplingParams(logprobs=1, seed=1))
        result = sampler.step(logits, [sequence], return_probs=True)
    assert result.probs[0, 5] == pytest.approx(1 / total, abs=float64.TOLERANCE)
    assert result.top_logprobs[0, 0] == pytest.approx(-np.log(total), abs=float64.LOGPROB_TOLERANCE)


def test_drafts_are_tested_by_the_rule(target):
    rows, width = 60, 33
    logits, q = (
        inputs.bell(1, rows * 2, width, 1).reshape(rows, 2, width),
        np.exp(inputs.bell(2, rows, width, 1)),
    )
    q /= q.sum(axis=1, keepdims=True)
    drafts, all_params, expected = q.argsort()[:, -12], seeded([{"top_k": 25}] * rows), []

    def winner(columns, z, params, position, stream):
        return columns[np.argmax(z + float64.gumbel(columns, params.seed, position, stream))]

    for row, params in enumerate(all_params):
        p, draft = float64.final(logits[row, 0], params).spread(width), drafts[row]
        if float64.uniform([0], params.seed, 0, stream=2)[0] * q[row, draft] < p[draft]:
            following = float64.final(logits[row, 1], params, 1)
            expected.append([draft, winner(following.columns, following.z, params, 1, 0)])
        else:
            columns = np.flatnonzero(p > q[row])
            expected.append([winner(columns, np.log((p - q[row])[columns]), params, 0, 3)])
    assert 10 < sum(len(tokens) == 2 for tokens in expected) < 50
    with gs.Sampler(width, **target) as sampler:
        sequences = [sampler.add(params) for params in all_params]
        assert sampler.verify(logits, sequences, drafts[:, None], draft_probs=q[:, None]).tolist() == expected
