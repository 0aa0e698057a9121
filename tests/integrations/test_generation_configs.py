"""Encoder-decoder models' generation configs, read by `from_hf`, against transformers' own decoding."""

import pytest
from models import require_model

import gpusample as gs

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

SIZES = {"vocab_size": 40, "d_model": 16, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "init_std": 1.0}
SIZES |= {f"{side}_{what}": 1 for side in ("encoder", "decoder") for what in ("layers", "attention_heads")}
# The keys of a BART for summaries and of a Marian, with lengths and ids for a tiny model.
BART = {"decoder_start_token_id": 2, "eos_token_id": 2, "pad_token_id": 1, "forced_bos_token_id": 0}
BART |= {"forced_eos_token_id": 2, "min_length": 6, "max_length": 12, "no_repeat_ngram_size": 3}
MARIAN = {"decoder_start_token_id": 39, "eos_token_id": 0, "pad_token_id": 39, "forced_eos_token_id": 0}
MARIAN |= {"bad_words_ids": [[39]], "max_length": 12, "renormalize_logits": True}


def decode(model, inputs, params, start, most):
    tokens = [start]
    with gs.Sampler(model.config.vocab_size, backend="cpu") as sampler, torch.no_grad():
        sequence = sampler.add(params, tokens)
        encoded = model.get_encoder()(inputs)
        while len(tokens) < most and (len(tokens) == 1 or tokens[-1] not in params.stop_token_ids):
            logits = model(encoder_outputs=encoded, decoder_input_ids=torch.tensor([tokens])).logits
            tokens += sampler.step(logits[:, -1], [sequence]).tolist()
    return tokens


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bart", BART),
        ("bart", BART | {"sequence_bias": [[[2], 99.0]]}),
        ("bart", BART | {"sequence_bias": [[[0, 5], 99.0], [[0, 6], 70.0]], "begin_suppress_tokens": [5]}),
        ("marian", MARIAN | {"sequence_bias": [[[39], 99.0], [[0], -99.0]]}),
    ],
)
def test_greedy_decoding_gives_the_tokens_of_transformers(kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, pad_token_id=settings["pad_token_id"])
    model, inputs = transformers.AutoModelForSeq2SeqLM.from_config(config).eval(), torch.tensor([[5, 6, 7]])
    model.generation_config = transformers.GenerationConfig(**settings)
    params = gs.SamplingParams.from_hf(model.generation_config, strict=True)
    expected = model.generate(inputs)[0].tolist()
    assert decode(model, inputs, params, settings["decoder_start_token_id"], 99) == expected


@pytest.mark.model
@pytest.mark.long
def test_whisper_on_a_pure_tone():
    name = require_model("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    tone = torch.sin(torch.arange(32_000) * 0.17).numpy()
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    features = extract(tone, sampling_rate=16_000, return_tensors="pt").input_features
    config = model.generation_config
    params = gs.SamplingParams.from_hf(config, strict=True)
    assert params.forced_ids == {1: config.task_to_id["transcribe"]}

    # transformers picks the language in a pass of its own, and adds the token that turns timestamps off.
    prompt = [config.lang_to_id["<|en|>"], config.task_to_id["transcribe"], config.no_timestamps_token_id]
    whole = config.to_dict() | {"forced_decoder_ids": list(enumerate(prompt, 1))}
    tokens = decode(model, features, gs.SamplingParams.from_hf(whole), config.decoder_start_token_id, 12)
    expected = model.generate(features, language="en", max_new_tokens=8, return_dict_in_generate=True)
    assert tokens == expected.sequences[0].tolist()
    assert tokens[1:4] == prompt
