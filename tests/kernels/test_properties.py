"""Random chains, orders, ties, masks, lengths and histories. The examples are the same on every run."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
from agreement import assert_agrees
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import gpusample as gs
from gpusample import parity
from gpusample.parity import inputs
from gpusample.rules.filters import FILTERS


def between(low, high, *special):
    """Floats shrink towards, and favour, the ends of a range; the grid fills its middle."""
    grid = st.integers(0, 256).map(lambda step: low + (high - low) * step / 256)
    return st.one_of(grid, st.floats(low, high, width=32, allow_subnormal=False), *map(st.just, special))


FRACTION = between(0, 1)
SMALL_FRACTION = st.integers(0, 60).map(lambda power: 0.75**power)
FILTERS = {
    "temperature": between(0, 4, 0, 1e-7, 50, 1e7),
    "dynatemp_range": between(0, 2),
    "dynatemp_exponent": between(0, 3),
    "top_h": between(0, 1, 0, 1),
    "top_n_sigma": between(0, 5),
    "top_k": st.integers(-1, 60) | st.integers(60, 3000),
    "top_p": FRACTION,
    "min_p": SMALL_FRACTION,
    "typical_p": FRACTION,
    "epsilon_cutoff": SMALL_FRACTION,
    "eta_cutoff": SMALL_FRACTION,
    "xtc_probability": between(0, 1, 1),
    "xtc_threshold": SMALL_FRACTION | st.just(0),
    "min_keep": st.integers(1, 6) | st.just(200),
    "order": st.lists(st.sampled_from(tuple(FILTERS)), unique=True),
}
SHAPES = [
    inputs.peaked,
    inputs.bell,
    partial(inputs.levels, count=1),
    partial(inputs.levels, count=7),
    partial(inputs.adjacent, count=5),
    lambda key, rows, width: np.rint(inputs.peaked(key, rows, width)),
]
SPECIAL = [np.nan, np.inf, -np.inf, 1e30, -1e30, -0.0, 1e-42, 25.0]
KEYS = st.integers(0, 2**20)


class Row(NamedTuple):
    logits: Any
    params: gs.SamplingParams
    prompt: list
    accepted: list
    mask: Any
    unconditional: Any
    start: int


def rules(inside, tokens):
    window = st.integers(0, 30)
    return {
        "guidance_scale": between(-1, 3),
        "round_bf16": st.just(True),
        "logit_bias": st.dictionaries(inside, between(-8, 8, -np.inf), min_size=1),
        "repetition_penalty": between(0.5, 2),
        "frequency_penalty": between(-2, 2),
        "presence_penalty": between(-2, 2),
        "dry_multiplier": between(0, 3),
        "allowed_token_ids": st.lists(inside, min_size=1, max_size=6),
        "bad_words_ids": st.lists(st.lists(tokens, min_size=1, max_size=3), min_size=1, max_size=6),
        "no_repeat_ngram_size": st.integers(1, 4),
        "stop_token_ids": st.lists(tokens, min_size=1, max_size=3),
    }, {
        "repetition_compounds": st.booleans(),
        "penalty_window": window,
        "penalize_prompt": st.sampled_from(["repetition", "all", "none"]),
        "dry_base": between(1, 2),
        "dry_allowed_length": st.integers(1, 3),
        "dry_window": window,
        "dry_breaker_ids": st.lists(tokens, max_size=2),
        "min_tokens": st.integers(0, 30),
        "logprobs": st.sampled_from([0, 1, 7, 256]),
        "logprobs_mode": st.sampled_from(["raw", "processed"]),
    }


@st.composite
def some_of(draw, strategies):
    names = draw(st.lists(st.sampled_from(list(strategies)), unique=True, max_size=6))
    return {name: draw(strategies[name]) for name in names}


@st.composite
def rows(draw, width, start):
    logits = draw(st.sampled_from(SHAPES))(draw(KEYS), 1, width)[0]
    # Histories and rules draw on the few best tokens, or they would seldom matter.
    best = (np.argsort(-logits, kind="stable")[:4] + start).tolist()
    inside, tokens = st.sampled_from(best), st.sampled_from([*best, start + width])
    if draw(st.integers(0, 3)) == 3:
        for column, value in draw(
            st.dictionaries(st.integers(0, width - 1), st.sampled_from(SPECIAL))
        ).items():
            logits[column] = value
    switches, details = rules(inside, tokens)
    params = gs.SamplingParams(
        seed=draw(st.integers(0, 2**64 - 1)),
        **draw(some_of(FILTERS)),
        **draw(some_of(switches)),
        **draw(st.fixed_dictionaries({}, optional=details)),
    )
    phrase = draw(st.lists(tokens, max_size=4))
    prompt, accepted = (
        draw(st.lists(tokens, max_size=8)) + phrase * draw(st.integers(0, 3)) for _ in range(2)
    )
    while accepted and accepted[-1] in params.stop_token_ids:
        accepted.pop()
    mask = inputs.integers(draw(KEYS), width, 100) < draw(st.sampled_from([100, 90, 50, 2]))
    return Row(logits, params, prompt, accepted, mask, inputs.bell(draw(KEYS), 1, width)[0], start)


def batches(widths, most_rows):
    vocabularies = st.tuples(widths, st.sampled_from([0, 3]))
    return vocabularies.flatmap(lambda pair: st.lists(rows(*pair), min_size=1, max_size=most_rows))


def examples(quick, slow):
    return pytest.mark.parametrize("count", [quick, pytest.param(slow, marks=pytest.mark.slow)])


def effort(count):
    """Shrinking on a GPU takes minutes, so only the slow runs do it."""
    phases = [Phase.generate, Phase.shrink][: 2 if count > 500 else 1]
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        phases=phases,
        suppress_health_check=list(HealthCheck),
    )


@examples(300, 10_000)
def test_the_reference_agrees_with_float64(count):
    @effort(count)
    @given(batches(st.integers(1, 40) | st.integers(41, 3000), 1))
    def check(batch):
        assert_agrees({"backend": "cpu"}, *batch[0])

    check()


def play(batch, dtype, masked, trial):
    sampler = trial.sampler(len(batch[0].logits), batch[0].start)
    sequences = [sampler.add(row.params, row.prompt, tokens=row.accepted) for row in batch]
    logits, options = np.stack([row.logits for row in batch]), {}
    if masked:
        options["mask"] = np.stack([row.mask for row in batch])
    if any(row.params.guidance_scale != 1 for row in batch):
        options["unconditional"] = inputs.as_type(np.stack([row.unconditional for row in batch]), dtype)
    for return_probs in (False, True, False):
        trial.step(sampler, inputs.as_type(logits, dtype), sequences, return_probs=return_probs, **options)


@examples(40, 1500)
def test_backends_and_plans_agree_bit_for_bit(count, gpu_target):
    widths = st.sampled_from([1, 5, 130, 1025, 4500]) if count < 500 else st.integers(1, 9000)

    @effort(count)
    @given(batches(widths, 5), st.sampled_from(["float32", "float16", "bfloat16"]), st.booleans())
    def check(batch, dtype, masked):
        case = partial(play, batch, dtype, masked)
        assert parity.first_difference(parity.run(case, **gpu_target), parity.run_reference(case)) is None

    check()


@examples(30, 1500)
def test_the_cpus_shortcuts_agree_bit_for_bit(count):
    @effort(count)
    @given(batches(st.sampled_from([1, 5, 130, 2100, 9000]), 9), st.booleans())
    def check(batch, masked):
        case = partial(play, batch, "float32", masked)
        assert parity.first_difference(parity.run(case, "cpu"), parity.run_reference(case)) is None

    check()


@examples(40, 1500)
def test_a_row_does_not_depend_on_its_batch(count):
    @effort(count)
    @given(batches(st.integers(1, 300), 5))
    def check(batch):
        def tokens(part):
            records = parity.run(partial(play, part, "float32", True), "cpu")
            return np.transpose([record.fields["tokens"] for record in records]).tolist()

        assert tokens(batch) == [tokens([row])[0] for row in batch]

    check()
