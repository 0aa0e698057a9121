"""Kept sets, and scoring a rollout."""

import functools

import numpy as np
import pytest
from scipy import stats
from support import CHAT, CPU, REMEMBERING, add_all, allowed_by, bits_of, on_device, random_logits, refused
from toy_model import BASES, PROMPT, SETTINGS, VOCAB, model

import gpusample as gs
from gpusample import SamplingParams, Status, scorer
from gpusample.engine.runtime import Runtime
from gpusample.engine.workspace import Workspace
from gpusample.parity.filters import BY_STAGE
from gpusample.rules.filters import FILTERS
from gpusample.rules.recipe import recipe_of

PROCESSED = {"logprobs": 0, "logprobs_mode": "processed"}
EVERY_SETTING = [
    SamplingParams(**BASES[0] | others | {name: value} | PROCESSED)
    for name, (value, others) in SETTINGS.items()
]
REPORTED = ("logprobs", "ranks", "kept", "kept_counts")


@functools.cache
def rollout(length=10):
    """The toy model's inputs, and what `step` reported, each as [rows, length, ...]."""
    steps, last = [], np.full(len(EVERY_SETTING), PROMPT[-1])
    with gs.Sampler(VOCAB, **CPU) as sampler:
        sequences = add_all(sampler, EVERY_SETTING, PROMPT)
        for position in range(length):
            inputs = model(last, np.full_like(last, position))
            result = sampler.step(sequences=sequences, return_kept=True, return_probs=True, **inputs)
            last = result.tokens
            tokens = np.where([each.position > position for each in sequences], last, -1)
            fields = {name: getattr(result, name) for name in (*REPORTED, "probs")}
            steps.append(inputs | fields | {"tokens": tokens})
    return {name: np.stack([step[name] for step in steps], axis=1) for name in steps[0]}


def assert_scores_as_drawn(rows, **options):
    drawn = {name: values[rows] for name, values in rollout().items()}
    inputs = {name: drawn[name] for name in ("logits", "tokens", "mask", "unconditional")}
    params = [EVERY_SETTING[row] for row in rows]
    scores = gs.score(params=params, prompt=PROMPT, return_kept=True, **inputs, **options)
    real = drawn["tokens"] >= 0
    for name in REPORTED:
        got, wanted = getattr(scores, name)[real].view(np.int32), drawn[name][real].view(np.int32)
        np.testing.assert_array_equal(got, wanted, err_msg=f"{name} of {params}")
    np.testing.assert_allclose(scores.entropy[real], stats.entropy(drawn["probs"][real], axis=1), atol=1e-5)
    assert (scores.logprobs[~real] == -np.inf).all()
    assert not scores.kept[~real].any()


def test_scores_have_the_bits_of_step_under_every_parameter(target):
    running = np.array([bool(recipe_of(params).running) for params in EVERY_SETTING])
    assert_scores_as_drawn(np.flatnonzero(~running), **target)
    assert_scores_as_drawn([0, *np.flatnonzero(running)], **target)


def test_each_setting_alone_is_scored_with_the_history_that_it_needs():
    for row in range(len(EVERY_SETTING)):
        assert_scores_as_drawn([row], backend="cpu")


@pytest.mark.parametrize("name", FILTERS)
def test_each_filter_is_scored_at_its_position(name):
    logits = random_logits(0, 20, 50)
    for example in FILTERS[name].examples:
        params = SamplingParams(**{"seed": 3, **example, **PROCESSED})
        drawn = gs.sample(logits, params, position=np.arange(20), **CPU)
        assert (
            bits_of(gs.score(logits, drawn.tokens, params, **CPU))["logprobs"] == bits_of(drawn)["logprobs"]
        )


@pytest.mark.parametrize(
    ("params", "length"),
    [(REMEMBERING.replace(penalty_window=100), 200), (REMEMBERING.replace(mirostat_tau=3), 8), (CHAT, 200)],
    ids=["runs", "in turn", "apart"],
)
def test_long_rollouts_within_a_memory_limit(backend, params, length, monkeypatch):
    params, prompts, peaks = params.replace(**PROCESSED), [[1, 2] * 400, [3], [4, 5] * 350], []
    logits = random_logits(0, 3, length, 300)
    with gs.Sampler(300, **CPU) as sampler:
        sequences = [sampler.add(params, prompt) for prompt in prompts]
        steps = [sampler.step(logits[:, at], sequences) for at in range(length)]
    close = Runtime.close
    monkeypatch.setattr(
        Runtime, "close", lambda self: (peaks.append(self.engine.device_bytes()), close(self))
    )
    tokens, limit = np.stack([step.tokens for step in steps], axis=1), 50_000
    scores = gs.score(logits, tokens, params, prompt=prompts, backend=backend, memory_limit=limit)
    np.testing.assert_array_equal(scores.logprobs, np.stack([step.logprobs for step in steps], axis=1))
    assert 0 < peaks[0] <= limit or backend == "cpu"


def test_without_a_limit_the_runs_of_a_long_rollout_take_turns(gpu_backend, monkeypatch):
    pages, draw = [], Workspace.run
    monkeypatch.setattr(scorer, "_MOST_STATE", 40_000)
    monkeypatch.setattr(Workspace, "run", lambda *given: (pages.append(given[2].pieces), draw(*given)))
    logits, params = random_logits(0, 130, 300), gs.SamplingParams(top_k=5, repetition_penalty=1.5)
    arguments = {"tokens": logits.argmax(axis=1), "params": params, "prompt": range(1500)}
    assert bits_of(gs.score(logits, **arguments, backend=gpu_backend)) == bits_of(
        gs.score(logits, **arguments, **CPU)
    )
    assert [[piece.rows for piece in pieces] for pieces in pages] == [[64], [64], [2]]


def test_scratch_stays_below_a_twentieth_of_the_logits(gpu_backend, real_rows, monkeypatch):
    held, close = [], Runtime.close
    monkeypatch.setattr(Runtime, "close", lambda self: (held.append(self.engine.device_bytes()), close(self)))
    logits, params = real_rows[:16].astype(np.float32), SamplingParams(top_p=0.95)
    tokens = logits.argmax(axis=1)
    scores = gs.score(on_device(gpu_backend, logits), tokens, params, return_kept=True)
    assert held[0] < logits.nbytes / 20
    assert bits_of(scores) == bits_of(gs.score(logits, tokens, params, return_kept=True, **CPU))


def test_dropped_padded_and_foreign_tokens(target):
    logits = np.tile(np.log(np.float32([0.5, 0.25, 0.125, 0.125])), (5, 1))
    logits[4] = np.nan
    scores = gs.score(logits, [11, 13, -1, 99, 10], SamplingParams(top_k=2), vocab_start=10, **target)
    assert scores.logprobs.tolist() == pytest.approx([np.log(1 / 3), *[-np.inf] * 4])
    assert (scores.ranks.tolist(), scores.kept_counts.tolist()) == ([2, -1, -1, -1, -1], [2, 2, 0, 2, 0])
    assert scores.status.tolist() == [0, 0, 0, 0, Status.NAN | Status.EMPTY]
    assert scores.kept is None


@pytest.mark.parametrize("more", [{}, {"adaptive_target": 0.5}])
def test_padding_is_no_history_and_scoring_goes_on_past_a_stop(target, more):
    params, logits = SamplingParams(frequency_penalty=1, **more), random_logits(0, 1, 4)
    tokens = [2] * 64 + [1] if not more else [2, 2, 1]
    rows = np.repeat(logits, len(tokens) + 2, axis=0)
    plain = gs.score(rows[2:], tokens, params, prompt=[3], **CPU)
    stopping = params.replace(stop_token_ids=[2])
    padded = gs.score(rows[None], [[-1, tokens[0], -1, *tokens[1:]]], stopping, prompt=[[-1, 3]], **target)
    assert np.isfinite(plain.logprobs).all()
    np.testing.assert_array_equal(np.delete(padded.logprobs[0], [0, 2]), plain.logprobs)


def test_lists_of_unequal_length_pytorch_and_nothing_to_score(backend):
    torch = pytest.importorskip("torch")
    logits = torch.zeros(2, 3, 8, requires_grad=True)
    scores = gs.score(logits, [[1], [2, 3, 4]], return_kept=True, backend=backend)
    assert torch.equal(scores.kept, torch.tensor([[[255], [0], [0]], [[255]] * 3], dtype=torch.int32))
    assert scores.numpy().ranks.tolist() == [[2, -1, -1], [3, 4, 5]]
    for shape in ((0,), (0, 3), (2, 0)):
        empty = gs.score(np.zeros((*shape, 8)), np.zeros(shape, int), return_kept=True, backend=backend)
        assert (empty.logprobs.shape, empty.kept.shape) == (shape, (*shape, 1))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("logits", {"logits": np.zeros(8)}),
        ("tokens", {"tokens": [1, 2, 3]}),
        ("tokens", {"tokens": [[1, 2, -100]] * 2}),
        ("params", {"params": [CHAT] * 3}),
        ("prompt", {"prompt": [[1]] * 3}),
        ("prompt", {"prompt": "text"}),
        ("mask", {"mask": np.ones((3, 8), bool)}),
        ("seed", {"params": SamplingParams(xtc_probability=0.5)}),
        ("guidance_scale", {"params": SamplingParams(guidance_scale=2)}),
        ("memory_limit", {"memory_limit": -1}),
    ],
)
def test_bad_arguments_are_refused(name, options):
    with refused(name):
        gs.score(**{"logits": np.zeros((2, 3, 8)), "tokens": [[1, 2, 3]] * 2, **CPU} | options)


def test_kept_tokens_are_those_that_the_filters_leave_with_no_cap(target):
    params = [SamplingParams(seed=1, **each) for settings in BY_STAGE.values() for each in settings[:2]]
    logits = random_logits(0, len(params), 5003)
    result = gs.sample(logits, params, return_kept=True, **target)
    kept = allowed_by(result.kept, 5003)
    np.testing.assert_array_equal(kept, gs.filter_logits(logits, params, **CPU) > -np.inf)
    assert result.kept_counts.tolist() == kept.sum(axis=1).tolist()
    assert result.kept_counts.max() == 5003
    assert result.tolist() == gs.sample(logits, params, **CPU).tolist()
    assert gs.sample(logits[0], **target).kept is None


def test_a_kept_set_is_a_mask_that_gives_the_same_token(target):
    logits = random_logits(0, 8, 1000)
    drawn = gs.sample(logits, CHAT, position=np.arange(8), return_kept=True, **target)
    unfiltered = CHAT.replace(top_k=0, top_p=1)
    assert (
        gs.sample(logits, unfiltered, position=np.arange(8), mask=drawn.kept, **target).tolist()
        == drawn.tolist()
    )


def test_verify_keeps_what_the_steps_would(target):
    logits = random_logits(0, 1, 4, 70)
    with gs.Sampler(70, **target) as sampler:
        stepped, verified = add_all(sampler, [REMEMBERING.replace(top_p=0.8)] * 2)
        steps = [sampler.step(logits[:, at], [stepped], return_kept=True) for at in range(2)]
        drafts = [[*steps[0].tolist(), 69 - steps[1].tolist()[0], 0]]
        result = sampler.verify(logits, [verified], drafts, return_kept=True)
    assert result.kept.tolist() == [[*(step.kept[0].tolist() for step in steps), [0] * 3, [0] * 3]]
    assert result.kept_counts.tolist() == [[*(step.kept_counts[0] for step in steps), 0, 0]]
