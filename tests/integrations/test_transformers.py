"""`gpusample.integrations.transformers.generate`, on a tiny random model and on a real one."""

import copy

import pytest
from conftest import require
from models import SMOLLM2, require_model

import gpusample as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from gpusample.integrations.transformers import generate  # noqa: E402

VOCABULARY, PAD, EOS = 300, 0, 1
PROMPTS = [[5, 6, 7, 8, 9], [10, 11]]
PARAMS = gs.SamplingParams(temperature=0.8, top_k=40, repetition_penalty=1.3, seed=7)


@pytest.fixture(scope="module")
def tiny():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
        pad_token_id=PAD,
        eos_token_id=EOS,
    )
    return transformers.LlamaForCausalLM(config).eval()


def padded(prompts):
    width = max(map(len, prompts))
    ids = torch.tensor([[PAD] * (width - len(prompt)) + prompt for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def run(model, params, prompts=PROMPTS, **kwargs):
    """Each row's new tokens."""
    inputs = padded(prompts)
    output = generate(model, params, **{"backend": "cpu", "max_new_tokens": 12, **inputs, **kwargs})
    return output[:, inputs["input_ids"].shape[1] :].tolist()


def replay(logits, params, prompt):
    with gs.Sampler(logits.shape[1], backend="cpu") as sampler:
        sequence = sampler.add(params, prompt)
        return [sampler.step(row, [sequence]).tolist()[0] for row in logits]


def assert_rows_replay(output, all_params, prompts):
    logits = torch.stack(output.logits, dim=1).cpu()
    for row, (params, prompt) in enumerate(zip(all_params, prompts, strict=True)):
        assert output.sequences[row, -logits.shape[1] :].tolist() == replay(logits[row], params, prompt)


WITH_LOGITS = {
    "max_new_tokens": 12,
    "eos_token_id": None,
    "return_dict_in_generate": True,
    "output_logits": True,
}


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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 2),
        ("prompt_lookup_num_tokens", 3),
        ("penalty_alpha", 0.6),
        ("custom_generate", print),
        ("cache_implementation", "paged"),
        ("negative_prompt_ids", torch.ones(1, 2)),
        ("watermarking_config", {"bias": 2}),
        ("output_scores", True),
        ("temperature", 0.5),
        ("do_sample", False),
        ("min_new_tokens", 2),
    ],
)
def test_refused_arguments(tiny, name, value):
    with pytest.raises(gs.ParameterError, match=name) as caught:
        run(tiny, PARAMS, **{name: value})
    assert caught.value.name == name


def test_an_assistant_and_the_models_own_beams_are_refused(tiny):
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
        (gs.SamplingParams(guidance_scale=2), "guidance_scale"),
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

    def watched_step(sampler, logits, sequences):
        result = step(sampler, logits, sequences)
        steps.append((sampler.device.backend, logits.is_cuda, result.tokens.is_cuda))
        return result

    model = copy.deepcopy(tiny).cuda()
    inputs = {name: tensor.cuda() for name, tensor in padded(PROMPTS).items()}
    with monkeypatch.context() as patch, WatchDownloads():
        patch.setattr(gs.Sampler, "step", watched_step)
        output = generate(model, PARAMS, **inputs, **WITH_LOGITS)
    assert set(steps) == {("cuda", True, True)}
    assert 0 < max(downloads) < VOCABULARY  # the prompts come down, which shows that the watch works
    assert_rows_replay(output, [PARAMS] * 2, PROMPTS)


@pytest.fixture(scope="module")
def smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(require_model(SMOLLM2), dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")


@pytest.mark.long
@pytest.mark.model
def test_a_real_left_padded_batch_equals_its_rows_alone(smollm2):
    model, tokenizer = smollm2

    def complete(prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        output = generate(model, PARAMS, backend="cpu", max_new_tokens=8, **inputs)
        return tokenizer.batch_decode(output, skip_special_tokens=True)

    prompts = ["Once upon a time, in a village by the sea, there lived", "Water is"]
    texts = complete(prompts)
    assert texts == [complete([prompt])[0] for prompt in prompts]
    assert all(len(text) > len(prompt) + 8 for text, prompt in zip(texts, prompts, strict=True))


@pytest.mark.model
def test_a_real_stream_ends_at_a_stop_string(smollm2):
    model, tokenizer = smollm2
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    inputs = tokenizer("1, 2, 3, 4,", return_tensors="pt")
    options = {"streamer": streamer, "stop_strings": "7", "tokenizer": tokenizer, "max_new_tokens": 20}
    generate(model, gs.SamplingParams(top_p=0.5, seed=7), backend="cpu", **inputs, **options)
    assert "".join(streamer) == " 5, 6, 7"
