"""What one client of the example hub may cost the others, and bad schemas and broken connections."""

import json
import socket
import threading

import pytest
from running_hub import PATIENCE, json_format, messages, openai, wait_until
from running_hub import best_device as best_device
from running_hub import hub as hub
from running_hub import model as model

from examples.hub import grammar, request, server

pytestmark = pytest.mark.model


def post(hub, **settings):
    body = json.dumps({"messages": messages("Hi"), **settings})  # unlike the client, spells NaN
    return hub.http.post("/v1/chat/completions", content=body)


def words(count):
    return [f"word{index}" for index in range(count)]


def patterns(count):
    return {"type": "object", "patternProperties": {f"^{word}$": {} for word in words(count)}}


def test_a_size_past_its_limit_is_refused_before_any_work(hub, model, monkeypatch):
    tokenized, encode = [], model.vocabulary.encode
    monkeypatch.setattr(model.vocabulary, "encode", lambda text: tokenized.append(text) or encode(text))
    for name, value, limit in [
        ("bad_words", words(30_000), 1024),
        ("bad_words", words(1025), 1024),
        ("bad_words", ["long " * 10_000], 32_768),
        ("badWords", words(1025), 1024),
        ("dry_sequence_breakers", words(30_000), 256),
        ("drySequenceBreakers", json.dumps(words(40)), 256),
        ("logit_bias", dict.fromkeys(range(30_000), 1), 32_768),
        ("stop_token_ids", list(range(30_000)), 32_768),
        ("stop", words(17), 16),
        ("messages", messages("") * 2049, 4096),
        ("messages", messages("word " * 100_000), 16 * model.context_length),
        ("response_format", json_format({"enum": words(30_000)}), 32_768),
    ]:
        response = post(hub, max_tokens=1, **{name: value})
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, name)
        assert f"at most {limit} " in error["message"]
    assert not tokenized
    assert not hub.sampler.opened


def test_a_size_at_its_limit_is_served(hub, model):
    reply = post(
        hub,
        max_tokens=1,
        bad_words=words(request.MAX_BAD_WORDS),
        allowed_token_ids=list(range(model.vocab_size)),
        response_format=json_format(patterns(grammar.MAX_PATTERN_PROPERTIES)),
    )
    assert reply.json()["choices"][0]["message"]["content"].startswith("{")


def test_a_reply_holds_a_bounded_number_of_logprobs(hub, monkeypatch):
    monkeypatch.setattr(request, "MAX_REPLY_LOGPROBS", 12)
    settings = {"n": 2, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    assert "at most 12 logprobs" in post(hub, max_tokens=3, **settings).json()["error"]["message"]
    assert post(hub, **settings).json()["usage"]["completion_tokens"] == 4


def test_a_slow_mask_holds_up_only_its_own_request(hub):
    release = threading.Event()
    grammar._masker.submit(release.wait, PATIENCE)
    try:
        stream = hub.ask(seed=1, response_format=json_format({"const": "owl"}), stream=True)
        assert hub.ask(max_tokens=1).usage.completion_tokens == 1
        assert not hub.sampler.rows[1]
    finally:
        release.set()
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == '"owl"'


def test_requests_that_are_slow_to_open_do_not_stop_the_turns(hub, monkeypatch):
    release, waiting, open_chat = threading.Event(), [], server.open_chat

    def slowly(*arguments):
        waiting.append(None)
        release.wait(PATIENCE)
        return open_chat(*arguments)

    hub.http.post("/memory/yield")
    stream = hub.ask(max_tokens=1, stream=True)
    monkeypatch.setattr(server, "open_chat", slowly)
    clients = [threading.Thread(target=post, args=(hub,), kwargs={"n": 0}) for _ in range(32)]
    try:
        for client in clients:  # as many as asyncio ever has threads
            client.start()
        wait_until(lambda: len(waiting) == len(clients))
        hub.http.post("/memory/resume")
        assert list(stream)[-1].choices[0].finish_reason
    finally:
        release.set()
        for client in clients:
            client.join()


@pytest.mark.parametrize("stream", [False, True])
def test_a_schema_that_cannot_be_followed_is_refused(hub, stream, caplog):
    for schema in [
        {"type": "integer", "maximum": 2**64},
        {"type": "integer", "minimum": -(2**64)},
        {"type": "string", "maxLength": 2**64},
        {"type": "number", "maximum": 1e308},
        {"const": 10**400},
        {"const": float("nan")},
        {"enum": [float("inf")]},
        {"type": "integer", "multipleOf": 0},
        {"type": "integer", "minimum": 5, "maximum": 1},
        {"type": "string", "pattern": "("},
        {"enum": []},
        {"$ref": "#"},
        {"$ref": "#/absent"},
        {"allOf": [{"$ref": "#"}]},
        {"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/a"}}},
        {"anyOf": [patterns(33), patterns(32)]},
    ]:
        response = post(hub, response_format=json_format(schema), stream=stream, max_tokens=1)
        assert response.status_code == 400, schema
        assert response.json()["error"]["param"] == "response_format"
    assert not hub.sampler.opened
    assert not complaints(caplog)


@pytest.mark.parametrize("stream", [False, True])
def test_a_dead_end_inside_a_schema_is_an_error_not_a_finished_text(hub, stream):
    schema = {"type": "array", "prefixItems": [{"const": 1}, {"$ref": "#/prefixItems/1"}], "minItems": 2}
    with pytest.raises(openai.APIError, match="no text can satisfy it") as refusal:
        hub.texts("Hi", response_format=json_format(schema), stream=stream, max_tokens=16)
    assert refusal.value.param == "response_format"


def complaints(caplog):
    return [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")]


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 100\r\n\r\n",
        b'Content-Length: 100\r\n\r\n{"messages": [',
        b'Transfer-Encoding: chunked\r\n\r\n20\r\n{"messages": [',
    ],
)
def test_a_disconnect_inside_a_body_logs_nothing(hub, rest, caplog):
    with socket.create_connection((hub.http.base_url.host, hub.http.base_url.port)) as connection:
        connection.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: hub\r\n" + rest)
        wait_until(lambda: hub.requests)
    wait_until(lambda: not hub.requests)
    assert not complaints(caplog)


def test_a_disconnect_after_the_body_logs_nothing(hub, caplog):
    hub.http.post("/memory/yield")
    hub.ask(stream=True).close()
    with pytest.raises(openai.APITimeoutError):
        hub.ask(timeout=0.2)
    wait_until(lambda: not hub.requests)
    assert not complaints(caplog)
