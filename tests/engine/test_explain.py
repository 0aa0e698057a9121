"""`explain` against `step`, against float64, and on rows with known answers."""

import math
from dataclasses import replace

import float64
import numpy as np
import pytest
from support import mask_words, on_device, random_logits, refused

import gpusample as gs
from gpusample import SamplingParams as P
from gpusample.parity import filters
from gpusample.parity.trial import seeded
from gpusample.rules.filters import FILTERS, epsilon_cutoff

ROW = np.log([0.4, 0.3, 0.15, 0.1, 0.04, 0.01])
THINKING = {"thinking_start_ids": [1], "thinking_end_ids": [4]}


@gs.stage
def top_a(survivors, a):
    return survivors.with_p_at_least(a * survivors.best_p * survivors.best_p)


WITH_HISTORY = [
    {"repetition_penalty": 1.5, "frequency_penalty": 0.3, "presence_penalty": 0.2, "top_p": 0.9},
    {"guidance_scale": 1.5, "round_bf16": True, "logit_bias": {3: 2}, "sequence_bias": [([1, 2], 3)]},
    {"dry_multiplier": 2, "dry_allowed_length": 1, "no_repeat_ngram_size": 3, "begin_suppress_ids": [0, 1]},
    {"stop_token_ids": [0, 2], "min_tokens": 3, "bad_words_ids": [[1, 3]], "allowed_token_ids": range(6)},
    {"forced_ids": {0: 5, 4: 1}, "thinking_budget": 2, **THINKING, "top_k": 3},
    {"mirostat_tau": 1, "mirostat_eta": 0.7},
    {"adaptive_target": 0.3, "adaptive_decay": 0.3, "forced_ids": {3: 0}, "min_p": 0.05},
    {"stages": [top_a(0.5)], "xtc_probability": 0.5, "xtc_protected_ids": [2], "dynatemp_range": 0.5},
    {"temperature": 0, "order": ["top_k", "typical_p"], "top_k": 4, "typical_p": 0.5, "mirostat_tau": 1},
    {"loop_max_period": 2, "loop_count": 2, "allowed_token_ids": [0, 1], "logprobs": 2},
]


def whys(explanation, width=6):
    return [explanation.why(token) for token in range(width)]


def names(explanation):
    return [stage.name for stage in explanation.stages]


def assert_foretells(sampler, sequence, logits, width, start=0, **given):
    before = sequence.snapshot()
    explanation = sequence.explain(logits, **given)
    assert sequence.snapshot() == before
    result = sampler.step(logits, [sequence], **given, return_probs=True)
    assert (explanation.token, explanation.status) == (result.tokens[0], result.status[0])
    kept, p = np.array([explanation.why(start + column) is None for column in range(width)]), result.probs[0]
    assert not p[~kept].any()
    for last in explanation.stages[-1:]:
        assert last.survivors == kept.sum()
        assert last.entropy == pytest.approx(-np.dot(p[p > 0], np.log(p[p > 0])), abs=1e-5)
    return kept, p


@pytest.mark.parametrize("settings", WITH_HISTORY, ids=lambda settings: next(iter(settings)))
def test_it_foretells_each_step_of_a_sequence(settings):
    random = np.random.default_rng(1)
    with gs.Sampler(8, backend="cpu") as sampler:
        sequence = sampler.add(P(**settings, seed=6), [0, 1])
        for step in range(14):
            logits, unconditional = random.normal(size=(2, 8))
            mask = random.random(8) < 0.7 if step % 3 == 2 else None
            kept, p = assert_foretells(sampler, sequence, logits, 8, mask=mask, unconditional=unconditional)
            assert kept.tolist() == (p > 0).tolist()


def test_it_foretells_every_filter_on_awkward_rows():
    rows = filters.special_rows(60)
    with gs.Sampler(60, vocab_start=1000, backend="cpu") as sampler:
        for index, params in enumerate(seeded([*filters.ASSORTED, *filters.ASSORTED[::-1]])):
            row = rows[index % len(rows)]
            kept, _ = assert_foretells(sampler, sampler.add(params), row, 60, start=1000)
            assert kept.tolist() == (gs.filter_logits(row, params, backend="cpu")[0] > -np.inf).tolist()


def test_it_reads_a_running_value_from_the_device(gpu_backend):
    with gs.Sampler(8, backend=gpu_backend) as sampler:
        sequence = sampler.add(P(mirostat_tau=1, mirostat_eta=0.7))
        for row in random_logits(1, 6, 8):
            kept, p = assert_foretells(sampler, sequence, row, 8)
            assert kept.tolist() == (p > 0).tolist()


def test_stages_agree_with_float64_on_a_real_row(real_rows):
    logits = real_rows[gs.probs(real_rows[:8], backend="cpu").max(axis=1).argmin()]
    params = P(temperature=1.3, top_k=200, top_p=0.9, min_p=0.03, order=["top_k"], seed=1)
    survivors = float64.Survivors.of(logits)
    model = survivors.spread(len(logits))
    stages = gs.explain(logits, params).stages
    for stage, name in zip(stages, ["top_k", "temperature", "top_p", "min_p"], strict=True):
        survivors = float64.after(name, survivors, params, float64.kept(name, survivors, params, 1))
        assert stage[:2] == (name, len(survivors))
        assert stage[2:] == pytest.approx((model[survivors.columns].sum(), survivors.entropy), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({"logit_bias": {2: -math.inf}}, 2),
        ({"sequence_bias": [([1, 3], -math.inf)], "logit_bias": {3: 1}}, 3),
        ({"allowed_token_ids": [0, 1], "bad_words_ids": [[0]]}, 5),
        ({"bad_words_ids": [[1, 3]], "allowed_token_ids": [0, 3], "no_repeat_ngram_size": 2}, 3),
        ({"no_repeat_ngram_size": 2, "bad_words_ids": [[3]], "begin_suppress_ids": [4]}, 2),
        ({"begin_suppress_ids": [4], "bad_words_ids": [[3]], "no_repeat_ngram_size": 2}, 4),
        ({"min_tokens": 1, "stop_token_ids": [0]}, 0),
        ({"temperature": 0, "top_k": 3}, 5),
        ({"top_k": 1, "temperature": 2}, 1),
        ({"top_k": 3, "temperature": 0, "order": ["top_k"]}, 5),
        ({"top_p": 0.5, "top_k": 4}, 2),
        ({"min_p": 0.5}, 2),
        ({"top_h": 0.5}, 4),
        ({"typical_p": 0.2}, 0),
        ({"xtc_probability": 1, "xtc_protected_ids": [5]}, 0),
        ({"mirostat_tau": 1}, 2),
        ({"forced_ids": {0: 5}, "top_k": 1}, 0),
        ({"thinking_budget": 0, **THINKING}, 0),
    ],
    ids=str,
)
def test_why_names_the_very_parameter(settings, token):
    explanation = gs.explain(ROW, P(**settings), prompt=[1, 2, 1])
    assert explanation.why(token) == next(iter(settings))
    assert explanation.why(token) in names(explanation)
    assert explanation.changes(token)[-1][::2] == (explanation.why(token), -math.inf)
    assert explanation.why(explanation.token) is None


def test_why_names_the_logit_the_mask_and_a_users_stage():
    logits, mask = [3, math.nan, -math.inf, 9, 0, 2.9], np.arange(6) != 3
    explanation = gs.explain(logits, P(stages=[top_a(0.5)], bad_words_ids=[[1], [3]]), mask=mask)
    assert whys(explanation) == [None, "NaN logit", "logits", "mask", "top_a", None]
    assert (names(explanation), explanation.status) == (["mask", "bad_words_ids", "top_a"], gs.Status.NAN)


def test_a_filter_that_is_added_later_appears(monkeypatch):
    odd = replace(
        epsilon_cutoff.STAGE, name="other", reference=lambda survivors, _: survivors.keep(9, start=2)
    )
    added = replace(epsilon_cutoff.FILTER, fields=(), operands={}, choose=lambda _: odd)
    monkeypatch.setitem(FILTERS, "skip_two", added)
    explanation = gs.explain(ROW, P(top_k=3, min_p=0.0123))
    assert whys(explanation) == ["skip_two", "skip_two", None, "top_k", "top_k", "top_k"]
    assert explanation.token == 2


def test_changes_tell_each_parameters_share():
    params = P(
        guidance_scale=2, logit_bias={1: 1}, sequence_bias=[([1, 1], 2)], repetition_penalty=2,
        frequency_penalty=0.5, presence_penalty=0.25, dry_multiplier=1, dry_allowed_length=1,
        temperature=0.5, top_k=2,
    )  # fmt: skip
    explanation = gs.explain([9, 3, 8, 0], params, tokens=[1, 1], unconditional=[9, 1, 8, 0])
    steps = ["guidance_scale", "logit_bias", "sequence_bias", "repetition_penalty", "frequency_penalty"]
    steps += ["presence_penalty", "dry_multiplier", "temperature", "top_k"]
    scores = [3, 5, 6, 8, 4, 3, 2.75, 1.75, 3.5, -math.inf]
    assert explanation.changes(1) == tuple(zip(steps, scores[:-1], scores[1:], strict=True))
    assert explanation.changes(0) == (("temperature", 9, 18),)
    assert names(explanation) == steps


def test_adaptive_p_replaces_the_scores():
    params = P(adaptive_target=0.1)
    scores = np.array([gs.explain(ROW, params).changes(token)[-1].after for token in range(6)])
    assert np.exp(scores) / np.exp(scores).sum() == pytest.approx(
        gs.probs(ROW, params, backend="cpu")[0], abs=1e-6
    )


def test_a_forced_token_needs_no_logit_but_needs_the_mask():
    params = P(forced_ids={0: 1}, bad_words_ids=[[1]], top_k=1)
    forced = gs.explain([0, math.nan, 1], params)
    assert (forced.token, whys(forced, 3)) == (1, ["forced_ids", None, "forced_ids"])
    assert forced.stages == (("forced_ids", 1, 0, 0),)
    masked = gs.explain([0, 5, 1], params, mask=[True, False, True])
    assert (masked.token, whys(masked, 3)) == (2, ["top_k", "mask", None])


@pytest.mark.parametrize("stop", [3, 99])
def test_a_stopped_sequence_repeats_its_stop_token(stop):
    explanation = gs.explain(ROW, P(stop_token_ids=[stop], top_k=1), tokens=[stop], mask=np.zeros(6, bool))
    assert (explanation.token, explanation.status, names(explanation)) == (
        stop,
        gs.Status.STOP,
        ["stop_token_ids"],
    )
    assert whys(explanation) == [None if token == stop else "stop_token_ids" for token in range(6)]


def test_an_empty_row_has_no_token():
    explanation = gs.explain(
        ROW, P(allowed_token_ids=[0], bad_words_ids=[[0]], top_p=0.5, adaptive_target=0.5)
    )
    assert (explanation.token, explanation.status) == (-1, gs.Status.EMPTY)
    assert whys(explanation) == ["bad_words_ids"] + ["allowed_token_ids"] * 5
    assert [stage[1:] for stage in explanation.stages[1:]] == [(0, 0, 0)] * 3


def test_a_full_history_has_no_token():
    with gs.Sampler(6, backend="cpu") as sampler, sampler.batch(1, like=P(), max_history=2) as batch:
        sequence = sampler.add(P(), [1, 2])
        batch.assign([sequence])
        explanation = sequence.explain(ROW)
        assert (explanation.token, explanation.status) == (-1, sampler.step(ROW, batch).status[0])
        assert whys(explanation) == ["max_history"] * 6


def test_a_seed_that_was_picked_repeats_the_token():
    explanation = gs.explain(np.zeros(5000), P())
    assert gs.sample(np.zeros(5000), P(seed=explanation.seed), backend="cpu").tolist() == [explanation.token]
    assert explanation.stages == ()


LOGITS, OTHER, ALLOWED = (
    np.float32([1, 2.5, math.nan, 0.5, 3, -1, 2]),
    np.float32([1, 0] * 3 + [1]),
    np.arange(7) != 4,
)
GUIDED = P(guidance_scale=2, top_k=3, seed=1)


def assert_reads(logits, mask, unconditional):
    wanted = gs.explain(LOGITS, GUIDED, mask=ALLOWED, unconditional=OTHER, vocab_size=6)
    got = gs.explain(logits, GUIDED, mask=mask, unconditional=unconditional, vocab_size=6)
    assert (str(got), whys(got)) == (str(wanted), [None, None, "NaN logit", None, "mask", "top_k"])


def test_it_takes_host_arrays_of_every_kind():
    torch, bfloat16 = pytest.importorskip("torch"), pytest.importorskip("ml_dtypes").bfloat16
    assert_reads(LOGITS.tolist(), ALLOWED.tolist(), OTHER.astype(int))
    assert_reads(LOGITS.astype(bfloat16)[None], mask_words(ALLOWED[None]), OTHER.astype(np.float16))
    assert_reads(
        torch.tensor(LOGITS, requires_grad=True).bfloat16(), torch.tensor(ALLOWED), torch.tensor(OTHER)
    )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_it_takes_arrays_on_a_device(gpu_backend, dtype):
    for mask in (ALLOWED, mask_words(ALLOWED[None])):
        assert_reads(
            *(on_device(gpu_backend, each) for each in (LOGITS.astype(dtype), mask, OTHER.astype(dtype)))
        )


def test_it_outlives_its_inputs():
    logits = ROW.astype(np.float32)
    with gs.Sampler(6, backend="cpu") as sampler:
        explanation = sampler.add(P(top_k=2)).explain(logits)
    text = str(explanation)
    logits[:] = np.nan
    assert (str(explanation), explanation.why(5)) == (text, "top_k")


def test_bad_input_is_refused_by_name():
    for name, attempt in [
        ("logits", lambda: gs.explain([ROW, ROW], P())),
        ("logits", lambda: gs.explain([], P())),
        ("logits", lambda: gs.explain(1.0, P())),
        ("params", lambda: gs.explain(ROW, {"top_k": 2})),
        ("prompt", lambda: gs.explain(ROW, P(), prompt="text")),
        ("mask", lambda: gs.explain(ROW, P(), mask=[True])),
        ("guidance_scale", lambda: gs.explain(ROW, P(guidance_scale=2))),
        ("forced_ids", lambda: gs.explain(ROW, P(forced_ids={0: 6}))),
        ("token", lambda: gs.explain(ROW, P()).why(-1)),
        ("token", lambda: gs.explain(ROW, P()).changes(6)),
    ]:
        with refused(name):
            attempt()
    with gs.Sampler(6, backend="cpu") as sampler:
        sequence = sampler.add(P())
        sequence.close()
        with refused("sequence"):
            sequence.explain(ROW)
