"""Speculative decoding changes no output."""

import dataclasses

import numpy as np
import pytest
from scipy import stats
from support import CHAT, CPU, REMEMBERING, Twins, add_all, assert_same, histories, random_logits
from toy_model import (
    ALL_PARAMS,
    BASES,
    DRAFTS,
    LENGTH,
    PROMPT,
    SETTINGS,
    VOCAB,
    decode_plainly,
    model,
    plain_records,
    record_of,
)

import gpusample as gs
from gpusample import SamplingParams, Status


def test_every_parameter_is_covered_by_a_setting_that_matters():
    assert SETTINGS.keys() == {field.name for field in dataclasses.fields(SamplingParams)}
    without = decode_plainly([SamplingParams(**BASES[0] | others) for _, others in SETTINGS.values()])
    rows = zip(SETTINGS, without, plain_records(), strict=False)
    assert [name for name, before, after in rows if before == after] == []


@pytest.mark.parametrize("drafter", ["good", "bad", "random"])
def test_tokens_and_logprobs_equal_plain_decoding(target, drafter):
    plain, rng = plain_records(), np.random.default_rng(0)
    truth = np.array([[record[0] for record in row] + [0] * (LENGTH + DRAFTS - len(row)) for row in plain])
    records, counts = [[] for _ in plain], set()
    with gs.Sampler(VOCAB, **target) as sampler:
        sequences = add_all(sampler, ALL_PARAMS, PROMPT)
        while live := [row for row, done in enumerate(records) if len(done) < min(LENGTH, len(plain[row]))]:
            positions = np.array([len(records[row]) for row in live])[:, None] + np.arange(DRAFTS + 1)
            drafts = np.take_along_axis(truth[live], positions[:, :-1], axis=1)
            if drafter == "bad":
                drafts[:, 0] = (drafts[:, 0] + 1) % VOCAB
            elif drafter == "random":
                drafts = np.where(
                    rng.random(drafts.shape) < 0.6, drafts, rng.integers(-1, VOCAB, drafts.shape)
                )
            last = [records[row][-1][0] if records[row] else PROMPT[-1] for row in live]
            inputs = model(np.column_stack([last, drafts]), positions)
            result = sampler.verify(sequences=[sequences[row] for row in live], draft_tokens=drafts, **inputs)
            for index, (row, count) in enumerate(zip(live, result.counts.tolist(), strict=True)):
                assert count > 0
                assert result.tokens[index, count:].tolist() == [-1] * (DRAFTS + 1 - count)
                loops = [0] * (count - 1) + [result.status[index] & Status.LOOP]  # a loop ends the row
                records[row] += [
                    [*record_of(result, (index, j), ALL_PARAMS[row]), loops[j]] for j in range(count)
                ]
                if not result.status[index]:
                    counts.add(count)
        pushed = histories(sequences)
    for params, got, wanted, tokens in zip(ALL_PARAMS, records, plain, pushed, strict=True):
        assert got == wanted[: len(got)], params
        assert tokens == [record[0] for record in got], params
    assert counts == {"good": {DRAFTS + 1}, "bad": {1}, "random": set(range(1, DRAFTS + 2))}[drafter]


def wanting(*rows):
    """Logits [rows, positions, 40] that all but force these tokens."""
    return np.where(np.arange(40) == np.array(rows)[..., None], 60, 0).astype(np.float32)


@pytest.mark.parametrize("with_probs", [False, True])
def test_each_row_ends_for_its_own_reason(target, with_probs):
    drafts = [[1, 2, 3], [1, 9, 3], [1, -1, 3], [1, 40, 3], [-5, 2, 3], *[[1, 2, 3]] * 5]
    logits = wanting(*[[1, 2, 3, 4]] * 10)
    logits[6, 2] = logits[7, 0] = -np.inf
    logits[8, 1, 0] = logits[1, 2] = np.nan  # the second lies past the row's end
    all_params = [REMEMBERING] * 10
    all_params[5] = all_params[9] = REMEMBERING.replace(stop_token_ids=[2])
    options = {"draft_probs": wanting(*drafts) / 60} if with_probs else {}
    with Twins(target, 40, all_params) as twins:
        twins.accept([-1] * 9 + [2])
        result = twins.verify(logits, drafts, **options)
        kept = [[1, 2, 3, 4][:count] for count in (4, 2, 2, 2, 1, 2, 2, 0, 4)] + [[2]]
        assert result.tolist(strict=False) == histories(twins.sequences) == kept
        assert result.counts.tolist() == [len(row) for row in kept]
        flags = [Status.STOP, Status.EMPTY, Status.EMPTY, Status.NAN, Status.STOP]
        assert result.status.tolist() == [Status.OK] * 5 + flags
        with pytest.raises(gs.NoTokenError) as caught:
            result.tolist()
        assert (caught.value.rows, result.ready()) == ([7], True)
        twins.check()


@pytest.mark.parametrize("length", [0, 64])
def test_the_shortest_and_the_longest_draft(target, length):
    tokens = (np.arange(2 * (length + 1)) ** 2 % 37).reshape(2, -1)
    with Twins(target, 40, [REMEMBERING.replace(dry_base=1), CHAT]) as twins:
        assert twins.verify(wanting(*tokens), tokens[:, :-1]).tolist() == tokens.tolist()
        twins.check()


def test_real_rows_with_draft_probabilities(target, real_rows):
    logits = real_rows[:12].reshape(4, 3, -1)
    all_params = [
        CHAT,
        REMEMBERING,
        SamplingParams(seed=1),
        SamplingParams(temperature=1.5, top_p=0.95, seed=2),
    ]
    blurred = (logits[:, :2] + random_logits(0, 4, 2, logits.shape[2])).reshape(8, -1)
    drafter = SamplingParams(seed=3)
    drafts = gs.sample(blurred, drafter, position=range(8), **CPU).tokens.reshape(4, 2)
    q = gs.probs(blurred, drafter, **CPU).reshape(4, 2, -1)
    with Twins(target, logits.shape[2], all_params) as twins:
        counts = twins.verify(logits, drafts, draft_probs=q).counts
        assert counts.min() < counts.max()
        twins.verify(logits, drafts)


def test_broken_draft_probabilities_count_as_zero_and_harm_no_other_row(target):
    logits, drafts = random_logits(0, 8, 3, 40), np.full((8, 2), 5)
    q = np.full((8, 2, 40), 1 / 40, np.float32)
    q[0], q[1], q[2, :, ::2], q[3, :, 1::2], q[4], q[5] = np.nan, -1, np.nan, -np.inf, np.inf, 1e30
    with Twins(target, 40, [REMEMBERING] * 8) as twins:
        result = twins.verify(logits, drafts, draft_probs=q)
        twins.rewind(result.counts)
        assert_same(twins.verify(logits, drafts, draft_probs=np.where(q > 0, q, 0)), result)
        assert (result.counts[:2].tolist(), result.counts[4:6].tolist()) == ([3, 3], [1, 1])


def assert_follows(tokens, distribution):
    observed, possible = np.bincount(tokens, minlength=len(distribution)), distribution > 0
    assert not observed[~possible].any()
    expected = distribution[possible] / distribution.sum() * len(tokens)
    assert stats.chisquare(observed[possible], expected).pvalue > 1e-4, (observed, expected)


@pytest.mark.long
@pytest.mark.parametrize(
    ("model_probs", "settings", "target_probs", "q"),
    [
        ([0.1, 0.45, 0.45], {}, [0.1, 0.45, 0.45], [0.6, 0.39, 0.01]),
        ([0.4, 0.3, 0.2, 0.1], {"temperature": 0.5, "top_k": 3}, [16, 9, 4, 0], [0.3, 0.0, 0.1, 0.6]),
    ],
    ids=["exposes shared noise", "filtered"],
)
def test_the_output_follows_the_target_distribution(target, model_probs, settings, target_probs, q):
    rows, q, p = 2000, np.array(q), np.divide(target_probs, np.sum(target_probs))
    # The drafter samples with the same seed and position as the verifier.
    with np.errstate(divide="ignore"):
        drafter_logits = np.tile(np.log(q), (rows, 1))
    drafts = gs.sample(drafter_logits, [SamplingParams(seed=seed) for seed in range(rows)], **CPU).tokens
    with gs.Sampler(len(p), **target) as sampler:
        sequences = [sampler.add(SamplingParams(seed=seed, **settings)) for seed in range(rows)]
        logits = np.tile(np.log(model_probs), (rows, 2, 1))
        result = sampler.verify(logits, sequences, drafts[:, None], draft_probs=np.tile(q, (rows, 1, 1)))
    accepted, (first, second) = result.counts == 2, result.tokens.T
    np.testing.assert_array_equal(first[accepted], drafts[accepted])
    assert_follows(first, p)
    assert_follows(first[~accepted], np.maximum(p - q, 0))
    assert_follows(first[accepted] * len(p) + second[accepted], np.outer(np.minimum(p, q), p).ravel())
    assert stats.binomtest(int(accepted.sum()), rows, np.minimum(p, q).sum()).pvalue > 1e-4


def test_a_perfect_drafter_is_always_accepted_and_then_a_step_follows(target):
    logits = random_logits(0, 16, 2, 40)
    with Twins(target, 40, [CHAT.replace(seed=seed) for seed in range(16)]) as twins:
        q = twins.oracle.probs(logits[:, 0], twins.expected)
        drafts = q.argmax(axis=1)
        result = twins.sampler.verify(logits, twins.sequences, drafts[:, None], draft_probs=q[:, None])
        twins.oracle.accept(twins.expected, drafts)
        following = twins.oracle.step(logits[:, 1], twins.expected).tokens
        assert result.tolist() == np.column_stack([drafts, following]).tolist()
