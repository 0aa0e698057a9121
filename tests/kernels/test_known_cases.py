"""Small inputs of kinds that broke other samplers, with their answers worked out beforehand."""

import float64
import numpy as np
import pytest

import gpusample as gs
from gpusample.parity.known import KNOWN, read

each_case = pytest.mark.parametrize("case", KNOWN["cases"], ids=lambda case: case["name"])


@each_case
def test_distribution_token_and_status(case, target):
    logits, params, prompt, accepted, options = read(case)
    with gs.Sampler(logits.shape[1], **target) as sampler:
        sequence = sampler.add(params, prompt, tokens=accepted)
        probs = sampler.probs(logits, [sequence], **options)[0]
        result = sampler.step(logits, [sequence], **options)
    np.testing.assert_allclose(probs, case["probs"], rtol=0, atol=6e-5)
    assert (probs > 0).tolist() == [p > 0 for p in case["probs"]]
    assert result.status[0] == sum(gs.Status[name] for name in case.get("status", ()))
    assert result.tokens[0] in (np.flatnonzero(case["probs"]).tolist() or [-1])


@each_case
def test_float64_gives_the_same_answers(case):
    logits, params, prompt, accepted, options = read(case)
    scores = float64.scores(logits[0], params, prompt, accepted, **options)
    probs = float64.final(scores, params, len(accepted)).spread(len(scores))
    np.testing.assert_allclose(probs, case["probs"], rtol=0, atol=6e-5)


@pytest.mark.parametrize("case", KNOWN["refused"], ids=lambda case: str(case["params"]))
def test_refused_by_name(case, target):
    settings = {name: float(value) if value == "nan" else value for name, value in case["params"].items()}
    with pytest.raises(gs.ParameterError) as caught:
        gs.sample([0.0, 1.0, 2.0], gs.SamplingParams.from_dict(settings), **target)
    assert caught.value.name == case["names"]
    assert case["names"] in str(caught.value)


@pytest.mark.parametrize("tiny", [2.0**-126, 1e-300])
def test_a_tiny_dynamic_temperature_shares_a_tie_as_a_tiny_fixed_one_does(target, tiny):
    for settings in ({"temperature": tiny}, {"temperature": 0, "dynatemp_range": tiny}):
        probs = gs.probs([1.0, 1.0, 0.0], gs.SamplingParams(**settings), **target)
        np.testing.assert_allclose(probs[0], [0.5, 0.5, 0], rtol=0, atol=1e-6)
