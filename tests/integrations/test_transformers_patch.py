"""`patch` keeps the meaning of transformers' arguments."""

import copy
import logging
import pickle

import pytest

import gpusample as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import EOS, PARAMS, PROMPTS, WITH_LOGITS, assert_rows_replay, padded, tiny_model  # noqa: E402

from gpusample.integrations.transformers import generate, patch, unpatch  # noqa: E402

PROMPT = [[5, 6, 7, 8, 9], [10, 11, 12, 13, 14]]


@pytest.fixture(scope="module")
def stock():
    return tiny_model()


@pytest.fixture
def model(stock):
    return patch(copy.deepcopy(stock), backend="cpu")


@pytest.fixture
def steps(monkeypatch):
    """The parameters of the first row of each step."""
    seen, step = [], gs.Sampler.step

    def watched(sampler, logits, sequences, **more):
        seen.append(sequences[0].params)
        return step(sampler, logits, sequences, **more)

    monkeypatch.setattr(gs.Sampler, "step", watched)
    return seen


def favour_even(input_ids, scores):
    return scores - 2 * (torch.arange(scores.shape[1]) % 2)


SETTINGS = [
    {},
    {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    {"sequence_bias": [[[EOS], 50.0]], "min_new_tokens": 4},
    {"sequence_bias": [[[EOS], 50.0]], "min_length": 8},
    {"sequence_bias": [[[9, 20], 50.0]], "repetition_penalty": 2.0},
    {"bad_words_ids": [[token] for token in range(150)], "suppress_tokens": list(range(200, 280))},
    {"begin_suppress_tokens": list(range(290)), "repetition_penalty": 1.5},
    {"forced_eos_token_id": 7},
    {"exponential_decay_length_penalty": (3, 1.1)},
    {"guidance_scale": 2.0, "repetition_penalty": 1.5},
    {"logits_processor": [favour_even], "repetition_penalty": 3.0},
    {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(3.0)], "repetition_penalty": 1.1},
    {"prefix_allowed_tokens_fn": lambda row, ids: [20 + row, 30, 40]},
    {"renormalize_logits": True, "repetition_penalty": 1.5},
    {"watermarking_config": transformers.WatermarkingConfig(bias=3.0)},
]
SCORED = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_scores": True}


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "+".join(settings))
def test_greedy_tokens_and_scores_equal_transformers_own(stock, model, steps, settings):
    ours, expected = (each.generate(**padded(PROMPT), **SCORED, **settings) for each in (model, stock))
    assert len(steps) == len(ours.scores)
    assert ours.sequences.tolist() == expected.sequences.tolist()
    running = (expected.sequences[:, 4:-1] != EOS).cumprod(1).bool()
    scores = [torch.stack(each.scores, dim=1)[running] for each in (ours, expected)]
    torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {},  # transformers' default is a top-k of 50
        {"temperature": 0.6, "top_k": 0, "top_p": 0.8, "repetition_penalty": 1.4},
        {"temperature": 1.5, "min_p": 0.2, "typical_p": 0.7, "epsilon_cutoff": 0.01, "eta_cutoff": 0.01},
        {"temperature": 0.5, "watermarking_config": transformers.WatermarkingConfig()},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_sampling_draws_from_transformers_distribution(stock, model, settings):
    arguments = padded(PROMPT) | SCORED | {"max_new_tokens": 1, "do_sample": True} | settings
    ours, expected = model.generate(**arguments), stock.generate(**arguments)
    torch.testing.assert_close(ours.scores, expected.scores)
    assert ours.scores[0].gather(1, ours.sequences[:, -1:]).isfinite().all()


def test_the_models_config_a_given_one_and_arguments_count_in_that_order(model, steps):
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=7, top_p=0.5)
    config = transformers.GenerationConfig(top_k=9, top_p=0.6, max_new_tokens=1)
    model.generate(torch.tensor(PROMPT), config, top_p=0.7)
    assert (steps[0].temperature, steps[0].top_k, steps[0].top_p) == (0.5, 9, 0.7)


def test_extra_adds_to_the_arguments_and_a_call_may_bring_its_own(model):
    extra = gs.SamplingParams(dry_multiplier=2, bad_words_ids=[[40]], seed=7)
    arguments = {"do_sample": True, "temperature": 0.8, "top_k": 40, "suppress_tokens": [41]}
    expected = extra.replace(temperature=0.8, top_k=40, bad_words_ids=[[40], [41]])
    output = patch(model, extra=extra, backend="cpu").generate(**padded(PROMPTS), **arguments, **WITH_LOGITS)
    assert_rows_replay(output, [expected] * 2, PROMPTS)
    output = model.generate(
        **padded(PROMPTS), **arguments, **WITH_LOGITS, gpusample=gs.SamplingParams(seed=8)
    )
    own = gs.SamplingParams(temperature=0.8, top_k=40, bad_words_ids=[[41]], seed=8)
    assert_rows_replay(output, [own] * 2, PROMPTS)


def test_set_seed_repeats_a_run_and_greedy_leaves_the_generator_alone(model):
    def seeded(seed):
        transformers.set_seed(seed)
        return model.generate(**padded(PROMPT), do_sample=True, max_new_tokens=8).tolist()

    assert seeded(0) == seeded(0) != seeded(1)
    state = torch.get_rng_state()
    model.generate(**padded(PROMPT), max_new_tokens=2)
    assert torch.equal(torch.get_rng_state(), state)


def test_beam_search_runs_as_before(stock, model, steps, caplog):
    caplog.set_level(logging.INFO, "gpusample")
    arguments = padded(PROMPT) | {"num_beams": 3, "max_new_tokens": 5}
    patch(model, extra=gs.SamplingParams(dry_multiplier=1))
    assert model.generate(**arguments).tolist() == stock.generate(**arguments).tolist()
    assert not steps
    assert "num_beams" in caplog.text
    for unheeded in ({"gpusample": PARAMS}, {"do_sample": True}, {"graph": True}):
        with pytest.raises(gs.ParameterError, match="beam search"):
            model.generate(**arguments, **unheeded)


@pytest.mark.parametrize("method", [{"num_beams": 3}, {"num_beams": 3, "do_sample": True}], ids=str)
def test_a_patchs_graph_is_refused_where_transformers_decodes(model, method):
    arguments = padded(PROMPT) | method | {"max_new_tokens": 2}
    patch(model, graph=True)
    with pytest.raises(gs.ParameterError, match=r"graph=True.*beam search") as caught:
        model.generate(**arguments)
    assert caught.value.name == "graph"
    assert model.generate(**arguments, graph=False).shape == (2, 7)


def test_an_assistants_graph_is_refused(model):
    assistant = patch(tiny_model(seed=1), graph=True)
    with pytest.raises(gs.ParameterError, match=r"graph=True.*assistant"):
        model.generate(**padded(PROMPT[:1]), max_new_tokens=5, assistant_model=assistant)


def test_unpatch_undoes_any_number_of_patches(stock, model, steps):
    assert patch(model, backend="cpu") is model
    unpatch(model)
    unpatch(model)
    assert "generate" not in vars(model)
    model.generate(**padded(PROMPT), max_new_tokens=2)
    assert not steps


def test_generate_leaves_a_patchs_settings_out(stock, model):
    patch(model, extra=gs.SamplingParams(allowed_token_ids=[5]))
    ours, expected = (generate(each, PARAMS, **padded(PROMPT), max_new_tokens=5) for each in (model, stock))
    assert ours.tolist() == expected.tolist()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(model, steps, duplicate):
    other = duplicate(model)
    other.lm_head.weight.data[:] = 0
    assert other.generate(**padded(PROMPT), max_new_tokens=1)[:, -1].tolist() == [0, 0]
    assert len(steps) == 1


def test_a_patched_model_may_assist_a_patched_model(stock, model):
    assistant = patch(tiny_model(seed=1), extra=gs.SamplingParams(logprobs=1))
    arguments = padded(PROMPT[:1]) | {"max_new_tokens": 10, "repetition_penalty": 1.5}
    assert (
        model.generate(**arguments, assistant_model=assistant).tolist()
        == stock.generate(**arguments).tolist()
    )


def test_refusals(model):
    for name, call in {
        "model": lambda: patch(torch.nn.Linear(1, 1)),
        "extra": lambda: patch(model, extra={"top_k": 3}),
        "graph": lambda: patch(model, graph="yes"),
        "gpusample": lambda: model.generate(**padded(PROMPT), gpusample={"top_k": 3}),
    }.items():
        with pytest.raises(gs.ParameterError) as caught:
            call()
        assert caught.value.name == name
