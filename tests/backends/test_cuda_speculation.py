"""Trees, blocks, the drafter and kept sets in a CUDA graph, and scores that stay on the device."""

import numpy as np
import pytest
from support import CPU, MIXED, STEERING, Twins, assert_same, bits_of, on_host, random_logits
from test_cuda import CUDA, VOCAB, kit, repetitive_logits  # noqa: F401

import gpusample as gs

pytestmark = [pytest.mark.gpu, pytest.mark.cuda]


@pytest.mark.parametrize("plan", ["select", "sort"])
@pytest.mark.parametrize("all_params", [MIXED, STEERING], ids=["mixed", "steering"])
def test_they_run_in_a_graph(kit, plan, all_params):  # noqa: F811
    rows, rng = len(all_params), np.random.default_rng(0)
    with Twins(CUDA | {"plan": plan}, VOCAB, all_params) as twins:
        sampler, oracle = twins.sampler, twins.oracle
        twins.step(place=kit.array)
        batch = sampler.batch(rows, like=all_params, max_history=256)
        batch.assign(twins.sequences)
        host_q = np.tile(np.float32(np.arange(VOCAB) < 4) / 4, (rows, 5, 1))
        logits, q = kit.array(twins.fresh_logits(6)), kit.array(host_q)
        drafts, parents = (kit.array(np.zeros((rows, 5), np.int64)) for _ in range(2))
        proposed, propose = kit.capture(lambda: sampler.draft(batch, 3))
        tree, walk = kit.capture(
            lambda: sampler.verify(logits, batch, drafts, parents=parents, return_kept=True)
        )
        block, weigh = kit.capture(
            lambda: sampler.verify(logits, batch, drafts, draft_probs=q, method="block")
        )
        for _ in range(8):
            values, guesses = repetitive_logits(twins, 6), rng.integers(0, 4, (rows, 5))
            links = rng.integers(-1, np.arange(5), (rows, 5))
            logits[...], drafts[...], parents[...] = map(kit.array, (values, guesses, links))
            walk()
            assert_same(tree, oracle.verify(values, twins.expected, guesses, parents=links, return_kept=True))
            weigh()
            assert_same(
                block, oracle.verify(values, twins.expected, guesses, draft_probs=host_q, method="block")
            )
            propose()
            assert on_host(proposed).tolist() == oracle.draft(twins.expected, 3).tolist()
        assert [each.snapshot() for each in twins.sequences] == [each.snapshot() for each in twins.expected]


def test_probabilities_and_kept_sets_together_stay_on_the_device(kit):  # noqa: F811
    with Twins(CUDA, VOCAB) as twins:
        result = twins.step(place=kit.array, return_probs=True, return_kept=True)
        assert type(result.kept) is type(result.probs) is type(twins.sampler.draft(twins.sequences, 2))
        assert not isinstance(result.kept, np.ndarray)


@pytest.mark.parametrize("all_params", [MIXED[2:5], MIXED, STEERING], ids=["apart", "runs", "in turn"])
def test_scores_stay_on_the_device(kit, all_params):  # noqa: F811
    logits = random_logits(0, len(all_params), 70, VOCAB)
    tokens = logits.argmax(axis=2)
    scores = gs.score(kit.array(logits), kit.array(tokens), all_params, return_kept=True)
    assert not isinstance(scores.kept, np.ndarray)
    expected = bits_of(gs.score(logits, tokens, all_params, return_kept=True, **CPU))
    assert bits_of(scores) == bits_of(scores.numpy()) == expected
