"""`banned_strings` in transformers, against a loop that has no cache and no batch."""

import copy

import pytest

import gpusample as gs
from gpusample.integrations.banned_strings import BannedStrings, Watcher

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import EOS, PAD, PROMPTS, Collector, padded, tiny_model, tiny_seq2seq  # noqa: E402
from tiny_tokenizers import byte_level  # noqa: E402

from gpusample.integrations.transformers import generate, patch  # noqa: E402

TOKENIZER = transformers.PreTrainedTokenizerFast(
    tokenizer_object=byte_level(), pad_token="<pad>", eos_token="</s>"
)
LETTERS = TOKENIZER.convert_tokens_to_ids(["a", "b", "c", "A", "B"])
PARAMS = gs.SamplingParams(allowed_token_ids=LETTERS, temperature=3, repetition_penalty=1.2, seed=7)
STRINGS = ["abc", "BB", "caa", "acab"]
LENGTH = 20
EVERYTHING = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def run(model, params=PARAMS, prompts=PROMPTS, **more):
    arguments = {"banned_strings": STRINGS, "tokenizer": TOKENIZER, "max_new_tokens": LENGTH} | more
    return generate(model, params, backend="cpu", **padded(prompts), **arguments)


def by_hand(logits_after, params, prompt, strings=STRINGS):
    """For each token: itself, its logits, its distribution and its logprob. Also the longest rewind."""
    watcher, steps = Watcher(BannedStrings(strings, gs.Vocabulary.from_tokenizer(TOKENIZER))), []
    longest = 0
    with gs.Sampler(300, backend="cpu") as sampler, torch.no_grad():
        sequence = sampler.add(params, prompt)
        while len(steps) < LENGTH and not (steps and steps[-1][0] in params.stop_token_ids):
            logits = logits_after(prompt + watcher.tokens)
            result = sampler.step(logits, [sequence], mask=watcher.mask(300), return_probs=True)
            steps.append((result.tolist()[0], logits, result.probs[0], result.logprobs))
            sampler.rewind([sequence], count := watcher.add(steps[-1][0]))
            del steps[len(steps) - count :]
            longest = max(longest, count)
    return [*map(list, zip(*steps, strict=True)), longest]


def uncached(model):
    return lambda ids: model(torch.tensor([ids]), use_cache=False).logits[0, -1]


def assert_clean(tokens):
    text = TOKENIZER.decode(tokens, skip_special_tokens=True).lower()
    assert not any(each.lower() in text for each in STRINGS)


def test_the_strings_may_come_in_a_generation_config(model):
    expected = run(model).tolist()
    assert expected != run(model, banned_strings=None).tolist()
    config = transformers.GenerationConfig(banned_strings=STRINGS)
    arguments = {**padded(PROMPTS), "tokenizer": TOKENIZER, "max_new_tokens": LENGTH}
    assert generate(model, PARAMS, backend="cpu", generation_config=config, **arguments).tolist() == expected
    patched = patch(copy.deepcopy(model), extra=PARAMS, backend="cpu")
    patched.generation_config.banned_strings = STRINGS
    assert patched.generate(**arguments).tolist() == expected


SLIDING = {"num_key_value_heads": 1, "head_dim": 16, "num_hidden_layers": 2, "sliding_window": 4}


@pytest.mark.parametrize(
    ("kind", "changes", "more"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"mirostat_tau": 2, "mirostat_eta": 0.5}),
        ("llama", {}, {"forced_ids": dict.fromkeys((3, 4), LETTERS[1])}),
        ("gpt2", {}, {"adaptive_target": 0.3}),
        ("mistral", SLIDING, {}),
        ("gemma3_text", SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}, {}),
    ],
)
def test_each_row_of_a_batch_is_what_it_would_be_alone(kind, changes, more):
    model, streamer = tiny_model(kind, **changes), Collector()
    params = [PARAMS.replace(seed=seed, logprobs=0, **more) for seed in (7, 8)]
    output, rewinds = run(model, params, streamer=streamer, **EVERYTHING), []
    for row, prompt in enumerate(PROMPTS):
        tokens, logits, probs, logprobs, longest = by_hand(uncached(model), params[row], prompt)
        assert output.sequences[row, 5:].tolist() == tokens
        assert [step[row] for step in streamer.received[1:-1]] == tokens
        assert_clean(tokens)
        for ours, expected in [
            (torch.stack(output.logits)[:, row], torch.stack(logits)),
            (torch.stack(output.scores)[:, row].softmax(-1), torch.stack(probs)),
            (output.logprobs[row], torch.cat(logprobs)),
        ]:
            torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)
        rewinds.append(longest)
    assert max(rewinds) >= 3


def test_rows_end_at_their_own_times_and_the_cache_can_be_continued(model):
    ending = PARAMS.replace(allowed_token_ids=[*LETTERS, EOS], stop_token_ids=[EOS], min_tokens=3)
    for seed in range(4):
        params = [ending.replace(seed=seed), ending.replace(seed=seed + 10)]
        output = run(model, params, return_dict_in_generate=True)
        alone = [by_hand(uncached(model), *pair)[0] for pair in zip(params, PROMPTS, strict=True)]
        width = max(map(len, alone))
        assert output.sequences[:, 5:].tolist() == [each + [PAD] * (width - len(each)) for each in alone]
        expected = model(output.sequences[:1, :-1]).past_key_values.layers[0].keys
        torch.testing.assert_close(output.past_key_values.layers[0].keys[:1], expected, atol=1e-3, rtol=0)


def test_text_is_streamed_as_soon_as_it_is_safe(model):
    streamer, seen = Collector(), []
    hook = model.register_forward_hook(lambda *_: seen.append(len(streamer.received) - 1))
    run(model, prompts=PROMPTS[:1], banned_strings="zebra", streamer=streamer)
    hook.remove()
    assert seen == list(range(LENGTH))


def test_without_a_match_the_text_is_plain_decodings(model):
    for more in ({}, {"stop_strings": ["ca"]}, {"num_return_sequences": 2}):
        plain = run(model, banned_strings=None, **more)
        assert run(model, banned_strings=["abx"], **more).tolist() == plain.tolist()


def test_a_stop_string_that_was_taken_back_does_not_end_the_row(model):
    assert run(model, stop_strings=["bb"]).tolist() == run(model).tolist()


def test_a_loop_ends_a_row(model):
    params = PARAMS.replace(allowed_token_ids=LETTERS[:2], loop_max_period=1, loop_count=4)
    assert TOKENIZER.decode(run(model, params, PROMPTS[:1], banned_strings=["b"])[0, 5:]) == "aaaa"


def test_a_row_with_no_way_on_ends_and_the_others_do_not(model, caplog):
    stuck = PARAMS.replace(allowed_token_ids=LETTERS[1:2])
    output = run(model, [stuck, PARAMS], **EVERYTHING)
    assert output.sequences[:, 5:].tolist() == [[PAD] * LENGTH, run(model)[1, 5:].tolist()]
    assert "row 0 ends early" in caplog.text
    assert run(model, stuck, **EVERYTHING).sequences.tolist() == padded(PROMPTS)["input_ids"].tolist()
    with pytest.raises(gs.NoTokenError):
        run(model, stuck.replace(bad_words_ids=[LETTERS[1:2]]))


def test_a_patched_model_takes_them_with_processors_and_embeddings(model):
    patched = patch(copy.deepcopy(model), backend="cpu")
    arguments = {"banned_strings": STRINGS, "tokenizer": TOKENIZER, "max_new_tokens": LENGTH}
    arguments |= {"prefix_allowed_tokens_fn": lambda *_: LETTERS}
    greedy = gs.SamplingParams(allowed_token_ids=LETTERS, temperature=0)
    tokens, *_, longest = by_hand(uncached(model), greedy, PROMPTS[0])
    assert longest
    ids = torch.tensor(PROMPTS[:1])
    assert patched.generate(ids, **arguments)[0, 5:].tolist() == tokens
    assert (
        patched.generate(inputs_embeds=model.get_input_embeddings()(ids), **arguments)[0].tolist() == tokens
    )


def test_an_encoder_decoder_model():
    model, source = tiny_seq2seq("bart"), torch.tensor(PROMPTS[:1])

    def logits_after(ids):
        return model(source, decoder_input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]

    tokens, *_, longest = by_hand(logits_after, PARAMS, [EOS])
    assert longest > 1
    assert run(model, prompts=PROMPTS[:1])[0, 1:].tolist() == tokens


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("tokenizer", {"tokenizer": None}),
        ("banned_strings", {"banned_strings": [5]}),
        ("banned_strings", {"cache_implementation": "static"}),
        ("banned_strings", {"use_cache": False}),
        ("banned_strings", {"params": PARAMS.replace(guidance_scale=2)}),
        ("prompt_lookup_num_tokens", {"prompt_lookup_num_tokens": 2, "prompts": PROMPTS[:1]}),
        ("graph", {"graph": True}),
    ],
)
def test_refusals(model, name, more):
    with pytest.raises(gs.ParameterError) as caught:
        run(model, **more)
    assert caught.value.name == name


def test_beam_search_is_refused_only_with_strings(model):
    patched, arguments = patch(copy.deepcopy(model)), padded(PROMPTS) | {"num_beams": 2, "max_new_tokens": 2}
    with pytest.raises(gs.ParameterError, match="beam search"):
        patched.generate(**arguments, banned_strings=STRINGS, tokenizer=TOKENIZER)
    assert patched.generate(**arguments, banned_strings=[]).tolist() == model.generate(**arguments).tolist()
