"""Other programs' settings: each source's meaning, what its real client sends, and malformed bodies."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusample.errors import ParameterError
from gpusample.params import SamplingParams as Params

hf, openai, llama, ollama = Params.from_hf, Params.from_openai, Params.from_llama_cpp, Params.from_ollama

LLAMA_ORDER = ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature")
LLAMA_RULES = {"order": LLAMA_ORDER, "penalize_prompt": "all", "penalty_window": 64}
DOCUMENTED = {
    hf: Params(temperature=0),
    openai: Params(),
    llama: Params(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, dry_window=64, **LLAMA_RULES),
    ollama: Params(temperature=0.8, top_k=40, top_p=0.9, **LLAMA_RULES),
}
SAMPLE = {"do_sample": True}
SAMPLED = {"temperature": 1, "top_k": 50}
DRY = {"dry_multiplier": 0.8}
PIECES = {"\n": [9, 10], ":": [11], '"': [12], "*": [13], "cat": [20], " cat": [21], "é": [30, 31]}
PIECES |= {"<think>": [40], "</think>": [41]}
MARKERS = {"thinking_start_ids": [40], "thinking_end_ids": [41]}
UNFILTERED = {"top_k": 0, "top_p": 1, "min_p": 0}


def tokenize(text):
    return PIECES.get(text, list(text.encode()))


# The source, its settings, and the fields that they change from the source's defaults.
READ = [
    (hf, {"temperature": 0.7, "top_p": 0.5, "typical_p": 0.5, "top_h": 0.4}, {}),
    (hf, {"top_h": 2}, {}),
    (hf, {"top_h": 0.4, **SAMPLE}, {"temperature": 1, "top_h": 0.4, "top_k": 50}),
    (hf, {"num_beams": 1, "min_length": 1, "length_penalty": 2, "begin_suppress_tokens": []}, {}),
    (hf, {**SAMPLE, "penalty_alpha": 0.6, "max_new_tokens": 9}, SAMPLED),
    (hf, {**SAMPLE, "top_k": 0, "top_p": 2, "epsilon_cutoff": 1}, {"temperature": 1}),
    (hf, {"eos_token_id": 0}, {"stop_token_ids": [0]}),
    (hf, {"min_new_tokens": 3, "min_length": 50}, {"min_tokens": 3}),
    (
        hf,
        {"eos_token_id": [2], "bad_words_ids": [[2], [2, 3]]},
        {"stop_token_ids": [2], "bad_words_ids": [[2, 3]]},
    ),
    (hf, {"suppress_tokens": [4, 5]}, {"bad_words_ids": [[4], [5]]}),
    (hf, {"sequence_bias": [[[1], 9.0], [[1], 2.0], [[3, 4], 0.0]]}, {"logit_bias": {1: 2}}),
    (hf, {"sequence_bias": {(3, 4): -math.inf}}, {"bad_words_ids": [[3, 4]]}),
    (hf, {"guidance_scale": 1.5}, {"guidance_scale": 1.5}),
    (hf, {"sequence_bias": [[[1, 2], 3.0]]}, {"sequence_bias": [([1, 2], 3)]}),
    (hf, {"begin_suppress_tokens": [220]}, {"begin_suppress_ids": [220]}),
    (hf, {"forced_bos_token_id": 0}, {"forced_ids": {0: 0}}),
    (hf, {"forced_decoder_ids": [[1, None], [2, 7]]}, {"forced_ids": {1: 7}}),
    (hf, {"forced_eos_token_id": 2, "max_new_tokens": 5, "max_length": 9}, {"forced_ids": {4: 2}}),
    (
        hf,
        {"forced_eos_token_id": 2, "max_length": 9, "min_length": 4, "decoder_start_token_id": 0},
        {"forced_ids": {7: 2}, "min_tokens": 3},
    ),
    (openai, {"logit_bias": [], "bad_words": "", "stop_token_ids": {}, "repetition_detection": []}, {}),
    (openai, {"repetition_penalty": 1.1, "repeat_penalty": 1.1, "rep_pen": 1}, {"repetition_penalty": 1.1}),
    (openai, {"repetition_penalty": 1, "repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
    (openai, {"repeat_last_n": 32, "rep_pen_range": 32}, {"penalty_window": 32}),
    (openai, {"Top-K": 3, "minP": 0.1}, {"top_k": 3, "min_p": 0.1}),
    (openai, {"top_h": 0.4, "min_keep": 2}, {"top_h": 0.4, "min_keep": 2}),
    (openai, {"dynatemp_low": 0.5, "dynatemp_high": 1}, {"temperature": 0.75, "dynatemp_range": 0.25}),
    (openai, {"dynatemp_low": 0.5, "dynatemp_high": 1, "dynamic_temperature": False}, {}),
    (openai, {"dynatemp_low": 2, "dynatemp_high": 2, "adaptive_target": 0}, {}),
    (openai, {"mirostat_mode": 2, "mirostat_tau": 4, "top_k": 9}, {"mirostat_tau": 4, "top_k": 9}),
    (openai, {"adaptive_target": 0.4}, {"adaptive_target": 0.4}),
    (openai, {**DRY, "dry_sequence_breakers": ["Al:"]}, {**DRY, "dry_breaker_sequences": [list(b"Al:")]}),
    (openai, {"thinking_token_budget": 64}, {"thinking_budget": 64, **MARKERS}),
    (openai, {"thinking_token_budget": -1, "repetition_detection": {"max_pattern_size": 0}}, {}),
    (
        openai,
        {"repetition_detection": {"max_pattern_size": 8, "min_pattern_size": 0, "min_count": 4}},
        {"loop_max_period": 8, "loop_count": 4},
    ),
    (openai, {"logprob_token_ids": [4, 2]}, {"logprob_token_ids": [4, 2]}),
    (openai, {"n": 2, "stop": ["\n"], "max_tokens": 5, "seed": None, "logit_bias": {}, "mirostat": 0}, {}),
    (openai, {"seed": -1, "logprobs": False, "top_logprobs": 0, "top_n_sigma": -1}, {}),
    (openai, {"logprobs": True}, {"logprobs": 0}),
    (openai, {"logprobs": 0}, {"logprobs": 0}),
    (openai, {"logprobs": 1}, {"logprobs": 1}),
    (openai, {"logit_bias": {"7": -100, "cat": 2}}, {"logit_bias": {7: -100, 20: 2}}),
    (openai, {"bad_words": [" cat", "é"]}, {"bad_words_ids": [[20], [21], [30, 31], [32, 195, 169]]}),
    (llama, {"seed": 4294967295, "top_n_sigma": -1, "min_keep": 0, "n_probs": 0, "logprobs": 0}, {}),
    (llama, {"mirostat": 0, "mirostat_tau": 5, "adaptive_target": -1, "tfs_z": 1, "grammar": "x"}, {}),
    (llama, {"temperature": -1}, {"temperature": 0}),
    (llama, {"top_k": -5, "top_p": 2, "min_p": -1, "typical_p": 2}, {"top_k": 0, "top_p": 1, "min_p": 0}),
    (llama, {"repeat_last_n": -1, "dry_penalty_last_n": -1}, {"penalty_window": None, "dry_window": None}),
    (llama, {"repeat_penalty": 1.1, "repeat_last_n": 0}, {"repetition_penalty": 1.1, "penalty_window": 0}),
    (llama, {"logit_bias": [[1, False], [2, 1], [2, 0.5]]}, {"logit_bias": {1: -math.inf, 2: 1.5}}),
    (llama, {"logit_bias": [["7", 1]]}, {"logit_bias": {ord("7"): 1}}),
    (llama, {"logit_bias": {"7": False, "é": 1}}, {"logit_bias": {7: -math.inf, 30: 1, 31: 1}}),
    (llama, {"n_probs": 3, "post_sampling_probs": True}, {"logprobs": 3, "logprobs_mode": "processed"}),
    (llama, {"logprobs": True}, {"logprobs": 20}),
    (llama, {**DRY, "dry_base": 0.5}, {**DRY, "dry_breaker_ids": [10, 11, 12, 13]}),
    (llama, {**DRY, "dry_sequence_breakers": ["cat", "", 5]}, {**DRY, "dry_breaker_ids": [20, 5]}),
    (llama, {"samplers": "edskypmxta"}, {}),
    (llama, {"samplers": "skypmxted"}, {}),
    (llama, {"samplers": "skypmxt", "repeat_penalty": 2, "adaptive_target": 0.5, **DRY}, {}),
    (
        llama,
        {"samplers": ["Temp", "tfs_z", "min-p"]},
        {"order": ["temperature", "min_p"], "top_k": 0, "top_p": 1},
    ),
    (llama, {"samplers": []}, {"order": [], "temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}),
    (llama, {"top_k": 12.5, "repeat_last_n": 8.9}, {"top_k": 12, "penalty_window": 8}),
    (llama, {"repetition_penalty": 1.2}, {"repetition_penalty": 1.2}),
    (
        llama,
        {"samplers": "top_k;top_p;temperature"},
        {"order": ["top_k", "top_p", "temperature"], "min_p": 0},
    ),
    (llama, {"samplers": "temperature"}, {"order": ["temperature"], **UNFILTERED}),
    (llama, {"samplers": "typ"}, {"order": ["temperature", "typical_p", "top_p"], "top_k": 0, "min_p": 0}),
    (
        llama,
        {"samplers": ["typical_p", "temperature"], "typical_p": 0.5},
        {"order": ["typical_p", "temperature"], "typical_p": 0.5, **UNFILTERED},
    ),
    (
        llama,
        {"mirostat": 2, "repeat_penalty": 2, "dynatemp_range": 0.2, "logit_bias": [[3, 1]], **DRY},
        {"mirostat_tau": 5, "logit_bias": {3: 1}, **UNFILTERED},
    ),
    (
        llama,
        {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.2, "adaptive_target": 0.5, "samplers": "a"},
        {"mirostat_tau": 3, "mirostat_eta": 0.2, **UNFILTERED},
    ),
    (llama, {"adaptive_target": 0.5}, {}),
    (llama, {"adaptive_target": 0, "samplers": "skypmxta"}, {"adaptive_target": 0}),
    (
        llama,
        {"adaptive_target": 2, "adaptive_decay": 0.5, "samplers": "askypmxt"},
        {"adaptive_target": 1, "adaptive_decay": 0.5},
    ),
    (
        llama,
        {**DRY, "dry_sequence_breakers": '["é", ":"]'},
        {**DRY, "dry_breaker_ids": [11], "dry_breaker_sequences": [[30, 31]]},
    ),
    (llama, {"reasoning_budget_tokens": -1, "reasoning_budget_message": "x"}, {}),
    (llama, {"thinking_budget_tokens": 0}, {"thinking_budget": 0, **MARKERS}),
    (
        llama,
        {
            "reasoning_budget_tokens": 9,
            "reasoning_budget_start_tag": "é",
            "reasoning_budget_end_tags": ["cat"],
            "reasoning_budget_message": ":",
        },
        {
            "thinking_budget": 9,
            "thinking_start_ids": [30, 31],
            "thinking_end_ids": [20],
            "thinking_closing_ids": [11, 20],
        },
    ),
    (ollama, {"options": {"top_k": 12.5, "seed": 3.7, "typical_p": 0}}, {"top_k": 12, "seed": 3}),
    (ollama, {"options": None, "temperature": 0, "top_logprobs": 3}, {}),
    (ollama, {"options": {"seed": -1, "num_ctx": 8192, "mirostat": 2, "tfs_z": 0.9, "stop": ["a"]}}, {}),
    (ollama, {"options": {"seed": 0, "repeat_last_n": -1}}, {"seed": 0, "penalty_window": None}),
    (ollama, {"logprobs": True}, {"logprobs": 0}),
]

# The first key is the one that is refused.
REFUSED = [
    (hf, {"num_beams": 4}),
    (hf, {"do_sample": "false"}),
    (hf, {"top_h": 1.4, **SAMPLE}),
    (hf, {"top_h": 0, **SAMPLE}),
    (hf, {"penalty_alpha": 0.6}),
    (hf, {"min_length": 56}),
    (hf, {"min_new_tokens": -1}),
    (hf, {"eos_token_id": "</s>"}),
    (hf, {"forced_eos_token_id": 2}),
    (hf, {"forced_eos_token_id": 2, "max_length": 20}),
    (hf, {"forced_eos_token_id": [2, 3], "max_new_tokens": 20}),
    (hf, {"forced_decoder_ids": [[0, 5]]}),
    (hf, {"encoder_repetition_penalty": 1.2}),
    (hf, {"watermarking_config": {"bias": 2}}),
    (hf, {"guidance_scale": 2, "repetition_penalty": 1.1}),
    (openai, {"temperature": -1}),
    (openai, {"top_p": 1.5}),
    (openai, {"top_logprobs": 3}),
    (openai, {"top_logprobs": 257, "logprobs": True}),
    (openai, {"logit_bias": {"cat": 1}}),
    (openai, {"logit_bias": {"-1": 1}}),
    (openai, {"bad_words": ["cat"]}),
    (openai, {"use_beam_search": True}),
    (openai, {"mirostat": 1}),
    (openai, {"adaptive_target": 0.5, "mirostat_mode": 2}),
    (openai, {"thinking_token_budget": 100}),
    (openai, {"thinking_token_budget": -2}),
    (openai, {"repetition_detection": {"max_pattern_size": 3}}),
    (openai, {"repetition_detection": {"max_pattern_size": 257, "min_count": 2}}),
    (openai, {"repetition_detection": {"max_pattern_size": 3, "min_pattern_size": 4, "min_count": 2}}),
    (openai, {"repetition_detection": {"max_period": 3}}),
    (openai, {"logprob_token_ids": list(range(257))}),
    (openai, {"dynatemp_low": 0.5}),
    (openai, {"dynatemp_low": 1.5, "dynatemp_high": 0.5}),
    (openai, {"dynatemp_range": 0.1, "dynatemp_low": 0.5, "dynatemp_high": 1.5}),
    (openai, {"rep_pen_range": 128, "repeat_last_n": 64}),
    (llama, {"mirostat": 1}),
    (llama, {"mirostat_tau": -1, "mirostat": 2}),
    (llama, {"tfs_z": 0.9}),
    (llama, {"repeat_penalty": 0}),
    (llama, {"repeat_last_n": -2}),
    (llama, {"n_probs": 1000}),
    (llama, {"ignore_eos": True}),
    (llama, {"logit_bias": [["cat", 1]]}),
    (llama, {"logit_bias": [[1, True]]}),
    (llama, {"dry_allowed_length": 0, **DRY}),
    (llama, {"dry_sequence_breakers": None, **DRY}),
    (llama, {"samplers": ["infill"]}),
    (llama, {"samplers": "tkt"}),
    (llama, {"samplers": "ket", "presence_penalty": 1}),
    (llama, {"samplers": "det", "repeat_penalty": 1.1, **DRY}),
    (ollama, {"options": []}),
    (ollama, {"logprobs": 3}),
]


def refused_name(read, body, **kwargs):
    with pytest.raises(ParameterError) as caught:
        read(body, **kwargs)
    assert caught.value.name in str(caught.value)
    return caught.value.name


@pytest.mark.parametrize(("read", "body", "changes"), [*((read, {}, {}) for read in DOCUMENTED), *READ])
def test_settings_mean_what_their_source_means(read, body, changes):
    assert read(body, tokenize=tokenize) == DOCUMENTED[read].replace(**changes)


@pytest.mark.parametrize(("read", "body"), REFUSED)
def test_what_cannot_be_honoured_is_refused_in_the_source_spelling(read, body):
    assert refused_name(read, body) == next(iter(body))


def test_dry_breakers_need_a_tokenizer_only_when_nothing_else_gives_their_ids():
    usual = {"dry_sequence_breakers": ["\n", ":", '"', "*"]}
    assert llama(usual) == DOCUMENTED[llama]
    assert llama({**DRY, "dry_sequence_breakers": []}).dry_multiplier == 0.8
    for body in (DRY, {**DRY, **usual}):
        assert llama(body, defaults=Params(dry_breaker_ids=[5, 6])).dry_breaker_ids == (5, 6)
    for breaker in ("x" * 257, -1, "\ud800"):
        body = {**DRY, "dry_sequence_breakers": [breaker]}
        assert refused_name(llama, body, tokenize=tokenize) == "dry_sequence_breakers"


MODELS = {
    "qwen3": {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "eos_token_id": [151645, 151643]},
    "llama3": {"temperature": 0.6, "top_p": 0.9, "eos_token_id": [128001, 128008, 128009]},
    "gemma": {"top_k": 64, "top_p": 0.95, "eos_token_id": [1, 106], "cache_implementation": "hybrid"},
    "gpt-oss": {"eos_token_id": [200002, 199999, 200012], "pad_token_id": 199999},
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_config_is_the_default_for_every_kind_of_client(name):
    config = {**SAMPLE, "bos_token_id": 2, "transformers_version": "4.51.0", **MODELS[name]}
    model = hf(config)
    assert model == Params(
        temperature=config.get("temperature", 1),
        top_k=config.get("top_k", 50),
        top_p=config.get("top_p", 1),
        stop_token_ids=config["eos_token_id"],
    )
    body, expected = {"temperature": 0.3}, model.replace(temperature=0.3)
    assert hf(body, defaults=model) == openai(body, defaults=model) == expected
    expected = expected.replace(order=LLAMA_ORDER, penalize_prompt="all")
    assert llama(body, defaults=model) == ollama({"options": body}, defaults=model) == expected


def test_the_source_rules_win_over_the_defaults():
    wild = Params(dynatemp_range=0.5, xtc_probability=1, typical_p=0.5, seed=3, logprobs=2)
    wild = wild.replace(order=["xtc"], penalize_prompt="none", repetition_compounds=True)
    greedy = Params(temperature=0)
    body = {"temperature": 0, "seed": -1, "logprobs": False}
    assert openai(body, defaults=wild) == greedy
    assert hf({"do_sample": False}, defaults=wild) == greedy.replace(seed=3, logprobs=2)
    greedy = greedy.replace(order=LLAMA_ORDER, penalize_prompt="all")
    assert llama({**body, "seed": 4294967295}, defaults=wild) == greedy
    assert ollama({"options": body, "logprobs": False}, defaults=wild) == greedy


def test_only_do_sample_makes_a_greedy_model_sample():
    assert hf({"temperature": 0.7}, defaults=Params(temperature=0)).temperature == 0
    assert hf(SAMPLE, defaults=Params(temperature=0)).temperature == 1


def test_the_end_tokens_and_bans_of_the_defaults():
    model = hf({"eos_token_id": 2, "suppress_tokens": [9]})
    assert openai({"stop_token_ids": [5]}, defaults=model).stop_token_ids == (5, 2)
    assert openai({"stop_token_ids": [5], "ignore_eos": True}, defaults=model).stop_token_ids == (5,)
    assert llama({"ignore_eos": True}, defaults=model).bad_words_ids == ((9,), (2,))
    assert hf({"bad_words_ids": [[2], [3]]}, defaults=model).bad_words_ids == ((9,), (3,))


def test_a_real_generation_config(tmp_path):
    config_class = pytest.importorskip("transformers").GenerationConfig
    assert hf(config_class()) == DOCUMENTED[hf]
    config = config_class(**SAMPLE, **MODELS["qwen3"], sequence_bias=[[[5], -1.0]], min_new_tokens=2)
    config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())
    expected = hf({**SAMPLE, **MODELS["qwen3"]}).replace(logit_bias={5: -1}, min_tokens=2)
    assert hf(config) == hf(saved) == expected


def recorder(http, bodies):
    def answer(request):
        bodies.append(json.loads(request.content))
        return http.Response(200, json={"message": {"role": "assistant"}, "response": ""})

    return http.MockTransport(answer)


@pytest.mark.filterwarnings("ignore:deprecated")  # the completions endpoint, which clients still call
def test_what_the_openai_client_sends():
    client_class, http, bodies = pytest.importorskip("openai").OpenAI, pytest.importorskip("httpx2"), []
    transport = http.Client(transport=recorder(http, bodies))
    plain = {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.5, "frequency_penalty": 0.1, "seed": -7}
    extra = {"top_k": 20, "min_p": 0.05, "repetition_penalty": 1.05}
    with client_class(api_key="unused", base_url="http://localhost/v1", http_client=transport) as client:
        client.chat.completions.create(
            model="qwen3",
            messages=[{"role": "user", "content": "Hi"}],
            logit_bias={1734: -100},
            logprobs=True,
            top_logprobs=5,
            response_format={"type": "json_object"},
            extra_body={**extra, "chat_template_kwargs": {"enable_thinking": False}},
            **plain,
        )
        client.completions.create(model="llama3", prompt="Hi", logprobs=1, temperature=0, seed=None, n=2)
    assert [openai(body) for body in bodies] == [
        Params(**plain, **extra, logit_bias={1734: -100}, logprobs=5),
        Params(temperature=0, logprobs=1),
    ]


def test_what_the_ollama_client_sends():
    package, bodies = pytest.importorskip("ollama"), []
    client = package.Client("http://localhost", transport=recorder(pytest.importorskip("httpx"), bodies))
    plain = {"temperature": 1, "top_k": 64, "top_p": 0.95, "seed": 42}
    options = package.Options(**plain, repeat_penalty=1.1, num_ctx=8192, stop=["<end_of_turn>"])
    client.chat("gemma3", [{"role": "user", "content": "Hi"}], options=options, logprobs=True, top_logprobs=3)
    client.generate("gpt-oss", "Hi", options={"min_p": 0.1, "num_predict": -1}, format="json")
    client.generate("llama3", "Hi")
    assert [ollama(body) for body in bodies] == [
        DOCUMENTED[ollama].replace(**plain, repetition_penalty=1.1, logprobs=3),
        DOCUMENTED[ollama].replace(min_p=0.1),
        DOCUMENTED[ollama],
    ]


KEYS = sorted({*Params().to_dict(), *(key for _, body, *_ in READ + REFUSED for key in body)})
SCALARS = [None, True, False, 0, 1, -1, 0.5, 10**400, 1e308, math.nan, -math.inf, "", "7", "ket", "\ud800"]
JSON = st.recursive(
    st.sampled_from(SCALARS),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["", "7", "a"]), inner),
    max_leaves=5,
)


@pytest.mark.parametrize("read", DOCUMENTED)
@settings(max_examples=50, deadline=None, derandomize=True)
@given(value=JSON)
def test_any_json_under_any_key_is_read_or_refused_by_a_key(read, value):
    def outcome(body):
        try:
            return type(read(body, tokenize=tokenize))
        except ParameterError as error:
            return error.name

    assert outcome(value) == (Params if isinstance(value, dict) else "settings")
    context = DRY if read is llama else SAMPLE if read is hf else {}
    for key in KEYS:
        assert outcome({**context, "options": {key: value}, key: value}) in (Params, key)
