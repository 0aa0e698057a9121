"""What `gpusample serve` tells a client whose request is bad."""

import re

import pytest

pytest.importorskip("llama_cpp")
pytest.importorskip("gguf")
openai = pytest.importorskip("openai")

from integrations import serving as served  # noqa: E402
from integrations.serving import CONTEXT, chat, complete  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /completions

model_path, server, client = served.model_path, served.server, served.client


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "body",
    [
        {"temperature": "hot"},
        {"top_k": "many"},
        {"top_p": True},
        {"seed": "7"},
        {"repeat_penalty": 0},
        {"repeat_last_n": -2},
        {"dry_multiplier": -1},
        {"dry_sequence_breakers": ["long" * 99], "dry_multiplier": 1},
        {"dry_sequence_breakers": [-1], "dry_multiplier": 1},
        {"logit_bias": {"5": "much"}},
        {"logit_bias": [[5, None]]},
        {"ignore_eos": "yes"},
        {"samplers": ["infill"]},
        {"mirostat": 1},
        {"mirostat_mode": 1},
        {"mirostat_tau": -1, "mirostat": 2},
        {"banned_strings": "one"},
        {"banned_strings": [""]},
        {"banned_tokens": [5]},
        {"repetition_detection": {"max_pattern_size": 3}},
        {"reasoning_budget_tokens": 5},
        {"logprob_token_ids": [5]},
        {"tfs_z": 0.5},
        {"n_probs": 1000},
        {"top_logprobs": 2},
        {"min_tokens": -1},
        {"max_tokens": "many"},
        {"max_tokens": 0},
        {"max_tokens": -2},
        {"max_completion_tokens": 0},
        {"n_predict": 0},
        {"n": 2},
        {"n_cmpl": 2},
        {"stop": 5},
        {"grammar": "root ::= missing"},
        {"grammar": 5},
        {"json_schema": {"type": "colour"}},
        {"response_format": {"type": "yaml"}},
        {"tool_choice": {"type": "function", "function": {"name": "Forecast"}}},
        {"tools": [{"type": "function"}]},
        {"messages": ["Hello"]},
    ],
    ids=str,
)
def test_a_bad_key_is_a_400_that_names_it(client, stream, body):
    key = next(iter(body))
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, stream, **body)
    message = caught.value.body["message"]
    assert caught.value.param == key
    assert key in message
    assert not re.search(r"\b(None|True|False|SamplingParams)\b|\w=|\brow \d|-inf", message)


@pytest.mark.parametrize("body", [{"penalize_nl": False}, {"tfs_z": 2}, {"mirostat_mode": 0}], ids=str)
def test_what_llama_cpp_passes_over_is_no_bad_key(client, body):
    replies = [complete(client, repeat_penalty=1.5, **each) for each in (body, {})]
    assert replies[0].choices == replies[1].choices


@pytest.mark.parametrize(
    ("message", "cause"),
    [({"role": "king"}, "a role must be"), ({"role": "user", "content": 5}, "valid string")],
)
def test_a_bad_message_is_judged_by_its_own_role(client, message, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, messages=[message])


@pytest.mark.parametrize(
    ("content", "param"),
    [
        (b"{", "the body"),
        (b"[]", "the body"),
        (b"\xff", "the body"),
        (b'{"prompt": "\\ud800"}', "the body"),
        (b'{"prompt": ["one", "two"]}', "prompt"),
        (b'{"prompt": ""}', "prompt"),
        (b'{"prompt": "one", "temperature": NaN}', "temperature"),
    ],
)
def test_a_malformed_body_is_a_400(client, content, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.post("/completions", cast_to=object, content=content)
    assert caught.value.param == param


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"prompt": "# " * CONTEXT}, "maximum context length"),
        ({"grammar": 'root ::= "#"', "logit_bias": [["#", False]]}, "no token is left"),
    ],
)
def test_a_failure_while_generating_reaches_the_client(client, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(client, **body)
    with pytest.raises(openai.APIError, match=cause):
        list(complete(client, stream=True, **body))
    assert complete(client).choices[0].text
