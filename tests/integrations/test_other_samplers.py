"""The final distribution on real rows, beside what transformers' and llama.cpp's own code gives."""

import numpy as np
import pytest
from integrations.other_samplers import ROWS, assert_same, dry, ours, processed, repetitive, sampled, untied
from scipy.special import softmax

import gpusample as gs


@pytest.fixture(scope="module")
def hf():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


WARPERS = {
    "temperature": "TemperatureLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.6},
        {"top_k": 50},
        {"top_p": 0.9},
        {"temperature": 1.3, "top_p": 0.8},
        {"top_p": 0.1, "min_keep": 5},
        {"min_p": 0.05},
        {"min_p": 0.9, "min_keep": 5},
        {"typical_p": 0.3},
        {"typical_p": 0.9},
        {"typical_p": 0.05, "min_keep": 5},
        {"epsilon_cutoff": 3e-4},
        {"epsilon_cutoff": 0.5, "min_keep": 5},
        {"eta_cutoff": 2e-3},
        {"eta_cutoff": 0.5, "min_keep": 5},
        dict(zip(WARPERS, (1.4, 200, 0.97, 0.002, 0.95, 1e-3, 5e-3), strict=True)),
    ],
    ids=str,
)
def test_filters_match_transformers(settings, hf, real_rows):
    least = {"min_tokens_to_keep": settings.get("min_keep", 1)}
    warpers = [
        getattr(hf, warper)(settings[name], **({} if name == "temperature" else least))
        for name, warper in WARPERS.items()
        if name in settings
    ]
    for row in ROWS:
        logits = untied(real_rows[row])
        assert_same(ours(logits, gs.SamplingParams(**settings)), processed(warpers, logits, []))


@pytest.mark.parametrize("temperature", [0.7, 1.0, 2.0])
@pytest.mark.parametrize("top_h", [0.1, 0.4, 0.9])
def test_top_h_matches_transformers(top_h, temperature, hf, real_rows):
    warpers = [hf.TemperatureLogitsWarper(temperature), hf.TopHLogitsWarper(top_h), hf.TopKLogitsWarper(50)]
    params = gs.SamplingParams(temperature=temperature, top_h=top_h, top_k=50)
    for row in ROWS:
        logits = untied(real_rows[row])
        assert_same(ours(logits, params), processed(warpers, logits, []))


def test_ties_at_the_kth_score_stay_as_in_transformers(hf, real_rows):
    logits = np.rint(real_rows[0]).astype(np.float32)
    got = ours(logits, gs.SamplingParams(top_k=50))
    assert np.count_nonzero(got) > 50
    assert_same(got, processed([hf.TopKLogitsWarper(50)], logits, []))


HF_RULES = {
    "repetition": lambda hf, best, end: (
        {"repetition_penalty": 1.3},
        hf.RepetitionPenaltyLogitsProcessor(1.3),
    ),
    "bias": lambda hf, best, end: (
        {"logit_bias": {best[0]: -2.5, best[3]: 1.0}},
        hf.SequenceBiasLogitsProcessor({(best[0],): -2.5, (best[3],): 1.0}),
    ),
    "suppress": lambda hf, best, end: (
        {"logit_bias": dict.fromkeys(best[:2], -np.inf)},
        hf.SuppressTokensLogitsProcessor(best[:2]),
    ),
    "allowed": lambda hf, best, end: (
        {"allowed_token_ids": best[1:]},
        hf.PrefixConstrainedLogitsProcessor(lambda *_: best[1:], 1),
    ),
    "n-grams": lambda hf, best, end: ({"no_repeat_ngram_size": 4}, hf.NoRepeatNGramLogitsProcessor(4)),
    "bad words": lambda hf, best, end: (
        {"bad_words_ids": (words := [[best[1]], [*end, best[0]], [best[7], best[2]]])},
        hf.NoBadWordsLogitsProcessor(words),
    ),
    "min_tokens": lambda hf, best, end: (
        {"min_tokens": 46, "stop_token_ids": best[5:7]},
        hf.MinNewTokensLengthLogitsProcessor(50, 46, best[5:7]),
    ),
}


@pytest.mark.parametrize("rule", HF_RULES)
def test_score_rules_match_transformers(rule, hf, real_rows):
    for row in ROWS:
        logits = untied(real_rows[row])
        prompt, accepted = repetitive(logits, row)
        settings, processor = HF_RULES[rule](hf, np.argsort(-logits)[:8].tolist(), accepted[-2:])
        scores = processed([processor], logits, prompt + accepted)
        assert not np.array_equal(scores, logits)
        assert_same(ours(logits, gs.SamplingParams(**settings), prompt, accepted), scores)


def test_guidance_matches_transformers_up_to_a_shift_that_repetition_sees(hf, real_rows):
    import torch

    logits, unconditional = real_rows[:2].astype(np.float32)
    guide = hf.UnbatchedClassifierFreeGuidanceLogitsProcessor(1.5, model=None)
    guide.get_unconditional_logits = lambda _: torch.tensor(unconditional[None, None], dtype=torch.float64)
    params, best = gs.SamplingParams(guidance_scale=1.5), [int(np.argmax(1.5 * logits - 0.5 * unconditional))]
    assert_same(ours(logits, params, unconditional=unconditional), processed([guide], logits, best))

    got = ours(logits, params.replace(repetition_penalty=1.3), best, unconditional=unconditional)
    theirs = softmax(processed([guide, hf.RepetitionPenaltyLogitsProcessor(1.3)], logits, best))
    assert np.abs(got - theirs).max() > 0.01


@pytest.fixture(scope="module")
def llama():
    return pytest.importorskip("llama_cpp")


def default_chain(llama, params, width):
    """In the order of llama.cpp's server."""
    least = params.min_keep
    penalties = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
    return [
        llama.llama_sampler_init_penalties(width, params.penalty_window, *penalties),
        dry(llama, params),
        llama.llama_sampler_init_top_n_sigma(params.top_n_sigma),
        llama.llama_sampler_init_top_k(params.top_k),
        llama.llama_sampler_init_typical(params.typical_p, least),
        llama.llama_sampler_init_top_p(params.top_p, least),
        llama.llama_sampler_init_min_p(params.min_p, least),
        llama.llama_sampler_init_xtc(params.xtc_probability, params.xtc_threshold, least, 0),
        llama.llama_sampler_init_temp_ext(
            params.temperature, params.dynatemp_range, params.dynatemp_exponent
        ),
    ]


OFF = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
REQUESTS = {
    "defaults": {},
    "penalties": {**OFF, "repeat_penalty": 1.2, "frequency_penalty": 0.1, "presence_penalty": 0.3},
    "dry": {**OFF, "dry_multiplier": 0.8, "dry_base": 1.3},
    "dry-short": {**OFF, "dry_multiplier": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 20},
    "xtc": {**OFF, "xtc_probability": 1, "xtc_threshold": 0.05},
    "xtc-min-keep": {**OFF, "top_k": 6, "xtc_probability": 1, "xtc_threshold": 0.03, "min_keep": 4},
    "top-n-sigma": {**OFF, "top_n_sigma": 1.5, "temperature": 1.5},
    "typical": {**OFF, "top_k": 100, "typical_p": 0.7},
    "dynatemp": {**OFF, "top_k": 200, "dynatemp_range": 0.6},
    "dynatemp-exponent": {"dynatemp_range": 1.5, "dynatemp_exponent": 0.7},
    "everything": {
        "repeat_penalty": 1.05, "dry_multiplier": 0.8, "top_n_sigma": 3, "typical_p": 0.98,
        "xtc_probability": 1, "dynatemp_range": 0.3,
    },
}  # fmt: skip


@pytest.mark.parametrize("name", REQUESTS)
def test_requests_match_llama_cpp(name, llama, real_rows):
    params, changed = gs.SamplingParams.from_llama_cpp({"dry_sequence_breakers": [], **REQUESTS[name]}), 0
    for row in ROWS:
        logits = untied(real_rows[row])
        prompt, accepted = repetitive(logits, row)
        scores = sampled(llama, default_chain(llama, params, len(logits)), logits, prompt + accepted)
        changed += not np.array_equal(scores, logits)
        assert_same(ours(logits, params, prompt, accepted), scores)
    assert changed >= 3


@pytest.mark.parametrize(
    ("settings", "logits", "kept_here", "kept_there"),
    [
        ({"top_k": 2}, [3, 1, 1, 1, 0], 4, 2),
        ({"typical_p": 0.3}, [0, 0, 0, 0, -9], 4, 2),
        ({"top_n_sigma": 1, "logit_bias": [[4, False]]}, [3, 2, 1, 0, -np.inf], 2, 2),
    ],
)
def test_ties_and_bans_beside_llama_cpp(settings, logits, kept_here, kept_there, llama):
    params, logits = gs.SamplingParams.from_llama_cpp({**OFF, **settings}), np.float32(logits)
    assert np.count_nonzero(ours(logits, params)) == kept_here
    assert np.isfinite(sampled(llama, default_chain(llama, params, 5), logits)).sum() == kept_there


def test_llama_cpp_counts_banned_tokens_in_dynamic_temperature(llama):
    logits, params = np.float32([2, 1, 0, *[-np.inf] * 20]), gs.SamplingParams(dynatemp_range=0.5)
    theirs = [
        sampled(llama, [llama.llama_sampler_init_temp_ext(1, 0.5, 1)], logits[:size]) for size in (3, 23)
    ]
    assert_same(ours(logits, params)[:3], theirs[0])
    assert np.abs(ours(logits, params) - softmax(theirs[1])).max() > 0.05


def test_transformers_keeps_ties_at_top_k_1(hf):
    logits = np.float32([1, 5, 5])
    assert ours(logits, gs.SamplingParams(top_k=1)).tolist() == [0, 1, 0]
    assert softmax(processed([hf.TopKLogitsWarper(1)], logits, [])).tolist() == [0, 0.5, 0.5]
