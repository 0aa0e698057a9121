"""Grammars, JSON formats and tool calls in our `Llama`, on a small model with random weights."""

import ctypes
import itertools
import json
import re

import numpy as np
import pytest

import gpusample as gs

llama_cpp = pytest.importorskip("llama_cpp")
jsonschema = pytest.importorskip("jsonschema")
pytest.importorskip("gguf")

from llama_cpp.llama_speculative import LlamaPromptLookupDecoding  # noqa: E402

from benchmarks.engines import llama_cpp as benchmark  # noqa: E402
from gpusample.integrations.llama_cpp import Llama  # noqa: E402

OPTIONS = {"n_ctx": 2048, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
VOCAB = 2000
MESSAGES = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "pattern": "^[a-z]{3,9}$"},
        "units": {"type": "array", "items": {"enum": ["°C", "°F"]}, "minItems": 1, "maxItems": 3},
    },
    "required": ["city", "units"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("weather", "climate")
]
WEATHER = {"type": "function", "function": {"name": "weather"}}
grammar_of = llama_cpp.LlamaGrammar.from_string
GRAMMARS = {
    "json": grammar_of(llama_cpp.llama_grammar.JSON_GBNF),
    "schema": llama_cpp.LlamaGrammar.from_json_schema(json.dumps(SCHEMA)),
    "nearly all": grammar_of("root ::= [^e]+"),
    "split characters": grammar_of('root ::= ("é" | "😀" | [一-鿿] | [a-c]{2})+'),
    "named tokens": grammar_of("root ::= ([a-z] <[900]> | <[1500]> <|im_start|>)+"),
}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "random.gguf"
    benchmark.write_random_model(path, VOCAB, width=64, layers=1)
    return str(path)


@pytest.fixture
def llama(model_path):
    return Llama(model_path, backend="cpu", seed=7, **OPTIONS)


def text_of(llama, rule, **arguments):
    arguments = {"grammar": grammar_of(f"root ::= {rule}"), "seed": 7, "max_tokens": 40} | arguments
    return llama("Hello", **arguments)["choices"][0]["text"]


def allowed_by(native):
    """What llama.cpp's grammar says when it is asked about every token."""
    candidates = (llama_cpp.llama_token_data * VOCAB)(*((token, 0, 0) for token in range(VOCAB)))
    array = llama_cpp.llama_token_data_array(candidates, VOCAB, -1, False)
    llama_cpp.llama_sampler_apply(native, ctypes.pointer(array))
    return np.frombuffer(candidates, np.float32)[1::3] == 0


def assert_draws_as_under_whole_masks(llama, grammar, settings):
    rows, prompt = [], llama.tokenize(b"one two one two")
    arguments = {"temp" if key == "temperature" else key: value for key, value in settings.items()}
    record = [lambda ids, logits: rows.append(logits.copy()) or logits]
    stream = llama.generate(prompt, grammar=grammar, logits_processor=record, **arguments)
    tokens = list(itertools.islice(stream, 24))

    body = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "seed": 7} | settings
    params = gs.SamplingParams.from_llama_cpp(body, defaults=llama.extra).replace(penalize_prompt="none")
    vocabulary = llama_cpp.llama_model_get_vocab(llama.model)
    native = llama_cpp.llama_sampler_init_grammar(vocabulary, grammar._grammar.encode(), b"root")
    with gs.Sampler(VOCAB, backend="cpu") as sampler:
        sequence = sampler.add(params, prompt)
        for row, token in zip(rows, tokens, strict=True):
            assert sampler.step(row, [sequence], mask=allowed_by(native)).tolist() == [token]
            llama_cpp.llama_sampler_accept(native, token)
    llama_cpp.llama_sampler_free(native)


FLAT = {"temperature": 50, "top_p": 1, "min_p": 0}  # so that the last token that top-k keeps matters too


@pytest.mark.parametrize("grammar", GRAMMARS)
@pytest.mark.parametrize(
    ("settings", "extra"),
    [
        ({"temperature": 0}, {}),
        (FLAT, {}),
        (FLAT | {"top_k": 0}, {}),
        (FLAT | {"top_k": 3, "presence_penalty": -20}, {}),
        (FLAT | {"top_k": 3, "presence_penalty": 20}, {"dry_multiplier": 5}),
        (FLAT | {"top_k": 3}, {"logit_bias": dict.fromkeys(range(0, VOCAB, 7), 20)}),
        (FLAT | {"top_k": 3}, {"logit_bias": {token: -20 for token in range(VOCAB) if token % 50}}),
        (FLAT | {"top_k": 3}, {"allowed_token_ids": [*range(256), 900, 1500, VOCAB - 2, VOCAB - 1]}),
        (FLAT | {"top_k": 1}, {"min_keep": 200}),
        (FLAT | {"top_k": 3, "typical_p": 0.1}, {}),
    ],
)
def test_asking_about_fewer_tokens_changes_no_draw(llama, grammar, settings, extra):
    llama.extra = gs.SamplingParams(**extra)
    assert_draws_as_under_whole_masks(llama, GRAMMARS[grammar], settings)


def test_a_grammar_on_each_backend(model_path, backend):
    llama = Llama(model_path, backend=backend, seed=7, **OPTIONS)
    assert_draws_as_under_whole_masks(llama, GRAMMARS["schema"], {"temperature": 2})


@pytest.mark.parametrize("grammar", GRAMMARS)
def test_greedy_equals_the_stock_class(llama, model_path, grammar):
    arguments = {"grammar": GRAMMARS[grammar], "temperature": 0, "repeat_penalty": 1.5, "max_tokens": 40}
    stock = llama_cpp.Llama(model_path, **OPTIONS)
    assert llama("Hello", **arguments)["choices"] == stock("Hello", **arguments)["choices"]


def test_each_call_begins_the_grammar_anew(llama):
    grammar = grammar_of('root ::= "<" [0-9]{6} ">"')
    next(llama("Hello", grammar=grammar, stream=True))
    for _ in range(2):
        assert re.fullmatch(r"<\d{6}>", llama("Hello", grammar=grammar)["choices"][0]["text"])


def test_drafts_do_not_move_the_grammar(llama, model_path):
    drafted = Llama(model_path, backend="cpu", draft_model=LlamaPromptLookupDecoding(), **OPTIONS)
    rule = '("01" [0-3] ","){8}'
    assert text_of(drafted, rule) == text_of(llama, rule)


def test_min_tokens_yields_where_the_grammar_ends(llama):
    llama.extra = gs.SamplingParams(min_tokens=5, logit_bias={llama.token_eos(): 100})
    assert len(text_of(llama, '"#"+')) == 5
    assert text_of(llama, '"#" "#"?') == "##"


def test_a_dead_end_raises_and_harms_no_later_call(llama):
    with pytest.raises(gs.NoTokenError):
        text_of(llama, '"#"', logit_bias={llama.tokenize(b"#", add_bos=False)[0]: -np.inf})
    assert text_of(llama, '"#"') == "#"


@pytest.mark.parametrize(
    "response_format",
    [{"type": "json_object", "schema": SCHEMA}, {"type": "json_schema", "json_schema": {"schema": SCHEMA}}],
)
def test_a_response_format(llama, response_format):
    for seed in range(5):
        reply = llama.create_chat_completion(MESSAGES, response_format=response_format, seed=seed)
        jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), SCHEMA)


@pytest.mark.parametrize("chat_format", [None, "chatml-function-calling"])
@pytest.mark.parametrize(
    "arguments",
    [
        {"tools": TOOLS, "tool_choice": WEATHER},
        {"tools": TOOLS[:1], "tool_choice": "required"},
        {"functions": [TOOLS[0]["function"]], "function_call": {"name": "weather"}},
    ],
)
def test_a_tool_call_follows_its_schema_and_its_seed(model_path, chat_format, arguments):
    llama = Llama(model_path, backend="cpu", chat_format=chat_format, **OPTIONS)

    def call(seed):
        llama.reset()
        reply = llama.create_chat_completion(MESSAGES, temperature=3, seed=seed, **arguments)
        return reply["choices"][0]["message"]["tool_calls"][0]["function"]

    assert call(1) == call(1) != call(2)
    assert call(1)["name"] == "weather"
    jsonschema.validate(json.loads(call(1)["arguments"]), SCHEMA)


def json_of(schema):
    return {"response_format": {"type": "json_object", "schema": schema}}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"grammar": grammar_of('other ::= "a"')}, "grammar"),
        ({"grammar": grammar_of('root ::= root "a"')}, "grammar"),
        ({"grammar": grammar_of('root ::= "a"\0 "b"')}, "grammar"),
        ({"grammar": grammar_of("root ::= " + "(" * 100_000)}, "grammar"),
        ({"grammar": GRAMMARS["json"], **json_of(SCHEMA)}, "grammar"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (json_of([]), "response_format"),
        (json_of({"type": "colour"}), "response_format"),
        (json_of({"$ref": "#"}), "response_format"),
        (json_of({"type": "string", "maxLength": 300}), "response_format"),
        (json_of({"type": "string", "minLength": 10**6}), "response_format"),
        (json_of({"properties": {"a": {"items": {"type": "null"}, "minItems": 10**6}}}), "response_format"),
        ({"tools": TOOLS, "tool_choice": WEATHER, **json_of(SCHEMA)}, "response_format"),
        ({"tools": TOOLS, "tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "weather"}, "tool_choice"),
        ({"tools": TOOLS[1:], "tool_choice": WEATHER}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "weather"}}], "tool_choice": WEATHER}, "tools"),
    ],
)
def test_refused_before_a_stream_is_read(llama, arguments, name):
    with pytest.raises(gs.ParameterError, match=name) as caught:
        llama.create_chat_completion(MESSAGES, stream=True, **arguments)
    assert caught.value.name == name


def test_sample_alone_refuses_a_grammar(llama):
    llama.eval([1, 2])
    with pytest.raises(gs.ParameterError, match="pass grammar to generate"):
        llama.sample(grammar=GRAMMARS["json"])


def test_too_old_a_library_is_named(model_path, monkeypatch):
    load = llama_cpp.Llama.__init__

    def load_as_0_3_16(self, *args, **kwargs):
        load(self, *args, **kwargs)
        del self._requires_eval

    monkeypatch.setattr(llama_cpp.Llama, "__init__", load_as_0_3_16)
    with pytest.raises(gs.GpuSampleError, match="too old"):
        Llama(model_path, backend="cpu", **OPTIONS)


def test_the_benchmark_prints_a_row_for_each_workload(model_path, capsys):
    benchmark.main([model_path, "--backend", "cpu", "--tokens", "4", "--runs", "1"])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[5:]]
    assert [name for name, *_ in rows] == list(benchmark.WORKLOADS)
    for _, *cells in rows:
        rates, milliseconds = np.array(cells, float).reshape(2, 2)
        assert (milliseconds <= 1000 / (rates - 0.05) + 0.005).all()  # a part of the whole, rounding aside
