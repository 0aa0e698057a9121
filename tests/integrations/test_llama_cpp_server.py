"""`gpusample serve` on a small model with random weights, driven by the `openai` client."""

import json
import math
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import pytest

import gpusample as gs

llama_cpp = pytest.importorskip("llama_cpp")
openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")
gguf = pytest.importorskip("gguf")

from integrations import serving as served  # noqa: E402
from integrations.serving import END, MESSAGES, PROMPT, VOCAB, chat, complete, serving  # noqa: E402

from benchmarks.engines.llama_cpp import write_random_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /completions

model_path, server, client = served.model_path, served.server, served.client

# Without a change, this draws from two tokens for ever, so penalties have much to count.
REPEATING = {"logit_bias": {"300": 20, "301": 20}, "min_p": 0, "top_p": 1}
HOT = {"temperature": 4, "min_p": 0}
LETTERS = {"logit_bias": [["#", 60], ["%", 60]], "temperature": 3, "min_p": 0, "top_p": 1}
ADAPTIVE = {"samplers": ["top_k", "adaptive_p"], "adaptive_target": 0.2}
DRY = REPEATING | {"dry_multiplier": 3}


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "cloudy", "überall Nebel"]
    windy: bool


TOOL = openai.pydantic_function_tool(Forecast)
CALL = {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "Forecast"}}}


@pytest.fixture(scope="module")
def llama(model_path):
    return llama_cpp.Llama(model_path, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)


def joined(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)


def steps_of(llama, body, count=32):
    """The results of a `Sampler` with the body's settings, on the stock class's logits."""
    defaults = gs.SamplingParams.from_llama_cpp({"seed": 7}).replace(stop_token_ids=[END])
    params = gs.SamplingParams.from_llama_cpp(
        body, defaults=defaults, vocabulary=gs.Vocabulary.from_tokenizer(llama)
    )
    llama.reset()
    tokens = llama.tokenize(PROMPT.encode())
    with gs.Sampler(VOCAB, backend="cpu") as sampler:
        sequence = sampler.add(params, tokens)
        for _ in range(count):
            llama.eval(tokens)
            result = sampler.step(llama.scores[llama.n_tokens - 1], [sequence])
            if (tokens := result.tolist()) == [END]:
                return
            yield result


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ({}, {"seed": 8}),
        ({}, {"temperature": 0}),
        (HOT, {"top_k": -1}),
        (HOT, {"top_p": 0.5}),
        (HOT, {"min_p": 0.3}),
        (HOT, {"typical_p": 0.3}),
        (HOT, {"top_n_sigma": 0.5}),
        (HOT | {"top_p": 0.1}, {"min_keep": 20}),
        ({}, {"dynatemp_range": 0.7}),
        ({"temperature": 2, "dynatemp_range": 2}, {"dynatemp_exponent": 20}),
        ({}, {"xtc_probability": 1}),
        ({"xtc_probability": 1}, {"xtc_threshold": 0.02}),
        (HOT | {"top_p": 0.5}, {"samplers": ["temperature", "top_p"]}),
        (HOT, {"samplers": "k"}),
        (REPEATING, {"repeat_penalty": 3}),
        (REPEATING, {"frequency_penalty": 5}),
        (REPEATING, {"presence_penalty": 15}),
        (REPEATING | {"presence_penalty": 30}, {"repeat_last_n": 2}),
        (REPEATING, {"dry_multiplier": 3}),
        (DRY, {"dry_base": 8}),
        (DRY, {"dry_allowed_length": 5}),
        (DRY, {"dry_penalty_last_n": 5}),
        (DRY, {"dry_sequence_breakers": [300]}),
        (LETTERS | {"dry_multiplier": 3}, {"dry_sequence_breakers": ["#%"]}),
        (LETTERS, {"bad_words": ["#%"]}),
        (HOT, {"mirostat": 2}),
        (HOT, {"mirostat_mode": 2, "mirostat_tau": 11}),
        (HOT | {"mirostat": 2, "mirostat_tau": 2}, {"mirostat_eta": 2}),
        (HOT, ADAPTIVE),
        (HOT | ADAPTIVE, {"adaptive_decay": 0}),
        ({}, {"logit_bias": [["x", 10], [5, False]]}),
        ({"logit_bias": {END: 100}}, {"ignore_eos": True}),
    ],
    ids=lambda body: "+".join(body),
)
def test_each_sampling_key_gives_the_samplers_tokens(client, llama, base, change):
    def expected(body):
        tokens = [result.tolist()[0] for result in steps_of(llama, body)]
        return llama.detokenize(tokens).decode(errors="ignore")

    # The server may add a few tokens to finish a character.
    assert complete(client, **base | change).choices[0].text.startswith(expected(base | change))
    assert not expected(base).startswith(expected(base | change))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("processed", [False, True])
def test_logprobs_are_the_samplers(client, llama, stream, processed):
    body = {"n_probs": 3, "post_sampling_probs": processed, "top_k": 5, "temperature": 2}
    reply = complete(client, stream, max_tokens=6, **body)
    reports = [
        each.choices[0].logprobs for each in (reply if stream else [reply]) if each.choices[0].logprobs
    ]
    results = list(steps_of(llama, body, 6))
    drawn = [logprob for report in reports for logprob in report.token_logprobs]
    assert drawn == pytest.approx([result.logprobs[0] for result in results], abs=1e-4)
    for top, result in zip((top for each in reports for top in each.top_logprobs), results, strict=True):
        likeliest = [logprob for logprob in result.top_logprobs[0] if logprob > -math.inf]
        assert sorted(top.values(), reverse=True)[:3] == pytest.approx(likeliest, abs=1e-4)


def test_a_bias_outside_the_vocabulary_is_skipped_as_in_llama_cpp(client):
    assert complete(client, logit_bias={VOCAB: 1}).choices == complete(client).choices


def ending(reply):
    """The text and the finish reason of a chat, streamed or not."""
    if isinstance(reply, openai.Stream):
        chunks = list(reply)
        return joined(chunks), chunks[-1].choices[0].finish_reason
    return reply.choices[0].message.content, reply.choices[0].finish_reason


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_ends_the_reply(client, stream):
    body = {"logit_bias": [["#", 60]], "repetition_detection": {"max_pattern_size": 2, "min_count": 4}}
    assert ending(chat(client, stream, **body)) == ("####", "length")
    assert ending(chat(client, stream, min_tokens=6, **body)) == ("######", "length")


@pytest.mark.parametrize("key", ["banned_strings", "banned_tokens"])
def test_banned_strings(client, key):
    body = LETTERS | {key: ["###", "%#%"]}
    assert re.search("###|%#%", ending(chat(client, **LETTERS))[0])
    text, _ = whole = ending(chat(client, **body))
    assert len(text) >= 32
    assert not re.search("###|%#%", text)
    assert ending(chat(client, True, **body)) == whole


@pytest.mark.parametrize("stream", [False, True])
def test_banned_strings_under_a_grammar_and_at_a_dead_end(client, stream):
    body = {"grammar": 'root ::= "<" ("yes" | "no" | "maybe")', "banned_strings": ["YES", "maybe"]}
    assert ending(chat(client, stream, **body)) == ("<no", "stop")
    body["banned_strings"].append("no")
    assert ending(chat(client, stream, **body)) == ("<", "length")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("processed", [False, True])
def test_logprobs_are_of_the_tokens_that_stayed(client, llama, stream, processed):
    body = LETTERS | {"top_k": 2, "n_probs": 2, "post_sampling_probs": processed, "banned_strings": ["#%#"]}
    reply = complete(client, stream, **body)
    reports = [each.choices[0].logprobs for each in (reply if stream else [reply])]
    places = [
        place
        for each in reports
        if each
        for place in zip(each.tokens, each.token_logprobs, each.top_logprobs, strict=True)
    ]
    assert len(places) == 32
    assert all(top[token] == logprob for token, logprob, top in places)
    if not processed:
        prompt = llama.tokenize(PROMPT.encode())
        tokens = [llama.tokenize(token.encode(), add_bos=False)[0] for token, *_ in places]
        llama.reset()
        llama.eval(prompt + tokens)
        rows = llama.logits_to_logprobs(llama.scores[len(prompt) - 1 : llama.n_tokens - 1])
        assert [logprob for _, logprob, _ in places] == pytest.approx(rows[range(32), tokens], abs=0.05)


def test_the_servers_banned_strings_and_the_models_own_thinking_markers(tmp_path, monkeypatch):
    names, kinds = gguf.GGUFWriter.add_token_list, gguf.GGUFWriter.add_token_types
    markers, own = ["<think>", "</think>"], [gguf.TokenType.USER_DEFINED] * 2
    with monkeypatch.context() as patch:
        patch.setattr(
            gguf.GGUFWriter, "add_token_list", lambda w, old: names(w, [*old[:-4], *markers, *old[-2:]])
        )
        patch.setattr(
            gguf.GGUFWriter, "add_token_types", lambda w, old: kinds(w, [*old[:-4], *own, *old[-2:]])
        )
        write_random_model(tmp_path / "thinking.gguf", VOCAB, width=64, layers=1)
    with serving(str(tmp_path / "thinking.gguf"), "--banned-strings", "%", "$") as server:
        body = {"prompt": "one<think>", "max_tokens": 7, "reasoning_budget_tokens": 3}
        body |= {"logit_bias": [["#", 40], ["%", 80], ["&", 120]], "banned_strings": ["&"]}
        reply = complete(server.client, reasoning_budget_message="!", **body)
        assert reply.choices[0].text == "###!</think>##"


def test_a_chats_logprobs(client):
    reply = chat(client, logprobs=True, top_logprobs=5, top_k=2, min_p=0, top_p=1, post_sampling_probs=True)
    assert reply.choices[0].logprobs.content
    for place in reply.choices[0].logprobs.content:
        assert sum(math.exp(each.logprob) for each in place.top_logprobs) == pytest.approx(1, abs=1e-4)


def test_a_stream_has_the_same_text_and_keys(client):
    text = chat(client, **DRY).choices[0].message.content
    assert joined(chat(client, stream=True, **DRY)) == text != joined(chat(client, stream=True, **REPEATING))


def test_a_list_of_texts_is_their_lines(client):
    parts = [{"type": "text", "text": text} for text in ("one", "two")]
    replies = [chat(client, messages=[{"role": "user", "content": each}]) for each in (parts, "one\ntwo")]
    assert replies[0].choices == replies[1].choices


def test_without_a_seed_replies_differ(client):
    assert len({chat(client, seed=None, **HOT).choices[0].message.content for _ in range(3)}) == 3


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens", "n_predict"])
def test_lengths(client, key):
    assert chat(client, **REPEATING, **{key: 5}).usage.completion_tokens == 5
    assert chat(client, logit_bias={END: 100}, min_tokens=3, **{key: -1}).usage.completion_tokens == 3


def test_lengths_count_in_llama_cpps_order(client):
    lengths = {"max_tokens": 0, "max_completion_tokens": 4}
    assert chat(client, **REPEATING, **lengths).usage.completion_tokens == 4
    assert chat(client, **REPEATING, **lengths, n_predict=3).usage.completion_tokens == 3
    assert complete(client, logit_bias={END: 100}, min_tokens=20, max_tokens=-1).usage.completion_tokens == 20


def test_json(client):
    reply = client.chat.completions.parse(model="", messages=MESSAGES, response_format=Forecast)
    assert isinstance(reply.choices[0].message.parsed, Forecast)
    schema = Forecast.model_json_schema()
    chunks = chat(client, True, max_tokens=99, response_format={"type": "json_object", "schema": schema})
    Forecast.model_validate_json(joined(chunks))
    Forecast.model_validate_json(complete(client, max_tokens=99, json_schema=schema).choices[0].text)
    closing = {"response_format": {"type": "json_object"}, "logit_bias": [["{", 30], ["}", 40], [END, 50]]}
    assert json.loads(chat(client, **closing).choices[0].message.content) == {}


def test_a_grammar(client):
    assert re.fullmatch(r"\d{4}é", joined(chat(client, stream=True, grammar='root ::= [0-9]{4} "é"')))
    assert chat(client, grammar="").choices[0].message.content == chat(client).choices[0].message.content


def test_a_tool_call_and_its_answer(client):
    (choice,) = chat(client, max_tokens=99, **CALL).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Forecast")
    Forecast.model_validate_json(call.function.arguments)

    chunks = chat(client, stream=True, max_tokens=99, tools=[TOOL], tool_choice="required")
    parts = [part.function.arguments for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert "".join(parts) == call.function.arguments

    messages = [*MESSAGES, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Done"}]
    assert chat(client, messages=messages, tools=[TOOL]).choices[0].message.content


def test_a_chat_format_that_chooses_the_tool(model_path):
    options = ["--set", "chat_format=chatml-function-calling", "--set", "logits_all=false"]
    with serving(model_path, *options) as server:
        (choice,) = chat(
            server.client, tools=[TOOL], tool_choice="auto", logit_bias=[["f", 40], ["<", 80]]
        ).choices
        Forecast.model_validate_json(choice.message.tool_calls[0].function.arguments)
        with pytest.raises(openai.BadRequestError, match="logprobs needs logits_all"):
            chat(server.client, logprobs=True)
    assert server.process.returncode in (130, -signal.SIGINT)


def test_a_wrong_api_key_is_refused_before_the_body_is_read(client):
    stranger = client.with_options(api_key="wrong")
    for call in (stranger.models.list, lambda: chat(stranger, top_k="x"), lambda: complete(stranger, True)):
        with pytest.raises(openai.AuthenticationError):
            call()
    assert len(client.models.list().data) == 1


def test_two_clients_each_get_their_own_text(client):
    bodies = [DRY | {"max_tokens": 150}, REPEATING | {"max_tokens": 150, "seed": 8}]
    alone = [joined(chat(client, stream=True, **body)) for body in bodies]
    first = chat(client, stream=True, **bodies[0])
    second = chat(client, stream=True, **bodies[1])
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(chat, client, **bodies[1])
        assert list(pool.map(joined, [second, first])) == alone[::-1]
        assert whole.result().choices[0].message.content == alone[1] != alone[0]


@pytest.mark.parametrize("leaves", ["a stream", "a whole reply", "its own body"])
def test_a_disconnect_frees_the_model(client, leaves):
    expected = complete(client).choices[0].text
    # To fill the context would take many times longer than the client waits.
    endless = {"max_tokens": None, "ignore_eos": True}
    if leaves == "a stream":
        with chat(client, stream=True, **endless) as chunks:
            next(chunks), next(chunks)
    elif leaves == "a whole reply":
        with pytest.raises(openai.APITimeoutError):
            chat(client.with_options(timeout=0.5), **endless)
    else:
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            headers = f"Host: here\r\nAuthorization: Bearer {client.api_key}\r\nContent-Length: 99"
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{{".encode())
    assert complete(client).choices[0].text == expected
