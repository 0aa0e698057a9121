"""The example hub over a real model, driven through HTTP on loopback by the real `openai` client."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from running_hub import END, NAME, PATIENCE, json_format, messages, openai, torch, wait_until
from running_hub import best_device as best_device
from running_hub import hub as hub
from running_hub import model as model

import gpusample as gs
from examples.hub import scheduler, server
from examples.hub.text import TextStream

jsonschema = pytest.importorskip("jsonschema")
pytestmark = pytest.mark.model

ROOT = Path(__file__).parents[2]
SCHEMA = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "owl"]}, "tame": {"type": "boolean"}},
    "required": ["animal", "tame"],
    "additionalProperties": False,
}

# What each client sends, and what that must mean to the sampler.
SIX = [
    ({"temperature": 0}, {"temperature": 0}),
    ({"temperature": 1.2, "top_p": 0.9, "n": 2, "stream": True}, {"temperature": 1.2, "top_p": 0.9}),
    (
        {"frequency_penalty": 1.5, "presence_penalty": 0.5},
        {"frequency_penalty": 1.5, "presence_penalty": 0.5},
    ),
    ({"response_format": json_format(SCHEMA), "max_tokens": 32, "stream": True}, {}),
    ({"extra_body": {"top_k": 20, "repetition_penalty": 1.8}}, {"top_k": 20, "repetition_penalty": 1.8}),
    (
        {"logit_bias": {"260": 9}, "logprobs": True, "top_logprobs": 2},
        {"logit_bias": {260: 9}, "logprobs": 2},
    ),
]


@pytest.mark.long
def test_eight_clients_one_invalid_one_dropped_with_memory_yielded_in_the_middle(hub, model):
    sampler, question = hub.sampler, "Describe an owl at length."
    with ThreadPoolExecutor(8) as pool:

        def send(seed):
            return pool.submit(hub.texts, question, **{"seed": seed, "max_tokens": 8, **SIX[seed][0]})

        try:
            sampler.allow_steps(2)
            replies = [send(seed) for seed in range(3)]
            dropped = hub.ask(
                question, seed=99, temperature=0.5, stream=True, extra_body={"ignore_eos": True}
            )
            sampler.wait_for_hold()
            replies += [send(seed) for seed in range(3, 6)]  # these join a running batch
            invalid = pool.submit(hub.ask, question, top_p=1.5)
            hub.wait_for_sequences(8)  # one request has n=2
            sampler.allow_steps(2)
            sampler.wait_for_hold()

            assert next(chunk for chunk in dropped if chunk.choices[0].delta.content)
            dropped.close()
            before = hub.memory()
            yielding = pool.submit(hub.http.post, "/memory/yield")
            wait_until(lambda: hub.memory()["paused"])
            sampler.allow_steps(float("inf"))
            assert yielding.result().json()["total"] == 0
            assert before["total"] > 0 or before["device"] == "cpu:0"
            hub.wait_for_sequences(7)
            assert hub.memory()["total"] == 0
            assert not any(reply.done() for reply in replies)
        finally:
            sampler.allow_steps(float("inf"))
            hub.http.post("/memory/resume")

    assert (invalid.exception().status_code, invalid.exception().param) == (400, "top_p")
    assert max(sampler.batch_sizes) == 8
    assert len(sampler.rows[99]) <= 5
    jsonschema.validate(json.loads(replies[3].result()[0]), SCHEMA)
    assert len(set(replies[1].result())) == 2

    prompt = model.prompt(messages(question))
    for seed, reply in enumerate(replies):
        for index, text in enumerate(reply.result()):
            params = gs.SamplingParams(seed=seed, stop_token_ids=[END], **SIX[seed][1]).for_choice(index)
            rows = sampler.rows[params.seed]
            with gs.Sampler(model.vocab_size, backend="cpu") as alone, alone.add(params, prompt) as sequence:
                tokens = [alone.step(row, [sequence], mask=mask).tolist()[0] for row, mask, _ in rows]
            assert tokens == [token for *_, token in rows]
            assert text == model.tokenizer.decode(tokens, skip_special_tokens=True)


def test_a_seed_repeats_streamed_or_not(hub):
    settings = {"seed": 5, "temperature": 1.5, "n": 2, "max_completion_tokens": 3}
    reply = hub.ask(**settings)
    assert hub.texts("Count to ten.", stream=True, **settings) == [c.message.content for c in reply.choices]
    assert [(choice.finish_reason, choice.logprobs) for choice in reply.choices] == [("length", None)] * 2
    assert reply.usage.completion_tokens == 6


def test_logprobs_match_a_pass_without_the_cache(hub, model, monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_PER_TURN", 8)
    choice = hub.ask(seed=1, max_tokens=3, logprobs=True, top_logprobs=3).choices[0]
    tokens = [token for *_, token in hub.sampler.rows[1]]
    ids = torch.tensor([model.prompt(messages("Count to ten.")) + tokens[:-1]], device=model.network.device)
    with torch.inference_mode():
        expected = model.network(ids).logits[0, -3:].float().log_softmax(-1)
    tolerance = 1e-3 if model.network.dtype == torch.float32 else 0.5
    for entry, token, row in zip(choice.logprobs.content, tokens, expected, strict=True):
        assert entry.token == model.tokenizer.decode([token])
        found = [entry.logprob, *(top.logprob for top in entry.top_logprobs)]
        assert found == pytest.approx([row[token].item(), *row.topk(3).values.tolist()], abs=tolerance)
    assert (
        bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode()
        == choice.message.content
    )


def test_a_stop_string_across_tokens_is_never_streamed(hub):
    settings = {"response_format": json_format({"const": "one two three four"}), "temperature": 0}
    chunks = list(hub.ask(stop="wo th", stream=True, stream_options={"include_usage": True}, **settings))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == '"one t'
    assert chunks[-2].choices[0].finish_reason == "stop"
    assert chunks[-1].usage.completion_tokens == len(chunks) - 2


def test_a_loop_ends_a_choice_with_its_held_text(hub):
    loops = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}
    (choice,) = hub.ask(logit_bias={"260": 100}, stop=" the end", extra_body=loops).choices
    assert (choice.message.content, choice.finish_reason) == (" the the the", "repetition")


def test_settings_may_be_text(hub, model):
    settings = {"dry_multiplier": 0.8, "dry_sequence_breakers": ["The Narrator:"], "bad_words": ["tapestry"]}
    settings |= {"thinking_token_budget": 1, "reasoning_budget_start_tag": "<|im_start|>"}
    settings |= {"reasoning_budget_end_tags": "<|im_end|>", "reasoning_budget_message": "Enough"}
    assert hub.texts("Hi", extra_body=settings) == ["Enough"]
    params = hub.sampler.opened[0].params
    assert model.vocabulary.encode("The Narrator:") in params.dry_breaker_sequences
    assert model.vocabulary.encode(" tapestry") in params.bad_words_ids


def test_the_stop_token_ends_a_choice_unseen(hub):
    reply = hub.ask(logit_bias={str(END): 100}, logprobs=True, max_tokens=4, extra_body={"min_tokens": 1})
    choice = reply.choices[0]
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("stop", 2)
    assert [entry.token for entry in choice.logprobs.content] == [choice.message.content]


@pytest.mark.parametrize(
    ("stops", "pieces", "released"),
    [
        ([], [b"a\xc3", b"\xa9", b"\xc3"], ["a", "é", "\ufffd"]),
        (["abc"], [b"xab", b"a", b"b"], ["x", "ab", "ab"]),
        (["cd", "bcde"], [b"abc", b"def"], ["a", ""]),
    ],
)
def test_text_is_held_back_only_while_in_doubt(stops, pieces, released):
    stream = TextStream(stops)
    assert [stream.push(piece, index == len(pieces)) for index, piece in enumerate(pieces, 1)] == released


def test_a_refusal_names_its_parameter(hub):
    for name, value in [
        ("temperature", -1),
        ("seed", "seven"),
        ("logit_bias", {"49152": 1}),
        ("top_logprobs", 2),
        ("mirostat", 1),
        ("banned_strings", ["owl"]),
        ("logprob_token_ids", [5]),
        ("thinking_token_budget", 5),  # this model has no markers
        ("n", 0),
        ("n", 9),
        ("max_tokens", True),
        ("max_tokens", 8192),
        ("max_completion_tokens", 8192),
        ("stop", [""]),
        ("messages", []),
        ("messages", [{"role": "user", "content": [{"type": "input_audio"}]}]),
        ("messages", messages("word " * 9000)),
        ("tools", [{"type": "function", "function": {"name": "look"}}]),
        ("response_format", {"type": "json_schema"}),
        ("response_format", json_format({"type": "colour"})),
        ("response_format", json_format({"x-guidance": 3})),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            hub.ask(stream=True, extra_body={name: value})
        assert refusal.value.param == name
        assert name in refusal.value.body["message"]
    for raw in (b"", b"[]", b"{", b"\xff", b"[" * 100_000, b'{"messages": "\\ud800"}'):
        response = hub.http.post("/v1/chat/completions", content=raw)
        assert (response.status_code, response.json()["error"]["param"]) == (400, "body")
    assert not hub.sampler.opened


@pytest.mark.parametrize("chunked", [False, True])
def test_the_body_is_bounded(hub, chunked):
    def status(size):
        body = b"{}".ljust(size)
        content = iter([body[: size // 2], body[size // 2 :]]) if chunked else body
        response = hub.http.post("/v1/chat/completions", content=content)
        assert ("content-length" in response.request.headers) != chunked
        return response.status_code

    assert (status(server.MAX_BODY_BYTES), status(server.MAX_BODY_BYTES + 1)) == (400, 413)


def test_a_row_with_no_token_left_fails_alone(hub):
    impossible = {"response_format": {"type": "json_object"}, "extra_body": {"allowed_token_ids": [260]}}
    hub.http.post("/memory/yield")
    with ThreadPoolExecutor() as pool:
        good, bad = pool.submit(hub.ask, max_tokens=2), pool.submit(hub.ask, **impossible)
        stream = hub.ask(stream=True, **impossible)
        hub.wait_for_sequences(3)
        hub.http.post("/memory/resume")
    with pytest.raises(openai.APIError, match="allow no token"):
        list(stream)
    assert bad.exception().status_code == 400
    assert good.result().choices[0].message.content
    assert hub.sampler.batch_sizes[0] == 3


def test_the_hub_outlives_a_failed_pass_and_a_failed_step(hub, model, monkeypatch):
    def out_of_memory(*_, **__):
        raise RuntimeError("out of memory")

    def overflow(*_):
        return torch.full([model.vocab_size], torch.nan), None

    for owner, method, fault, cause in [
        (model, "read_batch", out_of_memory, "out of memory"),
        (model, "read", out_of_memory, "out of memory"),
        (model, "read", overflow, "NaN"),
        (hub.sampler, "step", out_of_memory, "out of memory"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, method, fault)
            with pytest.raises(openai.InternalServerError, match=cause):
                hub.ask(max_tokens=2, extra_body={"min_tokens": 2})
    assert hub.ask(max_tokens=1).usage.completion_tokens == 1


def test_a_full_hub_refuses_until_a_client_gives_up(hub, monkeypatch):
    monkeypatch.setattr(server, "MAX_SEQUENCES", 1)
    hub.http.post("/memory/yield")
    with pytest.raises(openai.APITimeoutError):
        hub.ask(timeout=0.5, extra_body={"ignore_eos": True})
    hub.wait_for_sequences(0)  # noticed although nothing was being sent to it
    with hub.ask(stream=True), pytest.raises(openai.RateLimitError):
        hub.ask()
    assert hub.memory()["total"] == 0
    assert not hub.sampler.batch_sizes


@pytest.mark.long
@pytest.mark.usefixtures("model")
def test_one_command_serves_on_loopback():
    command = [sys.executable, "-m", "examples.hub", "--port", "0", "--backend", "cpu"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.start()
        try:
            url = next(found[1] for line in process.stderr if (found := re.search(r"running on (\S+)", line)))
            assert url.startswith("http://127.0.0.1:")
            with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
                assert [entry.id for entry in client.models.list()] == [NAME]
                reply = client.chat.completions.create(model=NAME, messages=messages("Hi"), max_tokens=1)
            assert reply.usage.completion_tokens == 1
        finally:
            watchdog.cancel()
            process.kill()
