"""The graph loop. Without a GPU it runs on the CPU, where a replay is the captured Python run again."""

import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_isolated

import gpusample as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import (  # noqa: E402
    PAD,
    PARAMS,
    PROMPTS,
    WITH_LOGITS,
    Collector,
    assert_rows_replay,
    assert_scores_give_the_distribution,
    padded,
    tiny_model,
)

from gpusample.integrations.transformers import (  # noqa: E402
    capture,
    generate,
    kept_graphs,
    obstacles,
    patch,
    unpatch,
)

GREEDY = gs.SamplingParams(temperature=0)


def record_on_the_cpu(step, device):
    step()
    with capture.HostWatch(device):
        step()
    return capture.Recorded(step, 0)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(obstacles, "of_the_device", lambda job: ())
        monkeypatch.setattr(capture, "record", record_on_the_cpu)
        monkeypatch.setattr(capture, "download", lambda tokens: tokens.clone().tolist)
        monkeypatch.setattr(capture, "device_bytes", lambda device: 1 << 30)
    monkeypatch.setattr(kept_graphs, "SHORTEST_CACHE", 32)
    return request.param


@pytest.fixture
def captures(device, monkeypatch):
    made, record = [], capture.record
    monkeypatch.setattr(capture, "record", lambda *arguments: made.append(1) or record(*arguments))
    return made


@pytest.fixture
def model(device):
    return tiny_model().to(device)


def run(model, params=PARAMS, prompts=PROMPTS, **more):
    arguments = padded(prompts, model.device) | {"max_new_tokens": 12, "graph": True} | more
    return generate(model, params, backend=model.device.type, **arguments)


def assert_as_eager(model, *arguments, **more):
    assert run(model, *arguments, **more).tolist() == run(model, *arguments, **more, graph=False).tolist()


GROUPED = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 2}
MODELS = {
    "llama": {},
    "qwen3": GROUPED,
    "gpt2": {},
    "mistral": GROUPED | {"sliding_window": 4},
    "gemma3_text": GROUPED | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}


@pytest.mark.parametrize("kind", MODELS)
def test_it_equals_the_eager_loop_past_the_end_of_its_first_cache(device, captures, kind, monkeypatch):
    monkeypatch.setattr("gpusample.integrations.transformers.graph_loop._FIRST_ROOM", 4)
    model, params = tiny_model(kind, **MODELS[kind]).to(device), PARAMS.replace(dry_multiplier=1, logprobs=2)
    arguments = WITH_LOGITS | {"max_new_tokens": 40, "output_scores": True}
    ours, eager = (run(model, params, **arguments, graph=graph) for graph in (True, False))
    assert len(captures) == 2
    assert_rows_replay(ours, [params] * 2, PROMPTS)
    assert ours.sequences.tolist() == eager.sequences.tolist()
    for name in ("logits", "scores", "logprobs", "top_ids"):
        torch.testing.assert_close(ours[name], eager[name], atol=2e-3, rtol=0)
    for layer, expected in zip(ours.past_key_values.layers, eager.past_key_values.layers, strict=True):
        torch.testing.assert_close(layer.keys[0], expected.keys[0], atol=2e-3, rtol=0)


def test_a_patched_greedy_model_equals_transformers_own(model):
    arguments = padded([[5, 6, 7], [8, 9, 10]], model.device) | {
        "max_new_tokens": 20,
        "repetition_penalty": 1.2,
    }
    expected = model.generate(**arguments)
    assert (
        patch(model, graph=True, backend=model.device.type).generate(**arguments).tolist()
        == expected.tolist()
    )


def test_rows_end_and_stream_as_in_the_eager_loop(model):
    first, second = run(model)[:, 5:].tolist()

    def second_at_six(input_ids, scores):
        assert input_ids.device == model.device
        return torch.tensor([False, input_ids.shape[1] == 5 + 6], device=model.device)

    streams = []
    for graph in (True, False):
        streams.append(streamer := Collector())
        params = [PARAMS.replace(stop_token_ids=[first[2]]), PARAMS]
        output = run(model, params, stopping_criteria=[second_at_six], streamer=streamer, graph=graph)
        assert output[:, 5:].tolist() == [first[:3] + [PAD] * 3, second[:6]]
    assert streams[0].received == streams[1].received


def test_a_row_ends_where_it_loops(model):
    looping = gs.SamplingParams(allowed_token_ids=[20], loop_max_period=1)
    output = run(model, [looping, looping.replace(loop_count=5)])
    assert output[:, 5:].tolist() == [[20, 20, 20, PAD, PAD], [20] * 5]


def test_scores_and_id_logprobs_under_a_running_value_and_forced_tokens(model):
    params = [
        PARAMS.replace(mirostat_tau=2, mirostat_eta=0.5, logprob_token_ids=[30, 4]),
        PARAMS.replace(forced_ids={0: 99, 3: 98}),
    ]
    output = run(model, params, **WITH_LOGITS, output_scores=True)
    assert_rows_replay(output, params, PROMPTS)
    assert_scores_give_the_distribution(output, params, PROMPTS)
    expected = torch.stack(output.logits)[:, 0].log_softmax(-1)[:, [30, 4]]
    torch.testing.assert_close(output.id_logprobs[0], expected, atol=1e-4, rtol=0)


def test_a_kept_graph_takes_another_calls_forced_tokens(model, captures):
    patch(model, graph=True, backend=model.device.type)
    for length, last in ((4, 7), (9, 8)):
        arguments = {"max_new_tokens": length, "forced_eos_token_id": last, "eos_token_id": None}
        output = model.generate(**padded(PROMPTS, model.device), **arguments)
        assert output[:, 4 + length].tolist() == [last, last]
    assert len(captures) == 1


def test_a_conversation_goes_on_from_its_cache(model):
    def converse(graph):
        cache, ids = transformers.DynamicCache(config=model.config), PROMPTS[0]
        end = run(model, GREEDY, [ids], graph=False)[0, 8].item()
        for _ in range(2):
            ids = run(model, GREEDY, [ids], past_key_values=cache, eos_token_id=end, graph=graph)[0].tolist()
            assert cache.get_seq_length() == len(ids) - 1
            ids += [20, 21]
        return ids

    assert converse(True) == converse(False)


def test_embeddings_and_several_sequences_a_prompt(model):
    embeddings = model.get_input_embeddings()(padded(PROMPTS, model.device)["input_ids"])
    assert_as_eager(model, input_ids=None, inputs_embeds=embeddings, num_return_sequences=2)


def test_a_graph_serves_other_prompts_seeds_and_temperatures(model, captures):
    with torch.inference_mode():
        assert_as_eager(model)
    assert_as_eager(model, PARAMS.replace(seed=8, temperature=1.5), [[20], [21, 22, 23]])
    assert len(captures) == 1


def test_a_failed_call_does_not_harm_the_next(model):
    runs_out = gs.SamplingParams(allowed_token_ids=[20, 21], no_repeat_ngram_size=1, seed=1)
    with pytest.raises(gs.NoTokenError) as caught:
        run(model, [PARAMS, runs_out])
    assert caught.value.rows == [1]
    with pytest.raises(gs.ParameterError, match="logit_bias"):
        run(model, PARAMS.replace(logit_bias={10**6: 1}))
    nans = torch.full((2, 5, 32), torch.nan, device=model.device)
    with pytest.raises(gs.NoTokenError):
        run(model, input_ids=None, inputs_embeds=nans)
    assert_as_eager(model, PARAMS, [[5], [6]])


class Switched(torch.nn.Module):
    """As an adapter that Python turns on and off."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.scaling = inner, {"default": 1.0}

    def forward(self, hidden):
        return self.inner(hidden) * self.scaling["default"]


def test_graphs_follow_changes_to_the_model(model, captures):
    layer = model.model.layers[0]
    layer.mlp = Switched(layer.mlp)
    assert_as_eager(model)
    model.lm_head.weight.data.neg_()
    assert_as_eager(model)
    assert len(captures) == 1
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    assert_as_eager(model)
    layer.mlp.scaling["default"] = -1.0
    assert_as_eager(model)
    assert len(captures) == 3


def test_kept_graphs_are_bounded_in_number_and_in_bytes(model, captures, monkeypatch):
    monkeypatch.setattr(kept_graphs, "MOST_GRAPHS", 2)
    for rows in (1, 2, 1, 3, 1, 2):
        run(model, prompts=[[5]] * rows)
    assert len(captures) == 4
    kept = kept_graphs.graphs_of(model)
    allowed = kept.size - 1
    monkeypatch.setattr(capture, "device_bytes", lambda device: allowed / kept_graphs.SHARE_OF_MEMORY)
    run(model, prompts=[[5]])
    assert 0 < kept.size <= allowed
    assert len(captures) == 4
    unpatch(model)
    assert kept_graphs.graphs_of(model).size == 0


@pytest.mark.gpu
def test_a_dropped_model_takes_its_graphs_along():
    def allocated_after_a_call():
        model = tiny_model().cuda()
        run(model)
        alive = weakref.ref(model)
        del model
        gc.collect()
        assert alive() is None
        return torch.cuda.memory_allocated()

    assert allocated_after_a_call() >= allocated_after_a_call()


def replay_after_the_workspaces_are_dropped():
    """cuBLAS uses its workspace only for products as wide as a real model's."""
    model = tiny_model(hidden_size=1024, intermediate_size=3072).to("cuda", torch.bfloat16)
    expected = {}
    for rows in (1, 32, 1, 2, 32, 2):
        tokens = run(model, prompts=[[5]] * rows).tolist()
        assert tokens == expected.setdefault(rows, tokens)
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


@pytest.mark.gpu
def test_graphs_outlive_what_torch_compile_frees():
    """In a process of its own, since an illegal address ends all use of CUDA."""
    run_isolated(replay_after_the_workspaces_are_dropped)


class Meddles(torch.nn.Module):
    def __init__(self, inner, meddle):
        super().__init__()
        self.inner, self.meddle = inner, meddle

    def forward(self, hidden):
        self.meddle(hidden)
        return self.inner(hidden)


MEDDLING = {
    "item": lambda hidden: hidden.sum().item(),
    "mask": lambda hidden: hidden[hidden > 0],
    "copy": lambda hidden: hidden.cpu(),
    "wait": lambda hidden: torch.cuda.current_stream().synchronize(),
}


@pytest.mark.parametrize(
    ("device", "how"),
    [("cpu", "item"), ("cpu", "mask"), *(("cuda", how) for how in MEDDLING)],
    indirect=["device"],
)
def test_a_model_that_cannot_be_captured_runs_eagerly(model, captures, how, caplog):
    expected = run(model, graph=False).tolist()
    mlp = model.model.layers[0].mlp
    model.model.layers[0].mlp = Meddles(mlp, MEDDLING[how])
    assert run(model, graph=None).tolist() == expected
    assert "LlamaForCausalLM cannot be captured" in caplog.text
    with pytest.raises(gs.ParameterError, match="cannot be captured"):
        run(model)
    assert len(captures) == 1
    assert torch.rand(2, device=model.device).isfinite().all()  # PyTorch's generator has left the capture
    model.model.layers[0].mlp = mlp
    assert run(model).tolist() == expected


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"logits_processor": [lambda ids, scores: scores]}, "<lambda> runs in Python"),
        ({"use_cache": False}, "default cache"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"hook": True}, "lm_head has a hook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_log_says_why_a_call_runs_eagerly(model, arguments, reason, caplog):
    caplog.set_level(logging.INFO, "gpusample")
    expected, arguments = run(model, prompts=PROMPTS[:1]).tolist(), dict(arguments)
    if arguments.pop("hook", False):
        model.lm_head.register_forward_hook(lambda *_: None)
    assert run(model, prompts=PROMPTS[:1], graph=None, **arguments).tolist() == expected
    assert reason in caplog.text
    with pytest.raises(gs.ParameterError, match=reason):
        run(model, prompts=PROMPTS[:1], **arguments)


def test_threads_that_share_a_model_get_their_own_tokens(model):
    def complete(seed, graph=None):
        return run(model, PARAMS.replace(seed=seed), [[5]] * (1 + seed % 3), graph=graph).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(complete, range(9))) == [complete(seed, False) for seed in range(9)]
