"""The worker in vLLM's engine, against gpusample's reference and against vLLM's own sampler."""

import logging

import numpy as np
import pytest
import torch
from vllm import SamplingParams as Request
from vllm.sampling_params import RepetitionDetectionParams
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.core.sched.utils import check_sequence_repetition
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm_engine import (
    CHUNK,
    DRAFTS,
    END,
    END_THINK,
    LOGITS,
    SLOTS,
    STOCK,
    THINK,
    VOCAB,
    decode_alone,
    engine,
    generate,
    tokens_of,
    worker_of,
)

import gpusample as gs

PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
DRY = {"dry_multiplier": 1.5, "dry_allowed_length": 1, "dry_breaker_ids": [7]}
# vLLM's fields, and vllm_xargs.
SETTINGS = [
    ({}, {}),
    ({"temperature": 0.7, "top_k": 8, "top_p": 0.9}, {}),
    ({"temperature": 0.6, **PENALTIES}, {}),
    ({"temperature": 0.5}, DRY),
    ({"temperature": 0.0}, {}),
    ({"top_k": 12}, {"xtc_probability": 0.5, "typical_p": 0.9, "no_repeat_ngram_size": 2}),
    ({"temperature": 0.4, **PENALTIES}, {"penalty_window": 6, "penalize_prompt": "all"}),
]
STEERED = [
    ({}, {"mirostat_tau": 2.0, "mirostat_eta": 1.0}),
    ({"min_p": 0.01}, {"adaptive_target": 0.2, "adaptive_decay": 0.5}),
    ({}, {"forced_ids": {1: 300, 9: 301}, "begin_suppress_ids": [*range(5, 20)], "mirostat_tau": 1.5}),
    ({"temperature": 0.5}, {"sequence_bias": [[[token, 9], 4.0] for token in range(5, 15)]}),
]


@pytest.fixture(params=[False, True], ids=["plain", "drafts"])
def llm(request):
    return engine(drafts=request.param)


@pytest.fixture
def batches(llm, monkeypatch):
    """Each step's input batch, and how many tokens its rows got."""
    runner, seen = worker_of(llm).model_runner, []
    sample = runner.sample

    def watched(hidden_states, batch, grammar):
        output = sample(hidden_states, batch, grammar)
        seen.append((batch, output[1].tolist()))
        return output

    monkeypatch.setattr(runner, "sample", watched)
    return seen


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(5, 24, length).tolist()


def traffic(lengths, count, settings=SETTINGS):
    """Requests of every kind of setting, and the tokens that each would get alone."""
    requests, expected = [], []
    for seed, (length, (fields, xargs)) in enumerate(zip(lengths, settings, strict=False)):
        prompt, tokens = prompt_of(length, seed), count + seed
        requests.append((prompt, Request(**fields, extra_args=xargs, seed=seed, max_tokens=tokens)))
        expected.append(decode_alone(prompt, gs.SamplingParams(**fields, **xargs, seed=seed), tokens))
    return requests, expected


def test_requests_that_join_leave_and_reuse_slots_get_their_own_tokens(llm, batches):
    requests, expected = traffic([3, 5, 9, 8, 2, 4, 7], 8)
    assert tokens_of(llm, requests) == expected
    tenants = {pair for batch, _ in batches for pair in zip(batch.idx_mapping_np, batch.req_ids, strict=True)}
    assert len(tenants) == len(requests) > SLOTS


def test_a_prompt_in_chunks_draws_nothing_until_its_end(llm, batches):
    requests, expected = traffic([2, 3 * CHUNK + 1, 2 * CHUNK, CHUNK + 5], 8)
    assert tokens_of(llm, requests) == expected
    assert any(0 in counts and any(counts) for _, counts in batches)


@pytest.mark.parametrize("settings", [SETTINGS, STEERED], ids=["usual", "steered"])
def test_a_preempted_request_goes_on_where_it_was(llm, monkeypatch, settings):
    requests, expected = traffic([3, 4, 5, 6], 14, settings)
    core, steps = llm.llm_engine, iter(range(10**6))
    step, scheduler = core.step, core.engine_core.engine_core.scheduler
    preempted = []

    def interrupted():
        if next(steps) == 5:
            preempted.extend(request.num_output_tokens for request in scheduler.running)
            assert llm.reset_prefix_cache(reset_running_requests=True)
            assert not scheduler.running
        return step()

    monkeypatch.setattr(core, "step", interrupted)
    assert tokens_of(llm, requests) == expected
    assert len(preempted) == 4
    assert max(preempted) > 1


def test_vllms_scheduler_ends_a_loop(llm):
    looping = Request(allowed_token_ids=[9], repetition_detection=RepetitionDetectionParams(2, 1, 4))
    (reply,) = generate(llm, [([9] * 5, looping)])
    assert (list(reply.token_ids), reply.finish_reason) == ([9] * 4, "repetition")


@pytest.mark.parametrize(("longest", "shortest", "count"), [(1, 1, 4), (4, 1, 2), (6, 3, 2), (3, 2, 3)])
def test_the_loop_flag_is_vllms_rule(longest, shortest, count):
    params = gs.SamplingParams(loop_max_period=longest, loop_min_period=shortest, loop_count=count, seed=1)
    with gs.Sampler(2, backend="cpu") as sampler:
        sequence = sampler.add(params, [0, 1] * 8)
        flags = [bool(sampler.step([0.0, 0.0], [sequence]).status[0] & gs.Status.LOOP) for _ in range(400)]
        tokens, rule = sequence.tokens, RepetitionDetectionParams(longest, shortest, count)
    assert flags == [check_sequence_repetition(tokens[: end + 1], rule) for end in range(400)]
    assert 10 < sum(flags) < 390


def test_the_thinking_budget_is_vllms():
    cases = [([THINK], 0), ([THINK, 7], 4), ([THINK, 7, 8, 9], 2), ([THINK, 7, END_THINK], 1), ([7], 0)]
    cases.append(([THINK, 7, END_THINK, THINK], 3))
    params = gs.SamplingParams(temperature=0, thinking_start_ids=[THINK], thinking_end_ids=[END_THINK])
    ours = [decode_alone(prompt, params.replace(thinking_budget=budget), 6) for prompt, budget in cases]
    requests = [greedy(prompt, thinking_token_budget=budget, max_tokens=6) for prompt, budget in cases]
    assert ours == tokens_of(engine(STOCK), requests)
    assert [tokens.count(END_THINK) for tokens in ours] == [1, 1, 1, 0, 0, 1]


def test_a_finished_request_frees_its_history(llm):
    drawer, short = worker_of(llm).model_runner.sampler.drawer, ([5], Request(max_tokens=1))
    sequences, add = [], drawer.add
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drawer, "add", lambda *a, **k: sequences.append(add(*a, **k)) or sequences[-1])
        generate(llm, [short] * 2)
    generate(llm, [short])
    assert len(sequences) == 2
    for sequence in sequences:
        with pytest.raises(gs.ParameterError, match="closed"):
            sequence.snapshot()


@pytest.mark.parametrize("llm", [True], indirect=True, ids=["drafts"])
def test_unequal_drafts_are_kept_and_rejected_as_plain_decoding_would(llm, batches, monkeypatch):
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    monkeypatch.setattr(scheduler, "max_num_scheduled_tokens", 2 * (DRAFTS + 1) + 2)  # cuts the third's short
    requests, expected = traffic([9, 9, 9, 9], 16)
    foreseeable = [9] * 9, Request(allowed_token_ids=[9], max_tokens=16)
    assert tokens_of(llm, [foreseeable, *requests]) == [[9] * 16, *expected]
    drafted = [
        (batch.num_draft_tokens_per_req, counts) for batch, counts in batches if batch.num_draft_tokens
    ]
    assert any(len(set(drafts[drafts > 0])) > 1 for drafts, _ in drafted)
    assert {1, 2, DRAFTS + 1} <= {count for _, counts in drafted for count in counts}


def greedy(prompt=(9, 8, 7), **fields):
    return list(prompt), Request(temperature=0, **{"max_tokens": 10, **fields})


def greedy_cases():
    first, second, third = decode_alone([7], gs.SamplingParams(temperature=0), 3)
    wants_to_end = {"logit_bias": {END: 60}, "min_tokens": 4}
    return {
        "plain": greedy(),
        "penalties": greedy(prompt_of(12), **PENALTIES),
        "bias": greedy(logit_bias={first: -100, 300: 9}, **PENALTIES),
        "allowed": greedy(allowed_token_ids=[100, 200, 300]),
        "bad words": greedy(bad_words=[f"t{first} t{second}", f"t{third}"]),
        "bad word begun in the prompt": greedy([7], bad_words=[f"t7 t{first}"], repetition_penalty=1.001),
        "min_tokens": greedy(**wants_to_end),
        "min_tokens and ignore_eos": greedy(
            logit_bias={END: 40}, min_tokens=3, ignore_eos=True, frequency_penalty=2, repetition_penalty=9
        ),
        "stop token": greedy(stop_token_ids=[first], min_tokens=2),
        "thinking budget": greedy([THINK, 7], thinking_token_budget=4),
        "nothing allowed": greedy(allowed_token_ids=[9], bad_words=["t9"]),
    }


def test_greedy_tokens_are_vllms(llm):
    cases = greedy_cases()
    ours, theirs = (dict(zip(cases, tokens_of(e, cases.values()), strict=True)) for e in (llm, engine(STOCK)))
    assert ours == theirs
    assert ours["min_tokens"][4:] == [END]
    assert ours["min_tokens and ignore_eos"][3] == END != ours["min_tokens and ignore_eos"][4]
    assert ours["thinking budget"][3] == END_THINK


def test_min_p_runs_before_top_p_as_in_vllm():
    fields = {"temperature": 1.5, "min_p": 0.3, "top_p": 0.6, "top_k": 12, "seed": 3}
    in_order = decode_alone([7], gs.SamplingParams(**fields, order=["temperature", "min_p"]), 20)
    assert in_order != decode_alone([7], gs.SamplingParams(**fields), 20)
    assert tokens_of(engine(), [([7], Request(**fields, max_tokens=20))]) == [in_order]


def test_requests_without_a_seed_differ_and_follow_the_engines_generator():
    llm, runs = engine(), []  # starting one seeds the generator too
    for _ in range(2):
        np.random.seed(5)  # noqa: NPY002 (what every tensor-parallel rank does)
        runs.append(tokens_of(llm, [([7], Request(max_tokens=8))] * 2))
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


def assert_same_logprobs(ours, theirs):
    for our, their in zip(ours, theirs, strict=True):
        assert our.token_ids == their.token_ids
        for step, expected in zip(our.logprobs or (), their.logprobs or (), strict=True):
            assert step.keys() == expected.keys()
            for token, entry in step.items():
                assert entry.rank == expected[token].rank
                assert entry.logprob == pytest.approx(expected[token].logprob, abs=1e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": 5, **PENALTIES},
        {"logprobs": 0},
        {"logprobs": -1},
        {"logprob_token_ids": [400, 6]},
        {"logprobs": 3, "min_tokens": 3, "ignore_eos": True, "stop_token_ids": list(range(5, 15))},
    ],
    ids=["top", "drawn", "all", "chosen", "after vllm's rules"],
)
def test_logprobs_are_vllms(llm, fields):
    requests = [greedy(max_tokens=5, **fields), greedy([6], max_tokens=7), greedy([5] * 20, logprobs=0)]
    ours = generate(llm, requests)
    assert len(ours[0].logprobs) == len(ours[0].token_ids)
    assert_same_logprobs(ours, generate(engine(STOCK), requests))


def test_raw_logits_are_reported_as_they_are():
    (reply,) = generate(engine(logprobs_mode="raw_logits"), [greedy([7], logprobs=2, max_tokens=1)])
    best = np.argsort(-LOGITS[7])[:2]
    assert {token: entry.logprob for token, entry in reply.logprobs[0].items()} == dict(
        zip(best, LOGITS[7, best], strict=True)
    )


def test_a_grammar_that_leaves_two_tokens_gives_their_logprobs(monkeypatch):
    runner = worker_of(engine()).model_runner
    sample = runner.sample

    def constrained(hidden_states, batch, _):
        words = np.zeros((batch.num_reqs, VOCAB // 32), np.int32)
        words[:, 0], batch.has_structured_output_reqs = 0b11, True
        return sample(hidden_states, batch, GrammarOutput(batch.req_ids, words))

    monkeypatch.setattr(runner, "sample", constrained)
    (reply,) = generate(engine(), [([7], Request(logprobs=5, max_tokens=1))])
    expected = torch.tensor(LOGITS[7, :2]).log_softmax(0).tolist()
    assert reply.token_ids[0] in (0, 1)
    assert [reply.logprobs[0][token].logprob for token in (0, 1)] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"extra_args": {"dry_multiplier": "much"}, "logprobs": 2}, "dry_multiplier"),
        ({"extra_args": {"order": [1]}, "min_tokens": 2, "thinking_token_budget": 0}, "order"),
        ({"extra_args": {"guidance_scale": 2}}, "guidance_scale"),
        ({"logit_bias": {5: float("nan")}}, "logit_bias"),
        ({"bad_words": ["t5 " * 300]}, "bad_words"),
    ],
)
def test_a_bad_request_ends_at_once_and_harms_no_other(fields, name, caplog):
    requests, expected = traffic([3, 4], 4)
    with caplog.at_level(logging.ERROR, "gpusample"):
        assert tokens_of(engine(), [([THINK], Request(**fields)), *requests]) == [[END], *expected]
    assert [name in record.getMessage() for record in caplog.records if record.name == "gpusample"] == [True]


def test_the_request_check_refuses_before_the_engine():
    llm = engine(drafts=True)
    with pytest.raises(Exception, match="xtc_probability") as caught:
        generate(llm, [([5], Request(extra_args={"xtc_probability": 2}))])
    assert type(caught.value).__name__ == "VLLMValidationError"  # which the server answers with 400
    assert not llm.llm_engine.has_unfinished_requests()


def test_vllms_own_warm_up_leaves_no_trace(llm):
    worker, (requests, expected) = worker_of(llm), traffic([3, 4, 5, 6], 3)
    generate(llm, [greedy(max_tokens=1)])
    llm.llm_engine.engine_core.engine_core.step_fn()  # hands the worker its last finished request
    warmup_kernels(worker.model_runner, worker.execute_model, worker.sample_tokens)
    assert tokens_of(llm, requests) == expected
