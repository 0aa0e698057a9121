"""Biased sequences, the first token's bans and forced tokens, beside transformers' own processors."""

import numpy as np
import pytest
from integrations.other_samplers import ROWS, assert_same, ours, processed, repetitive, untied
from scipy.special import softmax

import gpusample as gs

pytest.importorskip("torch")
hf = pytest.importorskip("transformers")


def test_sequence_bias(real_rows):
    for row in ROWS:
        logits = untied(real_rows[row])
        prompt, accepted = repetitive(logits, row)
        history, best = prompt + accepted, np.argsort(-logits)[:8].tolist()
        biases = {
            (best[0],): -1.0,
            (*history[-1:], best[0]): -2.5,
            (*history[-3:], best[0]): 0.75,  # three that add up
            (*history[-len(accepted) - 2 :], best[1]): 3.0,  # begins in the prompt
            (*history[-2:], best[2]): -np.inf,
            (best[7], best[3]): 9.0,  # does not match
        }
        processors = [hf.SequenceBiasLogitsProcessor(biases), hf.RepetitionPenaltyLogitsProcessor(1.3)]
        params = gs.SamplingParams(sequence_bias=biases, repetition_penalty=1.3)
        assert_same(ours(logits, params, prompt, accepted), processed(processors, logits, history))


@pytest.mark.parametrize("history", [[], [1], [0, 1], [2, 0, 1]], ids=str)
def test_a_biased_sequence_beside_a_short_history(history):
    logits, biases = np.zeros(4, np.float32), {(0, 1, 3): 2.0}
    got = ours(logits, gs.SamplingParams(sequence_bias=biases), history)
    assert_same(got, processed([hf.SequenceBiasLogitsProcessor(biases)], logits, history))
    assert (got[3] > 0.5) == (len(history) >= 2)


@pytest.mark.parametrize("position", range(3))
def test_begin_suppress_ids(position, real_rows):
    for row in ROWS:
        logits = untied(real_rows[row])
        prompt, accepted = repetitive(logits, row)
        best = np.argsort(-logits)[:3].tolist()
        processor = hf.SuppressTokensAtBeginLogitsProcessor(best, begin_index=len(prompt))
        got = ours(logits, gs.SamplingParams(begin_suppress_ids=best), prompt, accepted[:position])
        assert_same(got, processed([processor], logits, prompt + accepted[:position]))
        assert got[best].any() == (position > 0)


@pytest.mark.parametrize("position", range(5))
def test_forced_ids(position, real_rows):
    """As for BART, whose decoder starts from one token. Forcing beats the bans that run before it."""
    logits, accepted = untied(real_rows[0]), [9, 8, 7, 6][:position]
    params = gs.SamplingParams(forced_ids={0: 40, 3: 41}, bad_words_ids=[[40], [41]], top_p=0.9)
    processors = [
        hf.NoBadWordsLogitsProcessor([[40], [41]]),
        hf.ForcedBOSTokenLogitsProcessor(40),
        hf.ForcedEOSTokenLogitsProcessor(max_length=5, eos_token_id=41),
        hf.TopPLogitsWarper(0.9),
    ]
    got = ours(logits, params, [2], accepted)
    assert_same(got, processed(processors, logits, [2, *accepted]))
    assert got[[40, 41]].tolist() == [position == 0, position == 3]


def test_transformers_suppresses_a_forced_token():
    logits = np.zeros(4, np.float32)
    assert ours(logits, gs.SamplingParams(forced_ids={0: 1}, logit_bias={1: -np.inf}), [2])[1] == 1
    processors = [hf.ForcedBOSTokenLogitsProcessor(1), hf.SuppressTokensLogitsProcessor([1])]
    assert np.isinf(processed(processors, logits, [2])).all()


def test_transformers_forces_any_of_several_end_tokens():
    forcing = hf.ForcedEOSTokenLogitsProcessor(max_length=2, eos_token_id=[1, 3])
    assert softmax(processed([forcing], np.float32([0, 1, 2, 3]), [2])).tolist() == [0, 0.5, 0, 0.5]
