"""The table of sampling keys through every reader, and text through a real vocabulary."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models import SMOLLM2, require_model

import gpusample as gs
from gpusample.params import _read
from gpusample.presets.keys import SETTINGS, TABLE, plain, setting_of
from gpusample.presets.sources import SOURCES, doubts
from gpusample.presets.text import Text

P = gs.SamplingParams
MODEL = P(stop_token_ids=[2], thinking_start_ids=[3], thinking_end_ids=[4], dry_breaker_ids=[9])
PENALTY, DRY, XTC = {"repetition_penalty": 1.2}, {"dry_multiplier": 0.8}, {"xtc_probability": 0.5}
BUDGET, LOOP = {"thinking_budget": 9}, {"repetition_detection": {"max_pattern_size": 4, "min_count": 2}}
BOUNDS = {"dynamic_temperature": True, "dynatemp_low": 0.5, "dynatemp_high": 1.5}
TWO_STAGES = {"temperature": 0.7, "top_p": 0.5}
ADAPTIVE = {"samplers": "edskypmxta"}

# For each row: a value that turns it on, and what else a request needs for that to matter. 0.5 otherwise.
ON = {
    "do_sample": (False, {}),
    "dynamic_temperature": (True, {"dynamic_temperature": False, "dynatemp_low": 0.5, "dynatemp_high": 2}),
    "dynatemp_low": (0.25, BOUNDS),
    "dynatemp_high": (2, BOUNDS),
    "dynatemp_exponent": (2, BOUNDS),
    "xtc_threshold": (0.3, XTC),
    "xtc_protected_ids": ([7], XTC),
    "samplers": (["temperature", "top_p", "min_p"], TWO_STAGES),
    "sampler_priority": (["temperature", "min_p", "top_p"], TWO_STAGES),
    "sampler_order": ([6, 5, 0, 1, 3, 4, 2], TWO_STAGES),
    "samplers_priorities": (["temperature"], TWO_STAGES),
    "temperature_last": (True, {**TWO_STAGES, "temperature_last": False}),
    "order": (["top_p"], TWO_STAGES),
    "mirostat_tau": (3, {"mirostat": 2}),
    "mirostat_eta": (0.5, {"mirostat": 2}),
    "adaptive_target": (0.5, ADAPTIVE),
    "adaptive_decay": (0.5, {"adaptive_target": 0.5, **ADAPTIVE}),
    "penalize_prompt": ("none", PENALTY),
    "repetition_compounds": (True, PENALTY),
    "rep_pen_slope": (0.7, PENALTY),
    "dry_sequence_breakers": (["x"], DRY),
    "dry_breaker_ids": ([7], DRY),
    "dry_breaker_sequences": ([[7, 8]], DRY),
    "logit_bias": ({"7": 1}, {}),
    "sequence_bias": ([[[7, 8], 1.0]], {}),
    "bad_words_ids": ([[7]], {}),
    "custom_token_bans": ("7,8", {}),
    "forced_decoder_ids": ([[1, 7]], {}),
    "forced_eos_token_id": (7, {"max_new_tokens": 5}),
    "forced_ids": ({"0": 7}, {}),
    "repetition_detection": (LOOP["repetition_detection"], {}),
    "top_logprobs": (3, {"logprobs": True}),
    "logprobs": (True, {}),
    "logprobs_mode": ("processed", {"logprobs": True}),
    "reasoning_budget_start_tag": ("x", BUDGET),
    "reasoning_budget_end_tags": (["x"], BUDGET),
    "reasoning_budget_message": ("x", BUDGET),
    "penalty_alpha": (0.6, {"do_sample": False, "top_k": 4}),
}
for value, context, names in [
    (7, PENALTY, "repeat_last_n repetition_penalty_range rep_pen_decay"),
    (7, DRY, "dry_base dry_allowed_length dry_penalty_last_n"),
    ([7], BUDGET, "thinking_start_ids thinking_end_ids thinking_closing_ids"),
    (3, LOOP, "loop_min_period loop_count"),
    (2, {}, "top_k min_keep mirostat no_repeat_ngram_size forced_bos_token_id min_tokens min_length seed"),
    (7, {}, "thinking_budget loop_max_period n_probs num_beams eos_token_id encoder_no_repeat_ngram_size"),
    (True, {}, "ignore_eos ban_eos_token post_sampling_probs round_bf16 use_beam_search watermarking"),
    (["x"], {}, "bad_words banned_strings banned_tokens global_banned_tokens"),
    ([7], {}, "suppress_tokens allowed_token_ids begin_suppress_tokens stop_token_ids logprob_token_ids"),
]:
    ON |= dict.fromkeys(names.split(), (value, context))

# All that a program itself passes over, and so its reader does too.
IGNORED = {"ollama": {"mirostat", "tfs_z"}, "sillytavern": {"samplers_priorities"}}


def tokenize(text):
    return list(text.encode())


def read(source, keys, defaults=MODEL):
    nested = {"ollama": {"options": keys}, "lm-studio": {"inference_params": keys}}
    return _read(source, nested.get(source, keys), defaults, Text(tokenize=tokenize))


def outcome(source, keys):
    try:
        return read(source, keys).params
    except gs.ParameterError as error:
        assert error.name in str(error)  # noqa: PT017
        return error.name


@pytest.mark.parametrize("source", SOURCES)
def test_every_key_that_is_on_changes_the_result_or_is_refused_by_name(source):
    dropped = set()
    for setting in TABLE:
        value, context = ON.get(setting.name, (0.5, {}))
        assert not setting.is_off(value)
        if source != "llama-cpp":
            context = {key: each for key, each in context.items() if key not in ADAPTIVE}
        if source == "ollama" and "mirostat" in context:
            continue
        if isinstance(refused := outcome(source, context), str):
            # What it depends on is refused already. Or the key is refused in its own right.
            assert refused in context
            assert outcome(source, context | {setting.name: value}) in (*context, setting.name)
            continue
        others = {key: each for key, each in context.items() if key != setting.name}
        for key in setting.keys:
            after = outcome(source, others | {key: value})
            if isinstance(after, str):
                assert after == key or (after in context and setting.name == "dynamic_temperature")
            elif after == refused:
                dropped.add(key)
    assert dropped == IGNORED.get(source, set())


@pytest.mark.parametrize("source", SOURCES)
def test_no_reader_refuses_a_key_that_is_off(source):
    off = {"tfs": 1, "top_a": 0, "smoothing_factor": 0, "skew": 0, "banned_strings": [], "banned_tokens": ""}
    off |= {"mirostat_mode": 0, "mirostat_tau": 5, "dry_multiplier": 0, "dry_base": 1.75, "nsigma": 0}
    off |= {"dry_sequence_breakers": '["\\n"]', "rep_pen": 1, "rep_pen_slope": 0.7, "adaptive_target": -0.01}
    off |= {"thinking_token_budget": -1, "logit_bias": [], "min_keep": 0, "num_beams": 1, "dynatemp": False}
    assert read(source, off).params == read(source, {}).params


def test_the_table_has_every_field_and_each_key_once():
    assert all(setting_of(field) for field in P().to_dict())
    keys = [plain(key) for setting in TABLE for key in setting.keys]
    assert len(set(keys)) == len(keys)
    assert set(ON) <= set(SETTINGS)
    for source in SOURCES.values():
        assert all(map(setting_of, f"{source.keys} {source.borrowed} {source.refused}".split()))
        assert not any(map(setting_of, source.others.split()))


@pytest.mark.parametrize(
    ("reader", "body", "advice"),
    [
        (P.from_hf, {"logit_bias": {"7": 1}}, "takes as sequence_bias"),
        (P.from_openai, {"eos_token_id": 2}, "takes as stop_token_ids"),
        (P.from_llama_cpp, {"sampler_order": [6, 5]}, "takes as samplers"),
        (P.from_openai, {"banned_strings": ["x"]}, "banned_strings="),
        (P.from_openai, {"repeat_penalty": 1.1, "rep_pen": 1.2}, "rep_pen and repeat_penalty both"),
    ],
)
def test_a_refusal_says_what_to_write(reader, body, advice):
    with pytest.raises(gs.ParameterError, match=advice):
        reader(body)


@pytest.mark.parametrize(
    ("reader", "body", "name", "cause"),
    [
        (P.from_openai, {"temprature": 0.5}, "temprature", "did you mean temperature"),
        (P.from_hf, {"max_new_token": 5}, "max_new_token", "did you mean max_new_tokens"),
        (P.from_hf, {"top_p": 0.5}, "top_p", "do_sample"),
        (P.from_llama_cpp, {7: 1}, "7", "not a known key$"),
        (P.from_llama_cpp, {"adaptive_target": 0.5}, "adaptive_target", "samplers names adaptive_p"),
        (P.from_llama_cpp, {"mirostat": 2, "repeat_penalty": 2}, "repeat_penalty", "Mirostat replaces"),
        (P.from_llama_cpp, {"samplers": "t", "top_k": 5}, "top_k", "leaves it out"),
        (P.from_ollama, {"options": {"top_kk": 5}}, "top_kk", "did you mean top_k"),
        (P.from_ollama, {"options": {"mirostat": 2}}, "mirostat", "Ollama ignores"),
        (P.from_ollama, {"temperature": 0}, "temperature", "inside options"),
    ],
)
def test_strict_refuses_what_would_have_no_effect(reader, body, name, cause):
    reader(body)
    with pytest.raises(gs.ParameterError, match=cause) as caught:
        reader(body, strict=True)
    assert caught.value.name == name


def test_strict_takes_the_keys_that_are_the_callers_job():
    chat = {"model": "m", "messages": [], "stream": True}
    assert P.from_openai({**chat, "max_tokens": 5, "top_k": 3}, strict=True).top_k == 3
    assert P.from_ollama({**chat, "options": {"num_ctx": 9, "top_k": 3}}, strict=True).top_k == 3
    assert P.from_hf(pytest.importorskip("transformers").GenerationConfig(), strict=True) == P.from_hf({})


def test_many_unknown_keys_make_few_messages():
    assert len(doubts(read("openai", {f"key {index}": 1 for index in range(10_000)}))) == 21


VALUES = [True, 0, -1, 0.5, 10**400, 1e308, float("nan"), "", "7", "[", '"', "{}", "\ud800", None]
JSON = st.recursive(
    st.sampled_from(VALUES),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["7", "text", "value"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(value=JSON)
def test_any_value_of_any_key_is_read_or_refused_by_a_key(source, value):
    for setting in TABLE:
        keys = ON.get(setting.name, (None, {}))[1] | {setting.name: value}
        result = outcome(source, keys)
        assert isinstance(result, P) or result in keys


def test_koboldcpps_default_bad_words_are_the_end_tokens():
    assert P.from_llama_cpp({"use_default_badwordsids": True}, defaults=MODEL).bad_words_ids == ((2,),)


def test_ignore_eos_with_min_tokens_holds_the_end_token_back_and_never_stops():
    params = P.from_openai({"ignore_eos": True, "min_tokens": 5, "temperature": 0}, defaults=MODEL)
    with gs.Sampler(4, backend="cpu") as sampler:
        sequence = sampler.add(params)
        steps = [sampler.step(np.float32([[0, 1, 9, 0]]), [sequence]) for _ in range(8)]
    assert [step.tolist() for step in steps] == [[1]] * 5 + [[2]] * 3
    assert not any(step.status.any() for step in steps)


@pytest.mark.parametrize("nest", [lambda flat: flat, lambda flat: {"id": 0, "params": flat}])
def test_the_reply_of_llama_cpp_props(nest):
    flat = {"seed": 4294967295, "temperature": 0.5, "top_k": 7, "dry_sequence_breakers": ["\n"], "lora": []}
    flat["logit_bias"] = [{"token": 5, "bias": None}, {"token": 6, "bias": 2}]
    reply = {"default_generation_settings": nest(flat), "total_slots": 1, "chat_template": ""}
    expected = P.from_llama_cpp({"temperature": 0.5, "top_k": 7, "logit_bias": [[5, False], [6, 2]]})
    assert P.from_llama_cpp(reply, strict=True) == expected


def test_a_request_for_one_running_rule_displaces_the_other_from_the_defaults():
    assert P.from_openai({"mirostat": 2}, defaults=P(adaptive_target=0.5)) == P(mirostat_tau=5)
    assert P.from_openai({"adaptive_target": 0.5}, defaults=P(mirostat_tau=3)) == P(adaptive_target=0.5)
    assert P.from_openai({"mirostat": 0}, defaults=P(mirostat_tau=3)) == P()


def test_a_thinking_budget_takes_the_markers_of_the_defaults():
    model = MODEL.replace(thinking_closing_ids=[8, 4])
    assert P.from_openai({"thinking_token_budget": 5}, defaults=model) == model.replace(thinking_budget=5)
    body = {"reasoning_budget_tokens": 5, "reasoning_budget_end_tag": "x"}
    params = P.from_llama_cpp(body, defaults=model, tokenize=tokenize)
    assert (params.thinking_end_ids, params.thinking_closing_ids) == ((ord("x"),), None)
    with pytest.raises(gs.ParameterError, match="several tags"):
        P.from_llama_cpp(
            {**BUDGET, "reasoning_budget_end_tags": ["a", "b"]}, defaults=model, tokenize=tokenize
        )


@pytest.mark.model
def test_text_through_a_real_vocabulary():
    name = require_model(SMOLLM2)
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    vocabulary = gs.Vocabulary.from_tokenizer(tokenizer)
    bare, spaced = vocabulary.encode("tapestry"), vocabulary.encode(" tapestry")
    assert len(spaced) < len(bare)
    for how in ({"vocabulary": vocabulary}, {"tokenize": vocabulary.encode}):
        for words in (["tapestry"], [" tapestry"], ["tapestry", " tapestry"]):
            assert P.from_openai({"bad_words": words}, **how).bad_words_ids == (bare, spaced)

    body = {**DRY, "dry_sequence_breakers": ["The Narrator:", "\n"]}
    params = P.from_openai(body, vocabulary=vocabulary)
    assert {vocabulary.encode(each) for each in ("The Narrator:", " The Narrator:")} <= {
        *params.dry_breaker_sequences
    }
    assert vocabulary.encode("\n\n")[0] in params.dry_breaker_ids

    biases = {"logit_bias": [[-1, 1], [5, 1], [len(vocabulary), 1]]}
    assert P.from_llama_cpp(biases, vocabulary=vocabulary).logit_bias == {5: 1}

    with pytest.raises(gs.ParameterError, match="<think> is not one of its tokens"):
        P.from_openai(BUDGET, vocabulary=vocabulary)
    tokenizer.add_tokens(["<think>", "</think>"])
    params = P.from_openai(BUDGET, vocabulary=gs.Vocabulary.from_tokenizer(tokenizer))
    assert (*params.thinking_start_ids, *params.thinking_end_ids) == (len(vocabulary), len(vocabulary) + 1)
    with pytest.raises(gs.ParameterError, match=r"Vocabulary\.from_tokenizer"):
        P.from_openai({}, vocabulary=tokenizer)
