"""The transformers integration with real models, through the entry points that people use."""

import copy
import io
import subprocess

import numpy as np
import pytest
from models import SMOLLM2, require_model
from scipy import signal
from scipy.io import wavfile

import gpusample as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from gpusample.integrations.transformers import generate, patch  # noqa: E402

pytestmark = pytest.mark.model

PARAMS = gs.SamplingParams(temperature=0.8, top_k=40, repetition_penalty=1.3, seed=7)
GREEDY = gs.SamplingParams(temperature=0)
PROMPTS = ["Once upon a time, in a village by the sea, there lived", "Water is"]
RATE = 16_000


def patched(model, **options):
    """Shares the model's weights."""
    return patch(copy.copy(model), backend="cpu", **options)


@pytest.fixture(scope="module")
def smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(require_model(SMOLLM2), dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")


@pytest.mark.long
def test_a_real_left_padded_batch_equals_its_rows_alone(smollm2):
    model, tokenizer = smollm2

    def complete(prompts):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        output = generate(model, PARAMS, backend="cpu", max_new_tokens=8, **inputs)
        return tokenizer.batch_decode(output, skip_special_tokens=True)

    texts = complete(PROMPTS)
    assert texts == [complete([prompt])[0] for prompt in PROMPTS]
    assert all(len(text) > len(prompt) + 8 for text, prompt in zip(texts, PROMPTS, strict=True))


@pytest.mark.parametrize("way", ["generate", "patch"])
def test_a_real_stream_ends_at_a_stop_string(smollm2, way):
    model, tokenizer = smollm2
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    inputs = tokenizer("1, 2, 3, 4,", return_tensors="pt")
    options = {"streamer": streamer, "stop_strings": "7", "tokenizer": tokenizer, "max_new_tokens": 20}
    if way == "patch":
        patched(model).generate(**inputs, **options)
    else:
        generate(model, gs.SamplingParams(top_p=0.5, seed=7), backend="cpu", **inputs, **options)
    assert "".join(streamer) == " 5, 6, 7"


@pytest.mark.long
def test_a_pipeline_samples_with_gpusample(smollm2):
    model, tokenizer = smollm2
    stock, ours = (
        transformers.pipeline("text-generation", each, tokenizer=tokenizer, max_new_tokens=8, batch_size=2)
        for each in (model, patched(model))
    )
    assert ours(PROMPTS, do_sample=False) == stock(PROMPTS, do_sample=False)
    arguments = {"temperature": 0.8, "top_k": 40, "repetition_penalty": 1.3, "do_sample": True}
    ((reply,),) = ours(PROMPTS[1:], gpusample=gs.SamplingParams(seed=7), **arguments)
    expected = generate(model, PARAMS, max_new_tokens=8, **tokenizer(PROMPTS[1], return_tensors="pt"))
    assert reply["generated_text"] == tokenizer.decode(expected[0])


@pytest.mark.long
def test_a_real_assistant_and_prompt_lookup_write_the_plain_text():
    names = "openai-community/gpt2", "distilbert/distilgpt2"
    model, assistant = (
        transformers.AutoModelForCausalLM.from_pretrained(require_model(each)) for each in names
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(names[0])
    inputs = tokenizer("one two three, one two three, one", return_tensors="pt")
    passes, params = [], gs.SamplingParams(temperature=0.6, top_p=0.9, seed=7)
    model.register_forward_hook(lambda *_: passes.append(1))
    expected = generate(model, params, max_new_tokens=24, **inputs).tolist()
    for drafting in ({"assistant_model": assistant}, {"prompt_lookup_num_tokens": 4}):
        passes.clear()
        assert generate(model, params, max_new_tokens=24, **inputs, **drafting).tolist() == expected
        assert len(passes) < 20


@pytest.mark.long
def test_t5_translates_as_in_transformers():
    name = require_model("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [f"translate English to German: {text}" for text in ("The house is small.", "Thank you.")]
    inputs = {**tokenizer(texts, padding=True, return_tensors="pt"), "max_new_tokens": 12}
    expected = model.generate(**inputs).tolist()
    assert tokenizer.decode(expected[0], skip_special_tokens=True) == "Das Haus ist klein."
    assert (
        patched(model).generate(**inputs).tolist() == generate(model, GREEDY, **inputs).tolist() == expected
    )
    inputs |= tokenizer(texts[0], return_tensors="pt")
    assert generate(model, GREEDY, **inputs, assistant_model=copy.copy(model)).tolist() == expected[:1]


@pytest.fixture(scope="module")
def whisper():
    name = require_model("openai/whisper-tiny")
    return (
        transformers.WhisperForConditionalGeneration.from_pretrained(name),
        transformers.AutoProcessor.from_pretrained(name),
    )


def spoken(*sentences, seconds_each):
    clips = []
    for sentence in sentences:
        wave = subprocess.run(
            ["espeak-ng", "-s", "140", "--stdout", sentence], capture_output=True, check=True
        )
        with pytest.warns(wavfile.WavFileWarning):  # a pipe's header cannot give the length
            rate, samples = wavfile.read(io.BytesIO(wave.stdout))
        clip = signal.resample_poly(samples / 32768, RATE, rate)
        clips.append(np.pad(clip, (0, seconds_each * RATE - len(clip))))
    return np.concatenate(clips).astype(np.float32)


def heard(processor, clips):
    options = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    return {**processor(clips, sampling_rate=RATE, return_tensors="pt", **options), "language": "en"}


@pytest.mark.long
@pytest.mark.parametrize("with_a_short_clip", [False, True])
def test_whisper_goes_on_past_30_seconds(whisper, with_a_short_clip):
    model, processor = whisper
    sentences = [f"This is the {place} sentence." for place in ("first", "second", "third", "fourth", "last")]
    clips = [spoken("Good morning.", seconds_each=4)] * with_a_short_clip + [
        spoken(*sentences, seconds_each=14)
    ]
    inputs = heard(processor, clips) | {"return_timestamps": True}
    expected = model.generate(**inputs).tolist()
    assert "last" in processor.decode(expected[-1])
    assert (
        patched(model).generate(**inputs).tolist() == generate(model, GREEDY, **inputs).tolist() == expected
    )


@pytest.mark.long
def test_whisper_keeps_its_suppressed_tokens_and_its_fallbacks(whisper):
    model, processor = whisper
    tone = np.pad(np.sin(2 * np.pi * 440 * np.arange(5 * RATE) / RATE) / 2, (0, 25 * RATE))
    inputs = heard(processor, [tone]) | {"max_new_tokens": 12}
    expected = model.generate(**inputs).tolist()
    assert patched(model).generate(**inputs).tolist() == expected
    assert generate(model, GREEDY, **inputs).tolist() != expected  # there, params replaces suppress_tokens

    inputs = heard(processor, [spoken("Good morning.", "Good night.", seconds_each=18)])
    inputs |= {"temperature": (0.0, 0.5), "logprob_threshold": -1.0, "no_speech_threshold": 0.6}
    inputs |= {"return_timestamps": True}
    assert patched(model).generate(**inputs).tolist() == model.generate(**inputs).tolist()


def test_a_real_stream_never_shows_a_banned_string(smollm2):
    model, tokenizer = smollm2
    inputs = {**tokenizer("The capital of France is", return_tensors="pt"), "max_new_tokens": 6}
    assert "Paris" in tokenizer.decode(generate(model, GREEDY, backend="cpu", **inputs)[0])
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
    output = patched(model).generate(
        **inputs, banned_strings="PARIS.", tokenizer=tokenizer, streamer=streamer
    )
    text = "".join(streamer)
    assert text == tokenizer.decode(output[0, -6:])
    assert "Paris" not in text


@pytest.mark.long
def test_a_pipeline_and_whisper_take_banned_strings(smollm2, whisper):
    model, tokenizer = smollm2
    pipeline = transformers.pipeline("text-generation", patched(model), tokenizer=tokenizer, max_new_tokens=4)
    (reply,) = pipeline("The capital of France is", banned_strings=["paris"], tokenizer=tokenizer)
    assert "Paris" not in reply["generated_text"]

    model, processor = whisper
    inputs = heard(processor, [spoken("Good morning.", seconds_each=30)]) | {"max_new_tokens": 8}
    assert "morning" in processor.decode(model.generate(**inputs)[0])
    output = patched(model).generate(**inputs, banned_strings=["morning"], tokenizer=processor.tokenizer)
    assert "Good" in processor.decode(output[0])
    assert "morning" not in processor.decode(output[0]).lower()


@pytest.mark.slow
def test_bart_summarises_as_in_transformers():
    name = require_model("facebook/bart-large-cnn")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    text = "The bridge over the river was closed on Monday after a storm. Repairs will take three weeks."
    inputs = {**transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"), "num_beams": 1}
    for lengths in ({}, {"max_length": 12, "min_length": 5}):  # the second is cut by the forced last token
        assert (
            patched(model).generate(**inputs, **lengths).tolist()
            == model.generate(**inputs, **lengths).tolist()
        )
