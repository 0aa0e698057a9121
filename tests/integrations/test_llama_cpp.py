"""`gpusample.integrations.llama_cpp.Llama`, on SmolLM2's real weights."""

import itertools
import json
import pickle
import re

import numpy as np
import pytest
from models import SMOLLM2, require_model

import gpusample as gs

llama_cpp = pytest.importorskip("llama_cpp")
pytest.importorskip("gguf")

from integrations.smollm2_gguf import convert  # noqa: E402
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding  # noqa: E402

from gpusample.integrations.llama_cpp import Llama  # noqa: E402

pytestmark = pytest.mark.model

OPTIONS = {"n_ctx": 128, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
PROMPT = "Once upon a time there was"
COUNTING = "one two three one two three one two three one"


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    require_model(SMOLLM2)
    path = tmp_path_factory.mktemp("gguf") / "smollm2.gguf"
    convert(path)
    yield str(path)
    path.unlink()


@pytest.fixture(scope="module")
def shared_llama(model_path):
    return Llama(model_path, backend="cpu", **OPTIONS)


@pytest.fixture
def llama(shared_llama):
    shared_llama.extra = gs.SamplingParams()
    return shared_llama


def complete(llama, prompt=PROMPT, **arguments):
    llama.reset()  # a reused prefix changes llama.cpp's logits in their last bits
    return llama(prompt, **{"max_tokens": 10, "seed": 7, **arguments})["choices"][0]["text"]


class Recorder(list):
    """A logits processor that keeps what it is shown."""

    def __call__(self, input_ids, logits):
        self.append(logits.copy())
        return logits


def test_chat_answers_and_streams_the_same(llama):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    (choice,) = llama.create_chat_completion(messages, seed=7, max_tokens=40)["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"
    llama.reset()
    chunks = llama.create_chat_completion(messages, seed=7, max_tokens=40, stream=True)
    text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
    assert text == choice["message"]["content"]


@pytest.mark.parametrize("window", [64, 2, 0, -1])
def test_greedy_with_penalties_equals_the_stock_class(llama, model_path, monkeypatch, window):
    stock = llama_cpp.Llama(model_path, last_n_tokens_size=window, **OPTIONS)
    monkeypatch.setattr(llama, "last_n_tokens_size", window)
    arguments = {"temperature": 0, "typical_p": 0.1, "repeat_penalty": 1.8, "frequency_penalty": 0.5}
    assert complete(llama, COUNTING, **arguments) == complete(stock, COUNTING, **arguments)


def test_tokens_are_the_samplers(model_path, backend):
    extra = gs.SamplingParams(dry_multiplier=0.8, xtc_probability=0.5)
    llama, logits = Llama(model_path, extra=extra, backend=backend, seed=7, **OPTIONS), Recorder()
    prompt = llama.tokenize(COUNTING.encode())
    stream = llama.generate(prompt, temp=1.5, top_k=30, presence_penalty=2, logits_processor=[logits])
    tokens = list(itertools.islice(stream, 8))

    settings = {"temperature": 1.5, "top_k": 30, "presence_penalty": 2, "seed": 7}
    params = gs.SamplingParams.from_llama_cpp({"top_p": 0.95, "min_p": 0.05, **settings}, defaults=extra)
    with gs.Sampler(llama.n_vocab(), backend="cpu") as sampler:
        sequence = sampler.add(params.replace(penalize_prompt="none"), prompt)
        assert tokens == [sampler.step(row, [sequence]).tolist()[0] for row in logits]


def test_a_banned_string_does_not_come_in_any_case_or_spelling(llama, monkeypatch):
    assert "Paris" in complete(llama, "The capital of France is", temperature=0)
    monkeypatch.setattr(llama, "banned_strings", ["PARIS", "is the"])
    text = complete(llama, "The capital of France is", temperature=0)
    assert not re.search("paris|is the", text, re.IGNORECASE)
    assert len(text.split()) > 4


def test_a_seed_repeats(llama):
    assert complete(llama) == complete(llama) != complete(llama, seed=8)


def test_a_draft_model_changes_nothing(llama, model_path):
    drafted = Llama(
        model_path, backend="cpu", draft_model=LlamaPromptLookupDecoding(num_pred_tokens=3), **OPTIONS
    )
    arguments = {"frequency_penalty": 2, "max_tokens": 14}
    assert complete(drafted, COUNTING, **arguments) == complete(llama, COUNTING, **arguments)


def test_a_callers_own_loop_gets_fresh_noise(llama):
    llama.reset()
    with pytest.raises(gs.ParameterError, match="call eval first"):
        llama.sample()
    llama.set_seed(7)
    llama.eval(llama.tokenize(PROMPT.encode()))
    with pytest.raises(gs.ParameterError, match="logits_all"):
        llama.sample(idx=0)
    flat = np.zeros(llama.n_vocab(), np.float32)
    for _ in range(3):
        token = llama.sample(temp=-1, logits_processor=[lambda ids, logits: logits * 0])
        assert [token] == gs.sample(
            flat, gs.SamplingParams(seed=7), position=llama.n_tokens, backend="cpu"
        ).tolist()
        llama.eval([token])


def test_bias_and_min_tokens(llama):
    ending = {"logit_bias": {str(llama.token_eos()): 100}}
    assert llama(PROMPT, **ending)["usage"]["completion_tokens"] == 0
    llama.extra = gs.SamplingParams(min_tokens=3)
    assert llama(PROMPT, **ending)["usage"]["completion_tokens"] == 3


def test_errors_reach_the_caller_and_leave_it_usable(llama):
    expected = complete(llama)
    with pytest.raises(ZeroDivisionError):
        complete(llama, logits_processor=[lambda ids, logits: 1 / 0])
    with pytest.raises(gs.NoTokenError):
        complete(llama, logits_processor=[lambda ids, logits: logits * np.nan])
    assert complete(llama) == expected


def test_closing_an_abandoned_stream_harms_no_later_one(llama):
    expected = complete(llama, repeat_penalty=2)
    abandoned = llama("Hello", stream=True)
    next(abandoned)

    def close_it(input_ids, logits):
        abandoned.close()
        return logits

    assert complete(llama, repeat_penalty=2, logits_processor=[close_it]) == expected


def test_a_pickled_copy_keeps_its_settings(llama):
    llama.extra = gs.SamplingParams(allowed_token_ids=llama.tokenize(b" cat"))
    assert complete(pickle.loads(pickle.dumps(llama)), max_tokens=2) == " cat cat"


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"grammar": llama_cpp.LlamaGrammar.from_string("root ::= missing"), "stream": True}, "grammar"),
        ({"mirostat_mode": 1, "stream": True}, "mirostat_mode"),
        ({"tfs_z": 0.9}, "tfs_z"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"logit_bias": {5: 1}, "logits_processor": llama_cpp.LogitsProcessorList()}, "logit_bias"),
    ],
)
def test_refused_arguments(llama, arguments, name):
    with pytest.raises(gs.ParameterError, match=name) as caught:
        llama(PROMPT, **arguments)
    assert caught.value.name == name


@pytest.mark.parametrize("form", ["json_object", "json_schema", "tool"])
def test_a_schema_shapes_the_answer(llama, form):
    schema = {"properties": {"capital": {"enum": ["Rome", "Paris", "Oslo"]}}, "required": ["capital"]}
    arguments = {
        "json_object": {"response_format": {"type": "json_object", "schema": schema}},
        "json_schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
        "tool": {
            "tools": [{"type": "function", "function": {"name": "answer", "parameters": schema}}],
            "tool_choice": "required",
        },
    }
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    message = llama.create_chat_completion(messages, temperature=0, **arguments[form])["choices"][0][
        "message"
    ]
    text = message["tool_calls"][0]["function"]["arguments"] if form == "tool" else message["content"]
    assert json.loads(text) == {"capital": "Paris"}


@pytest.mark.parametrize("rule", ['"Zoë 😀 " [一-鿿]{3} "."', "[^a-m ]{12} [0-9]{2}"])
def test_greedy_in_a_grammar_equals_the_stock_class(llama, model_path, rule):
    grammar = llama_cpp.LlamaGrammar.from_string(f"root ::= {rule}")
    arguments = {"temperature": 0, "grammar": grammar, "max_tokens": 30}
    assert complete(llama, **arguments) == complete(llama_cpp.Llama(model_path, **OPTIONS), **arguments)


def test_a_character_is_allowed_though_its_first_byte_is_not(llama):
    (token,) = llama.tokenize("è".encode())
    grammar = llama_cpp.LlamaGrammar.from_string("root ::= [^é]")  # which refuses a byte that may begin é
    assert complete(llama, grammar=grammar, top_k=0, logit_bias={token: 100}) == "è"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "field",
    [
        {"top_k": 5},
        {"seed": 1},
        {"stop_token_ids": [2]},
        {"logprobs": 0},
        {"logprob_token_ids": [5]},
        {"mirostat_tau": 3},
    ],
    ids=str,
)
def test_refused_extras(field):
    with pytest.raises(gs.ParameterError, match=next(iter(field))):
        Llama("never-opened.gguf", extra=gs.SamplingParams(**field))
