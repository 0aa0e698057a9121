"""Stages written with `gs.stage`: what they keep, and how misuse is refused."""

import math
import operator
from functools import reduce

import float64
import numpy as np
import pytest

import gpusample as gs
from gpusample import SamplingParams as P

ROW = np.log([0.5, 0.3, 0.15, 0.04, 0.01])
OUTCOMES = ["with_p_at_least", "with_score_at_least", "first", "with_mass", "at_temperature"]


@gs.stage
def top_a(survivors, a):
    return survivors.with_p_at_least(a * survivors.best_p * survivors.best_p)


@gs.stage
def own_min_p(survivors, share):
    return survivors.with_p_at_least(share * survivors.best_p)


@gs.stage
def own_eta_cutoff(survivors, eta):
    return survivors.with_p_at_least(
        survivors.minimum(eta, survivors.sqrt(eta) * survivors.exp(-survivors.entropy))
    )


@gs.stage
def own_top_n_sigma(survivors, n):
    return survivors.with_score_at_least(survivors.best_score - n * survivors.std_score)


def own(function):
    return gs.stage(function, name="own")()


def probs(stage, logits=ROW, **settings):
    return gs.probs(logits, P(stages=[stage], **settings), backend="cpu")[0]


def test_top_a_with_another_argument_in_each_row():
    rows = [P(stages=[top_a(a=a)]) for a in (0, 0.1, 0.2, 1, 1.5, 100)]
    assert np.count_nonzero(gs.probs([ROW] * 6, rows, backend="cpu"), axis=1).tolist() == [5, 4, 3, 2, 1, 1]


def test_a_stage_runs_where_order_says_or_else_last():
    """At temperature 2 the best p is 0.35 and the last 0.05; at 1 they are 0.5 and 0.01."""
    orders = [(), ("temperature", "top_a"), ("top_a",)]
    assert [np.count_nonzero(probs(top_a(0.2), temperature=2, order=order)) for order in orders] == [5, 5, 3]


@pytest.mark.parametrize("before", [{}, {"temperature": 1.6, "top_k": 300}], ids=str)
@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("min_p", own_min_p, 0.02),
        ("eta_cutoff", own_eta_cutoff, 0.002),
        ("top_n_sigma", own_top_n_sigma, 1.5),
    ],
)
def test_a_written_filter_keeps_what_the_built_in_one_does(name, written, value, before, real_rows):
    rows, order, counts = real_rows[::6].astype(np.float32), ["temperature", "top_k"], set()
    built_in = P(**before, **{name: value}, order=order)
    theirs = gs.filter_logits(rows, built_in, backend="cpu")
    mine = gs.filter_logits(rows, P(**before, stages=[written(value)]), backend="cpu")
    for row, expected, got in zip(rows, theirs, mine, strict=True):
        survivors = float64.final(row, P(**before))
        narrow, wide = (float64.kept(name, survivors, built_in, 1, slack) for slack in (-1e-5, 1e-5))
        clear = np.ones(len(row), bool)
        clear[survivors.columns[narrow != wide]] = False
        np.testing.assert_array_equal(got[clear], expected[clear])
        counts.add(int(np.isfinite(got).sum()))
    assert len(counts) > 3


@pytest.mark.parametrize("outcome", OUTCOMES)
@pytest.mark.parametrize(
    "nan",
    [
        lambda s: math.nan,
        lambda s: (s.count - 5) / (s.count - 5),
        lambda s: s.log(-s.best_p) + 1,
        lambda s: s.minimum(s.sqrt(-s.count), 0.9),
        lambda s: s.maximum(0.9, s.sqrt(-s.count)),
    ],
)
def test_nan_keeps_all(outcome, nan):
    got = probs(own(lambda s: getattr(s, outcome)(nan(s))), temperature=0.5)
    np.testing.assert_array_equal(got, gs.probs(ROW, P(temperature=0.5), backend="cpu")[0])


def test_a_nan_that_is_not_chosen_does_no_harm():
    assert np.count_nonzero(probs(own(lambda s: s.first(s.where(s.count > 1, 2, s.log(-1)))))) == 2


@pytest.mark.parametrize(
    ("outcome", "values"),
    [
        ("with_p_at_least", [2, math.inf]),
        ("with_score_at_least", [1, 1e300]),
        ("first", [0, -3, 1.9, -math.inf]),
        ("with_mass", [0, -1]),
        ("at_temperature", [0, -1]),
    ],
)
def test_one_token_always_survives(outcome, values):
    for value in values:
        assert probs(own(lambda s, value=value: getattr(s, outcome)(value))).tolist() == [1, 0, 0, 0, 0]


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_comparisons_are_exact(name):
    compare = getattr(operator, name)
    params = P(stages=[own(lambda s: s.first(1 + compare(s.position, 1)))])
    kept = np.count_nonzero(gs.probs([ROW] * 3, params, position=[0, 1, 2], backend="cpu"), axis=1)
    assert kept.tolist() == [1 + compare(position, 1) for position in range(3)]


def test_a_score_that_equals_the_threshold_stays():
    assert np.count_nonzero(probs(own(lambda s: s.with_score_at_least(s.best_score - 1)), [3, 2, 2, 1])) == 3


@pytest.mark.parametrize(
    ("function", "settings", "width"),
    [
        (lambda s: s.with_p_at_least(s.best_p), {"min_p": 1}, 107),
        (lambda s: s.with_mass(0.6), {"top_p": 0.6}, 5),
    ],
)
def test_equal_tokens_are_cut_as_by_the_built_in_filter(function, settings, width):
    logits = np.zeros(width)
    assert probs(own(function), logits).tolist() == gs.probs(logits, P(**settings), backend="cpu")[0].tolist()


def test_banned_tokens_enter_no_reading():
    logits = [4, 3, 2, -math.inf, math.nan, 9]
    for function in (lambda s: s.first(s.count - 1), lambda s: s.with_score_at_least(s.mean_score - 0.01)):
        assert np.flatnonzero(probs(own(function), logits, bad_words_ids=[[5]])).tolist() == [0, 1]


def test_the_function_runs_once():
    calls = []
    stage = own(lambda s: calls.append(1) or s.first(s.position + 1))
    kept = gs.probs([ROW] * 3, P(stages=[stage]), position=[0, 1, 3], backend="cpu")
    assert (np.count_nonzero(kept, axis=1).tolist(), calls) == ([1, 2, 4], [1])


def assert_refused(attempt, remedy):
    with pytest.raises(gs.ParameterError, match=remedy) as caught:
        attempt()
    assert caught.value.name == "stages"


@pytest.mark.parametrize(
    "value",
    [
        lambda s: 1 if s.entropy > 1 else 2,
        lambda s: s.best_p or 1,
        lambda s: not s.best_p,
        lambda s: 0 < s.best_p < 1,
        lambda s: max(s.count, 2),
        lambda s: s.position in (1, 2),
        lambda s: (1, 2)[s.position],
        lambda s: np.where(s.position > 1, 1, 2),
        lambda s: (s.count > 1) & (s.count < 4),
        lambda s: math.exp(s.entropy),
        lambda s: int(s.count),
        lambda s: s.best_p**2,
        lambda s: np.exp(s.entropy),
        lambda s: {0: 1}.get(s.position, 2),
        lambda s: ~(s.count > 1),
    ],
)
def test_python_on_a_traced_value_is_refused_with_the_remedy(value):
    assert_refused(lambda: own(lambda s: s.first(value(s))), r"\.where")


@pytest.mark.parametrize("name", float64.DEFAULT_ORDER)
def test_a_built_in_name_is_refused(name):
    assert_refused(lambda: gs.stage(lambda s: s.first(1), name=name), f"{name}.*rename")


@pytest.mark.parametrize("name", ["mirostat_tau", "bad_words_ids"])
def test_a_parameters_name_is_refused(name):
    """`explain` could not say which of the two dropped a token."""
    assert_refused(lambda: gs.stage(lambda s: s.first(1), name=name), "rename")


def test_one_name_twice_is_refused():
    assert_refused(lambda: P(stages=[top_a(0.1), top_a(0.2)]), "name=")


def test_the_longest_program_runs_and_a_longer_one_is_refused():
    def adding(count):  # with the reading and the constant, two more operations
        return own(lambda s: s.first(reduce(lambda total, _: total + 1 / 32, range(count), s.position)))

    assert np.count_nonzero(gs.probs(ROW, P(stages=[adding(62)]), position=2, backend="cpu")) == 3
    for count in (63, 5000):
        assert_refused(lambda count=count: adding(count), "64.*two stages")


def test_other_misuse_is_refused():
    assert_refused(lambda: own(lambda s: s.best_p), "must return survivors.with_p_at_least")
    assert_refused(lambda: own(lambda s: s.first("2")), "numbers")
    assert_refused(lambda: P(stages=[top_a]), "call it")
    assert_refused(lambda: P(stages=top_a(0.1)), "list")
    assert_refused(
        lambda: P(stages=[gs.stage(lambda s: s.first(2), name=name)() for name in "abcde"]), "at most 4"
    )
