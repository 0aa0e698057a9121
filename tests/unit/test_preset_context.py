"""Keys whose effect depends on other settings: the samplers that they tune, and the defaults."""

import math

import numpy as np
import pytest

import gpusample as gs
from gpusample.presets.keys import setting_of

P = gs.SamplingParams
LOGITS = np.float32([1.5, 1.25, 1, 0.75, 0.5, 0.25, 0, -0.25])
BASE = P(temperature=0.7, seed=7, thinking_start_ids=[0, 1, 0, 1, 0], thinking_end_ids=[6])
SWITCHES = {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5}
SWITCHES |= {"dry_multiplier": 1, "xtc_probability": 1, "dynatemp_range": 0.5, "adaptive_target": 0.3}
SWITCHES |= {"mirostat_tau": 2, "thinking_budget": 2, "loop_max_period": 2, "no_repeat_ngram_size": 3}
SWITCHES |= {"logprobs": 1, "logprob_token_ids": [1], "top_k": 3}
TUNERS = {"dynatemp_exponent": 9, "xtc_threshold": 0.4, "xtc_protected_ids": [0], "mirostat_eta": 2}
TUNERS |= {"adaptive_decay": 0, "penalty_window": 1, "penalize_prompt": "none", "repetition_compounds": True}
TUNERS |= {"dry_base": 3, "dry_allowed_length": 9, "dry_window": 1, "dry_breaker_ids": [1]}
TUNERS |= {"dry_breaker_sequences": [[0, 1]], "thinking_start_ids": [7, 7], "thinking_end_ids": [5]}
TUNERS |= {"thinking_closing_ids": [5, 6], "loop_min_period": 2, "loop_count": 2}
TUNERS |= {"logprobs_mode": "processed"}


def observed(params):
    """All that a caller sees of some steps."""
    seen = []
    with gs.Sampler(len(LOGITS), backend="cpu") as sampler:
        sequence = sampler.add(params, [0, 1, 0, 1, 0, 1])
        for _ in range(24):
            seen.append(sampler.probs(LOGITS, [sequence]))
            result = sampler.step(LOGITS, [sequence])
            seen += [result.tokens, result.status, result.logprobs, result.id_logprobs]
    return [each.tolist() for each in seen if each is not None]


def test_a_key_needs_just_the_samplers_that_it_tunes():
    assert set(TUNERS) == {field for field in P().to_dict() if setting_of(field).needs} - {"mirostat_tau"}
    tuned = {tuner: set() for tuner in TUNERS}
    for switch, on in SWITCHES.items():
        params = BASE.replace(**{switch: on})
        before = observed(params)
        for tuner, value in TUNERS.items():
            others = ["all"] if tuner == "penalize_prompt" else []
            if any(observed(params.replace(**{tuner: each})) != before for each in (value, *others)):
                tuned[tuner].add(switch)
    assert tuned == {tuner: set(setting_of(tuner).needs) for tuner in TUNERS}


@pytest.mark.parametrize("strict", [False, True])
def test_the_mode_of_chosen_tokens_logprobs_is_not_dropped(strict):
    chosen = {"logprob_token_ids": [1]}
    for body, defaults in [(chosen, None), ({}, P(**chosen))]:
        with pytest.raises(gs.ParameterError, match="takes as post_sampling_probs") as caught:
            P.from_openai(body | {"logprobs_mode": "processed"}, defaults=defaults, strict=strict)
        assert caught.value.name == "logprobs_mode"
    params = P.from_openai(chosen | {"post_sampling_probs": True, "top_k": 1}, strict=strict)
    assert gs.sample(LOGITS, params, backend="cpu").id_logprobs.tolist() == [[-np.inf]]


@pytest.mark.parametrize(
    ("reader", "body"),
    [
        (P.from_openai, {"logit_bias": {"3": 1, "0": 100}}),
        (P.from_llama_cpp, {"logit_bias": [[3, 1], [0, 100]]}),
        (P.from_hf, {"sequence_bias": [[[3], 1], [[0], 100]]}),
    ],
)
def test_a_bias_replaces_the_defaults_biases_and_lifts_no_ban(reader, body):
    params = reader(body, defaults=P(temperature=0, logit_bias={0: -math.inf, 1: -math.inf, 2: 9}))
    assert params.logit_bias == {0: -math.inf, 1: -math.inf, 3: 1}
    assert gs.sample(LOGITS, params, backend="cpu").tolist() == [3]


def test_transformers_keys_lift_no_ban_of_the_defaults():
    defaults = P(temperature=0, begin_suppress_ids=[0], sequence_bias=[([7, 1], -math.inf), ([7, 4], 9)])
    body = {"begin_suppress_tokens": [2], "sequence_bias": [[[7, 1], 100], [[7, 5], 0.125]]}
    assert gs.explain(LOGITS, P.from_hf(body, defaults=defaults), prompt=[7]).token == 3
    assert P.from_hf({"begin_suppress_tokens": []}, defaults=defaults).begin_suppress_ids == (0,)
