"""`gpusample.integrations.transformers.generate`, on tiny random models."""

import copy

import pytest
from conftest import require

import gpusample as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import (  # noqa: E402
    EOS,
    PAD,
    PARAMS,
    PROMPTS,
    VOCABULARY,
    WITH_LOGITS,
    Collector,
    assert_rows_replay,
    padded,
    tiny_model,
)

from gpusample.integrations.transformers import generate  # noqa: E402


@pytest.fixture(scope="module")
def tiny():
    return tiny_model()


def run(model, params, prompts=PROMPTS, **kwargs):
    """Each row's new tokens."""
    inputs = padded(prompts)
    output = generate(model, params, **{"backend": "cpu", "max_new_tokens": 12, **inputs, **kwargs})
    return output[:, inputs["input_ids"].shape[1] :].tolist()


def test_each_row_is_drawn_with_its_own_params_and_prompt(tiny, target):
    all_params = [PARAMS, gs.SamplingParams(min_p=0.1, frequency_penalty=1, penalize_prompt="all", seed=8)]
    assert_rows_replay(
        generate(tiny, all_params, **target, **padded(PROMPTS), **WITH_LOGITS), all_params, PROMPTS
    )


def test_greedy_equals_transformers_own(tiny):
    settings = {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}
    expected = tiny.generate(**padded(PROMPTS[:1]), max_new_tokens=12, do_sample=False, **settings)
    assert run(tiny, gs.SamplingParams.from_hf(settings), PROMPTS[:1]) == expected[:, 5:].tolist()


@pytest.mark.parametrize("mask", [{}, {"attention_mask": None}], ids=["given", "inferred"])
def test_padding_is_not_history(tiny, mask):
    params = gs.SamplingParams(logit_bias={PAD: 100}, no_repeat_ngram_size=1, seed=1)
    assert run(tiny, params, max_new_tokens=1, **mask) == [[PAD], [PAD]]


def test_params_replace_the_models_settings(tiny):
    model = copy.deepcopy(tiny)
    expected = run(model, PARAMS)
    model.generation_config.update(
        do_sample=True, temperature=0.1, repetition_penalty=9.0, suppress_tokens=expected[0], min_length=99
    )
    assert run(model, PARAMS) == expected
    assert model.generation_config.temperature == 0.1


def test_a_generation_config_gives_the_rest(tiny):
    config = transformers.GenerationConfig(max_new_tokens=3, do_sample=True, repetition_penalty=9.0)
    output = generate(tiny, PARAMS, backend="cpu", generation_config=config, **padded(PROMPTS))
    assert output[:, 5:].tolist() == run(tiny, PARAMS, max_new_tokens=3)


def test_return_sequences_are_choices(tiny):
    expected = [run(tiny, PARAMS.for_choice(i), [prompt])[0] for prompt in PROMPTS for i in range(2)]
    assert expected[0] != expected[1]
    assert run(tiny, PARAMS, num_return_sequences=2) == expected


def test_a_stop_token_ends_only_its_own_row(tiny):
    first, second = run(tiny, PARAMS)
    stopping = PARAMS.replace(stop_token_ids=[first[2], second[2]])
    assert run(tiny, [stopping, PARAMS]) == [first[:3] + [PAD] * 9, second]


def test_min_tokens_holds_back_the_models_end(tiny):
    (tokens,) = run(tiny, gs.SamplingParams(logit_bias={EOS: 100}, min_tokens=3), PROMPTS[:1])
    assert tokens.index(EOS) == 3 == len(tokens) - 1


def test_the_callers_processors_run_first_and_padding_columns_never_win(tiny):
    def favour_the_last(input_ids, scores):
        return scores + 100 * torch.arange(VOCABULARY)

    assert (
        run(tiny, PARAMS.replace(repetition_penalty=1), logits_processor=[favour_the_last], vocab_size=200)
        == [[199] * 12] * 2
    )


def test_no_token_is_an_error_only_in_a_row_that_is_still_running(tiny):
    runs_out = gs.SamplingParams(allowed_token_ids=[20, 21], no_repeat_ngram_size=1, seed=1)
    with pytest.raises(gs.NoTokenError) as caught:
        run(tiny, [PARAMS, runs_out])
    assert caught.value.rows == [1]

    def end_the_second(input_ids, scores):
        return torch.tensor([False, input_ids.shape[1] >= 7])

    first, second = run(tiny, [PARAMS, runs_out], stopping_criteria=[end_the_second])
    assert first == run(tiny, PARAMS)[0]
    assert sorted(second) == [PAD] * 10 + [20, 21]


def test_embeddings_in_place_of_ids(tiny):
    inputs, params = padded(PROMPTS), PARAMS.replace(repetition_penalty=1)
    inputs["inputs_embeds"] = tiny.get_input_embeddings()(inputs.pop("input_ids"))
    assert generate(tiny, params, backend="cpu", max_new_tokens=12, **inputs).tolist() == run(tiny, params)


def test_an_encoder_decoders_history_is_the_decoders():
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=VOCABULARY,
        d_model=16,
        d_kv=8,
        d_ff=16,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=PAD,
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    output = generate(model, PARAMS, backend="cpu", **padded(PROMPTS), **WITH_LOGITS)
    assert_rows_replay(output, [PARAMS] * 2, [[PAD]] * 2)


def test_ids_may_be_positional(tiny):
    ids = torch.tensor(PROMPTS[:1])
    assert generate(tiny, PARAMS, ids, max_new_tokens=12)[:, 5:].tolist() == run(tiny, PARAMS, PROMPTS[:1])


def test_set_seed_repeats_a_run_without_a_seed(tiny):
    def seeded(seed):
        transformers.set_seed(seed)
        return run(tiny, PARAMS.replace(seed=None), PROMPTS[:1] * 2)

    first, second = seeded(0)
    assert first != second
    assert seeded(0) == [first, second] != seeded(1)


@pytest.mark.parametrize(
    "changes", [{}, {"dynatemp_range": 0.4}, {"dry_multiplier": 2, "xtc_probability": 0.5}], ids=str
)
def test_the_softmax_of_the_scores_is_what_was_drawn_from(tiny, changes):
    params = PARAMS.replace(**changes)
    output = generate(tiny, params, vocab_size=290, output_scores=True, **padded(PROMPTS), **WITH_LOGITS)
    assert list(output)[:3] == ["sequences", "scores", "logits"]
    with gs.Sampler(290, backend="cpu") as sampler:
        sequences = [sampler.add(params, prompt) for prompt in PROMPTS]
        for scores, logits in zip(output.scores, output.logits, strict=True):
            expected = sampler.step(logits, sequences, return_probs=True).probs
            torch.testing.assert_close(scores.softmax(-1), torch.nn.functional.pad(expected, (0, 10)))


def test_logprobs_are_those_of_the_logits(tiny):
    output = generate(tiny, PARAMS.replace(logprobs=3), backend="cpu", **padded(PROMPTS), **WITH_LOGITS)
    expected = torch.stack(output.logits, dim=1).log_softmax(-1)
    chosen = expected.gather(2, output.sequences[:, 5:, None])
    torch.testing.assert_close(output.logprobs, chosen[..., 0], atol=1e-4, rtol=0)
    torch.testing.assert_close(output.top_logprobs, expected.topk(3).values, atol=1e-4, rtol=0)
    assert output.top_ids.tolist() == expected.topk(3).indices.tolist()
    assert output.ranks.tolist() == (expected >= chosen).sum(-1).tolist()


@pytest.mark.parametrize("negative", [None, [[20, 21]], [[20, 21], [22, 23]]])
def test_greedy_guidance_equals_transformers_own(tiny, negative):
    given = {"negative_prompt_ids": torch.tensor(negative)} if negative else {}
    expected = tiny.generate(**padded(PROMPTS), max_new_tokens=12, guidance_scale=3.0, **_per_row(given))
    greedy = gs.SamplingParams(temperature=0)
    assert (
        run(tiny, greedy.replace(guidance_scale=3), **given) == expected[:, 5:].tolist() != run(tiny, greedy)
    )


def _per_row(arguments):
    return {name: value.expand(len(PROMPTS), -1) for name, value in arguments.items()}


@pytest.mark.parametrize("window", [None, 4], ids=["full", "sliding"])
@pytest.mark.parametrize("drafter", ["itself", "another", "lookup"])
def test_drafts_change_nothing_but_the_number_of_passes(drafter, window):
    model = tiny_model("mistral", num_key_value_heads=1, sliding_window=window)
    params = gs.SamplingParams(temperature=0.3, allowed_token_ids=range(20, 24), logprobs=1, seed=3)
    drafting = {"prompt_lookup_num_tokens": 3}
    if drafter != "lookup":
        assistant = tiny_model("mistral", num_key_value_heads=1, sliding_window=None)
        if drafter == "another":  # near enough to be right at times
            assistant.lm_head.weight.data += 0.2 * torch.randn_like(assistant.lm_head.weight)
        assistant.generation_config.update(suppress_tokens=[*range(20), *range(24, VOCABULARY)])
        assistant.generation_config.assistant_confidence_threshold = 0
        drafting = {"assistant_model": assistant}
    passes, outputs = [], []
    model.register_forward_hook(lambda *_: passes.append(len(outputs)))
    for more in ({}, drafting):
        streamer = Collector()
        arguments = WITH_LOGITS | {"max_new_tokens": 40, "output_scores": True, "streamer": streamer}
        outputs.append(
            (generate(model, params, **padded(PROMPTS[:1]), **arguments, **more), streamer.received)
        )
    (plain, plain_stream), (drafted, drafted_stream) = outputs
    assert (drafted.sequences.tolist(), drafted_stream) == (plain.sequences.tolist(), plain_stream)
    for name in ("logits", "scores", "logprobs"):
        torch.testing.assert_close(drafted[name], plain[name], atol=1e-3, rtol=0)
    assert drafted.past_key_values.get_seq_length() == plain.past_key_values.get_seq_length()
    assert passes.count(1) < passes.count(0) == 40


def test_prompt_lookup_verifies_what_the_sampler_drafts(tiny, monkeypatch):
    drafted, verified, draft, verify = [], [], gs.Sampler.draft, gs.Sampler.verify
    monkeypatch.setattr(gs.Sampler, "draft", lambda *a, **k: drafted.append(draft(*a, **k)) or drafted[-1])
    monkeypatch.setattr(gs.Sampler, "verify", lambda *a: verified.append(a[3][0].tolist()) or verify(*a))
    params = gs.SamplingParams(forced_ids=dict(enumerate([20, 21, 22] * 4)))
    generate(tiny, params, torch.tensor([[20, 21, 22, 5]]), max_new_tokens=12, prompt_lookup_num_tokens=2)
    assert verified[:3] == [[], [21, 22], [21, 22]]
    assert [each[0].tolist() for each in drafted[:2]] == verified[1:3]
    generate(tiny, params, torch.tensor([[5, 20, 21, 5]]), max_new_tokens=3, prompt_lookup_num_tokens=2)
    assert verified[-1] == [20, 21]  # already with the prompt's pass
    with pytest.raises(gs.ParameterError, match="prompt_lookup_num_tokens"):
        generate(tiny, params, torch.tensor([[5]]), max_new_tokens=2, prompt_lookup_num_tokens=0)


def test_a_criterion_ends_a_run_of_kept_drafts_where_it_ends_plain_decoding(tiny):
    def at_eight(input_ids, scores):
        return torch.tensor([input_ids.shape[1] == 8])

    greedy, assistant = gs.SamplingParams(temperature=0), copy.deepcopy(tiny)
    assistant.generation_config.assistant_confidence_threshold = 0
    drafted = run(tiny, greedy, PROMPTS[:1], stopping_criteria=[at_eight], assistant_model=assistant)
    assert drafted == [run(tiny, greedy, PROMPTS[:1])[0][:3]]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 2),
        ("prompt_lookup_num_tokens", 3),  # with two prompts
        ("graph", True),
        ("graph", "no"),
        ("penalty_alpha", 0.6),
        ("custom_generate", print),
        ("cache_implementation", "paged"),
        ("negative_prompt_ids", torch.ones(1, 2)),
        ("watermarking_config", {"bias": 2}),
        ("temperature", 0.5),
        ("do_sample", False),
        ("min_new_tokens", 2),
    ],
)
def test_refused_arguments(tiny, name, value):
    with pytest.raises(gs.ParameterError, match=name) as caught:
        run(tiny, PARAMS, **{name: value})
    assert caught.value.name == name


def test_an_assistant_for_two_prompts_and_the_models_own_beams_are_refused(tiny):
    with pytest.raises(gs.ParameterError, match="assistant_model"):
        run(tiny, PARAMS, assistant_model=tiny)
    model = copy.deepcopy(tiny)
    model.generation_config.num_beams = 4
    with pytest.raises(gs.ParameterError, match="pass num_beams=1"):
        run(model, PARAMS)
    assert run(model, PARAMS, num_beams=1) == run(tiny, PARAMS)


@pytest.mark.parametrize(
    ("params", "name"),
    [
        (gs.SamplingParams(logprobs=0), "logprobs"),
        (gs.SamplingParams(logit_bias={VOCABULARY: 1}), "logit_bias"),
        ([PARAMS] * 3, "params"),
        ({"top_k": 5}, "params"),
    ],
)
def test_refused_params(tiny, params, name):
    with pytest.raises(gs.ParameterError) as caught:
        run(tiny, params)
    assert caught.value.name == name


@pytest.mark.gpu
def test_the_logits_stay_on_the_gpu(tiny, monkeypatch):
    require("cuda")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    from torch.utils._python_dispatch import TorchDispatchMode

    downloads, steps = [], []

    class WatchDownloads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not result.is_cuda:
                downloads.extend(each.numel() for each in args if torch.is_tensor(each) and each.is_cuda)
            return result

    step = gs.Sampler.step

    def watched_step(sampler, logits, sequences, **more):
        result = step(sampler, logits, sequences, **more)
        steps.append((sampler.device.backend, logits.is_cuda, result.tokens.is_cuda))
        return result

    model = copy.deepcopy(tiny).cuda()
    inputs = {name: tensor.cuda() for name, tensor in padded(PROMPTS).items()}
    with monkeypatch.context() as patch, WatchDownloads():
        patch.setattr(gs.Sampler, "step", watched_step)
        output = generate(model, PARAMS, graph=False, **inputs, **WITH_LOGITS)
    assert set(steps) == {("cuda", True, True)}
    assert 0 < max(downloads) < VOCABULARY  # the prompts come down, which shows that the watch works
    assert_rows_replay(output, [PARAMS] * 2, PROMPTS)
