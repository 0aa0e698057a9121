"""Extreme sizes, degenerate rows, near-ties, growth and limits."""

import functools
import importlib
import itertools
import time
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import (
    CHAT,
    CPU,
    MIXED,
    REMEMBERING,
    Twins,
    add_all,
    assert_same,
    long_options,
    long_targets,
    on_device,
    random_logits,
    refused,
    require_hardware,
)

import gpusample as gs
from gpusample import SamplingParams, Status

LIMIT = 1 << 21
NUCLEUS = MIXED[4]


def check_rows(logits, all_params, target, **options):
    assert_same(
        gs.sample(logits, all_params, **options, **target), gs.sample(logits, all_params, **options, **CPU)
    )


@pytest.mark.parametrize("vocab_size", [1, 2, 33, 40_001])
def test_small_and_odd_vocabularies(target, vocab_size):
    with Twins(target, vocab_size) as twins:
        twins.step(return_probs=True)
        twins.step(np.pad(twins.fresh_logits(), [(0, 0), (0, 63)], constant_values=np.inf))
        last_only = np.arange(vocab_size) == vocab_size - 1
        assert twins.step(mask=last_only).tokens[:6].tolist() == [vocab_size - 1] * 6
        logits = twins.fresh_logits(2)
        twins.verify(logits, logits[:, :1].argmax(axis=2))


@pytest.mark.long
def test_the_largest_vocabulary(target):
    logits = random_logits(0, 2, LIMIT)
    logits[0, -1] = 30
    check_rows(logits, [CHAT, NUCLEUS], target)


@pytest.mark.parametrize("long_target", long_targets())
@pytest.mark.parametrize("spread", [0, 1])
def test_every_path_at_the_largest_vocabulary(long_target, spread):
    options = long_options(long_target)
    with Twins(options, LIMIT, prompt=[LIMIT - 1, 5, LIMIT - 1]) as twins:
        twins.step(twins.fresh_logits() * spread)


def test_no_rows(target):
    logits = np.zeros((0, 33), np.float32)
    assert gs.sample(logits, CHAT, **target).tolist() == []
    assert gs.probs(logits, [], **target).shape == gs.filter_logits(logits, **target).shape == (0, 33)
    with gs.Sampler(33, **target) as sampler:
        result = sampler.step(logits, [], mask=np.ones((0, 33), bool), return_probs=True)
        assert (result.tokens.shape, result.probs.shape, result.ready()) == ((0,), (0, 33), True)
        sampler.accept([], [])
        sampler.rewind([], [])
        verified = sampler.verify(np.zeros((0, 3, 33)), [], np.zeros((0, 2), int))
        assert (verified.tolist(), verified.tokens.shape) == ([], (0, 3))


@pytest.mark.parametrize("long_target", long_targets())
def test_70_000_rows(long_target):
    options, logits = long_options(long_target), random_logits(0, 70_000, 33)
    picked = np.r_[0:70_000:211, 65_530:65_540, 69_999]
    with gs.Sampler(33, **options) as sampler:
        sequences = add_all(sampler, [CHAT.replace(logprobs=0)] * 70_000, prompt=())
        sampler.accept(sequences, np.where(np.arange(70_000) % 3, 1, -1))
        result = sampler.step(logits, sequences)
        expected = gs.sample(logits[picked], sequences[0].params, position=np.sign(picked % 3), **CPU)
        assert result.tokens[picked].tolist() == expected.tolist()
        assert [sequences[row].tokens[-1] for row in picked[-12:]] == expected.tolist()[-12:]
    # A rank ties every row's token to that row's own logits.
    drawn = np.take_along_axis(logits, result.tokens[:, None], axis=1)
    np.testing.assert_array_equal(result.ranks, 1 + (logits > drawn).sum(axis=1))


@pytest.mark.slow
@pytest.mark.gpu
def test_more_than_2_to_the_31_logits(gpu_target):
    require_hardware(gpu_target["backend"])
    rows, width = 16_400, 1 << 17
    values = random_logits(0, width + rows - 1).astype(np.float16)
    values[width // 2] = 40  # one column further left in each row
    logits = sliding_window_view(values, width)
    if gpu_target["backend"] == "cuda":
        cupy = importlib.import_module("cupy")
        windows = cupy.lib.stride_tricks.as_strided(cupy.asarray(values), (rows, width), (2, 2))
        logits = cupy.empty((rows, width), np.float16)
        for first in range(0, rows, 1024):
            logits[first : first + 1024] = windows[first : first + 1024]
    assert gs.sample(logits, CHAT, **gpu_target).tolist() == [width // 2 - row for row in range(rows)]


def degenerate_rows(kind, width):
    rng = np.random.default_rng(0)
    if kind == "all equal":
        return np.full((len(MIXED), width), -3.25, np.float32)
    if kind == "tied bfloat16":
        levels = 8 + rng.integers(0, 3, (len(MIXED), width)) / 16
        return levels.astype(pytest.importorskip("ml_dtypes").bfloat16)
    steps = np.stack([rng.permutation(width) for _ in MIXED]).astype(np.int32)
    return (np.float32(5).view(np.int32) + steps).view(np.float32)


@pytest.mark.parametrize("kind", ["all equal", "tied bfloat16", "adjacent floats"])
def test_degenerate_rows(target, kind):
    logits = degenerate_rows(kind, 9001)
    with Twins(target, 9001) as twins:
        assert twins.step(logits, return_probs=True).tokens[3] == logits[3].astype(np.float32).argmax()
    check_rows(logits[:3], [CHAT, MIXED[2], NUCLEUS], target)


def flip(draw, low, high, kind=float):
    """Adjacent values of this type, between the two given, for which `draw` differs."""
    low, high = kind(low), kind(high)
    at_low = draw(low)
    while (middle := kind((low + high) / 2)) not in (low, high):
        low, high = (middle, high) if draw(middle) == at_low else (low, middle)
    return [low, high] if draw(high) != at_low else []


NEAR_TIE_ROW = random_logits(5, 3001)
CUTS = {
    "top_p": (0.02, 0.9999),
    "min_p": (1e-6, 1),
    "typical_p": (0.01, 0.9999),
    "epsilon_cutoff": (1e-8, 0.5),
    "eta_cutoff": (1e-9, 0.9),
    "top_h": (0.01, 0.9999),
    "top_n_sigma": (0.01, 8),
    "xtc_threshold": (1e-5, 0.9),
}


@functools.cache
def settings_on_the_edge(name):
    """Pairs of settings a hair apart, between which the cut passes the token that would win."""
    found = []
    for seed, (temperature, top_k) in enumerate(itertools.product([0.7, 1, 1.5], [0, 0, 50, 1000])):
        base = SamplingParams(
            seed=seed, temperature=temperature, top_k=top_k, xtc_probability=float(name == "xtc_threshold")
        )

        def draw(value, base=base):
            return gs.sample(NEAR_TIE_ROW, base.replace(**{name: value}), **CPU).tolist()

        found += [base.replace(**{name: value}) for value in flip(draw, *CUTS[name])]
    return found


@pytest.mark.long
@pytest.mark.parametrize("name", CUTS)
def test_a_near_tie_at_a_cut(target, name):
    all_params = settings_on_the_edge(name)
    assert len(all_params) >= 6
    logits = np.tile(NEAR_TIE_ROW, (len(all_params), 1))
    check_rows(logits, all_params, target)
    np.testing.assert_array_equal(
        gs.filter_logits(logits, all_params, **target), gs.filter_logits(logits, all_params, **CPU)
    )


def with_rival(column, logit):
    return np.where(np.arange(len(NEAR_TIE_ROW)) == column, logit, NEAR_TIE_ROW)


@functools.cache
def rows_on_the_edge(params):
    """Pairs of rows one float apart in one logit, between which the winner changes."""
    rows = []
    for column in range(7, 3001, 333):

        def draw(logit, column=column):
            return gs.sample(with_rival(column, logit), params, **CPU).tolist() == [column]

        rows += [with_rival(column, logit) for logit in flip(draw, -20, 60, np.float32)]
    return np.array(rows)


@pytest.mark.parametrize(
    "params", [CHAT, *MIXED[2:5], CHAT.replace(top_k=2, top_p=1, temperature=99)], ids=str
)
def test_a_near_tie_in_the_draw(target, params):
    logits = rows_on_the_edge(params)
    assert len(logits) >= 6
    check_rows(logits, params, target)


def cost(options, rows, vocab_size, history):
    """The best time of a step, and the memory that it takes."""
    params = CHAT.replace(repetition_penalty=1.1, dry_multiplier=0.8, no_repeat_ngram_size=256)
    logits = on_device(options["backend"], np.tile(random_logits(0, vocab_size), (rows, 1)))
    with gs.Sampler(vocab_size, **options) as sampler:
        # A history that repeats throughout is the most work for DRY and n-grams.
        sequences, times = add_all(sampler, [params] * rows, np.arange(history) % 3), []
        for _ in range(4):
            started = time.perf_counter()
            sampler.step(logits, sequences, accept=False).tolist()
            times.append(time.perf_counter() - started)
        memory = sampler.memory()
    return np.array([min(times), memory.total + memory.host])


@pytest.mark.alone
@pytest.mark.parametrize("long_target", long_targets())
def test_ten_times_the_work_costs_about_ten_times_at_most(long_target):
    options = long_options(long_target)
    usual = {"rows": 16 if long_target[2] else 1, "vocab_size": 151_936, "history": 4096}
    base = cost(options, **usual)
    ratios = {name: cost(options, **usual | {name: 10 * size}) / base for name, size in usual.items()}
    print(f"{options} {usual}: {base[0] * 1e6:.0f} us, {base[1]:.0f} bytes")
    for name, (slower, larger) in ratios.items():
        print(f"  10 x {name}: {slower:.1f} x the time, {larger:.1f} x the memory")
    # Sorting adds a logarithm, and capacities are rounded up to powers of two.
    assert all((ratio < 20).all() for ratio in ratios.values()), ratios


def test_the_longest_history_is_full(target):
    logits = random_logits(0, 1, 40)
    with Twins(target, 40, [REMEMBERING.replace(dry_window=300)], np.arange(LIMIT - 1) % 37) as twins:
        assert twins.step(logits).status.tolist() == [Status.OK]
        assert twins.step(logits).status.tolist() == [Status.FULL]
        with refused("tokens"):
            twins.sampler.accept(twins.sequences, [1])
        twins.rewind([1])
        twins.check()


def huge(*shape, dtype=np.int32):
    return np.broadcast_to(dtype(0), shape)


PAST_A_LIMIT = {
    "vocabulary": ("vocab_size", lambda s, q: gs.Sampler(LIMIT + 1, backend=s.device)),
    "stateless vocabulary": (
        "vocab_size",
        lambda s, q: gs.sample(huge(1000, LIMIT + 1, dtype=np.float32), backend=s.device),
    ),
    "prompt": ("prompt", lambda s, q: s.add(CHAT, huge(LIMIT + 1))),
    "prompt and tokens": ("tokens", lambda s, q: s.add(CHAT, huge(LIMIT), tokens=[1])),
    "accepted tokens": ("tokens", lambda s, q: s.accept(q, huge(1, 10 * LIMIT))),
    "batch history": ("max_history", lambda s, q: s.batch(64, like=CHAT, max_history=LIMIT + 1)),
    "draft": ("draft_tokens", lambda s, q: s.verify(huge(1, 66, 40, dtype=np.float32), q, huge(1, 65))),
    "logprobs": ("logprobs", lambda s, q: SamplingParams(logprobs=257)),
    "n-gram": ("no_repeat_ngram_size", lambda s, q: SamplingParams(no_repeat_ngram_size=257)),
    "bad word": ("bad_words_ids", lambda s, q: SamplingParams(bad_words_ids=[[1] * 257])),
}


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_allocates_nothing(backend, what):
    name, call = PAST_A_LIMIT[what]
    with Twins({"backend": backend}, 40, [CHAT]) as twins:
        twins.step()
        before = twins.sampler.memory()
        tracemalloc.start()
        try:
            with refused(name):
                call(twins.sampler, twins.sequences)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 1 << 20
        assert twins.sampler.memory() == before
        twins.check()
