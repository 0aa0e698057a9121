"""The example hub's model pass: shared by the running requests, and unseen in their replies."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from running_hub import best_device as best_device
from running_hub import hub as hub
from running_hub import messages, torch, transformers
from running_hub import model as model

from examples.hub import scheduler
from examples.hub.model import BATCHED_TYPES, Model

pytestmark = pytest.mark.model

ENDLESS = {"extra_body": {"ignore_eos": True}}
TINY = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "head_dim": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
WINDOWED = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10_000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 8,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
}


@pytest.fixture
def passes(model):
    """The shape of the token ids of every pass of the network."""
    shapes = []
    with model.network.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape))):
        yield shapes


@pytest.fixture
def tiny(model, tmp_path):
    """Loads a random model of some architecture, with the real tokenizer."""

    def load(kind, **settings):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, vocab_size=model.vocab_size, **TINY, **settings)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        model.tokenizer.save_pretrained(tmp_path)
        return Model(str(tmp_path), "cpu"), transformers.AutoModelForCausalLM.from_pretrained(tmp_path)

    return load


def test_four_clients_share_each_pass(hub, model, passes):
    hub.http.post("/memory/yield")
    streams = [hub.ask("Hi" + "!?" * index, max_tokens=4, stream=True, **ENDLESS) for index in range(4)]
    hub.wait_for_sequences(4)
    hub.http.post("/memory/resume")
    assert [len(list(stream)) for stream in streams] == [5] * 4
    assert [rows for rows, _ in passes[:4]] == [1] * 4  # the prompts
    assert passes[4:] == [(model.rows_per_pass, 1)] * 3


@pytest.mark.long
def test_neighbours_that_join_and_leave_change_no_bit_of_a_reply(hub, monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_PER_TURN", 16)  # the prompt is read in pieces
    sampler, settings = hub.sampler, {"seed": 7, "max_tokens": 14, "temperature": 1.2, **ENDLESS}
    text = hub.texts("Describe an owl at length.", **settings)
    alone = sampler.rows.pop(7)

    with ThreadPoolExecutor() as pool:
        hub.http.post("/memory/yield")
        early = pool.submit(hub.ask, "Hi", n=5, max_tokens=6, **ENDLESS)  # more than a CPU's pass holds
        hub.wait_for_sequences(5)
        reply = pool.submit(hub.texts, "Describe an owl at length.", **settings)
        hub.wait_for_sequences(6)
        sampler.allow_steps(10)
        hub.http.post("/memory/resume")
        sampler.wait_for_hold()
        with hub.ask("Name three rivers.", stream=True, **ENDLESS):  # joins, and is dropped
            sampler.allow_steps(5)
            sampler.wait_for_hold()
        sampler.allow_steps(float("inf"))

    assert early.result().usage.completion_tokens == 30
    assert len({sampler.batch_sizes[step] for step in sampler.steps[7][len(alone) :]}) >= 3
    assert reply.result() == text
    for (expected, *_), (logits, *_) in zip(alone, sampler.rows[7], strict=True):
        assert torch.equal(logits, expected)


def test_a_turn_reads_few_pieces_of_prompts_uncut_and_shortest_first(hub, model, passes, monkeypatch):
    monkeypatch.setattr(scheduler, "PROMPT_TOKENS_PER_TURN", 24)
    hub.http.post("/memory/yield")
    with hub.ask("word " * 200, n=8, stream=True), hub.ask("Hi", max_tokens=1, stream=True):
        hub.sampler.allow_steps(0)
        hub.http.post("/memory/resume")
        hub.sampler.wait_for_hold()
        assert passes == [(1, len(model.prompt(messages("Hi")))), (1, 24)]


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *(pytest.param(kind, {}, id=kind) for kind in BATCHED_TYPES),
        *(pytest.param(kind, WINDOWED, id=f"{kind}-window") for kind in ("gemma3_text", "mistral", "qwen3")),
    ],
)
def test_a_batched_pass_gives_the_logits_of_transformers(tiny, kind, settings):
    ours, stock = tiny(kind, **settings)
    assert ours.batched
    texts = [list(range(10, 10 + length)) for length in (2, 9, 5)]
    caches = [ours.read(text[1:], ours.read(text[:1], None)[1])[1] for text in texts]
    for step, members in enumerate([(0, 1), (2, 1, 0), (2,), (0, 2), (0, 1)]):
        for row in members:
            texts[row].append(100 + 10 * step + row)
        rows = ours.read_batch([texts[row][-1] for row in members], [caches[row] for row in members])
        with torch.inference_mode():
            expected = torch.stack([stock(torch.tensor([texts[row]])).logits[0, -1] for row in members])
        torch.testing.assert_close(rows, expected, atol=1e-4, rtol=0)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "settings"), [("gpt2", {}), ("llama", {"rope_parameters": LONG_ROPE})])
def test_other_models_are_not_batched(tiny, kind, settings):
    assert not tiny(kind, **settings)[0].batched


def test_a_model_that_is_not_batched_gets_a_pass_per_sequence(hub, model, passes, monkeypatch):
    monkeypatch.setattr(model, "batched", False)
    assert hub.ask(n=2, max_tokens=3, **ENDLESS).usage.completion_tokens == 6
    assert passes[2:] == [(1, 1)] * 4
