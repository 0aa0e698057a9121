"""The CPU backend's shortcuts, beside the plain reference. The parity cases and test_properties add more."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpusample as gs
from gpusample.inputs.matrices import read_floats
from gpusample.parity import inputs
from gpusample.rules import draw, exact, noise, pruning, reference
from gpusample.rules.pruning import high_words, nucleus, race
from gpusample.rules.recipe import recipe_of
from gpusample.rules.row import Row

SIZE = 5000
NO_HISTORY = np.zeros(0, np.int32)


@pytest.fixture(autouse=True)
def _as_in_the_engine():
    with np.errstate(all="ignore"):
        yield


def row_of(logits, mask=None, start=0, seed=1, position=0, **fields):
    params = gs.SamplingParams(**fields)
    logits = np.array(logits, np.float32)
    logits.flags.writeable = False
    return Row(params, recipe_of(params).operands, seed, position, NO_HISTORY, 0, start, logits, mask=mask)


def assert_as_the_reference(row):
    wanted, whole, few = (
        reference.survivors_of(row),
        *(pruning.survivors_of(row, only) for only in (False, True)),
    )
    assert whole.columns.tolist() == wanted.columns.tolist()
    assert bool(few) == bool(wanted)
    if wanted:
        assert (whole.scores.tobytes(), whole.z.tobytes()) == (wanted.scores.tobytes(), wanted.z.tobytes())
        assert pruning.winners([draw.plain_lot(row, few)]) == draw.winners([draw.plain_lot(row, wanted)])


SHAPES = [
    inputs.peaked,
    inputs.bell,
    lambda *size: inputs.levels(*size, 1),
    lambda *size: inputs.levels(*size, 7) - 2,  # the best is 0
    lambda *size: inputs.adjacent(*size, 5),
    lambda *size: np.sort(inputs.peaked(*size)),
]
TINY = float(exact.SMALLEST_FLOAT)
SPECIAL = [np.nan, np.inf, -np.inf, 1e30, -1e30, -9.9e29, -0.0, 0.0, 1e-42, -1e-42, TINY, -TINY, 25.0]
SHARES = st.integers(0, 100).map(lambda percent: percent / 100) | st.sampled_from([1e-30, 1e-4, 1 - 1e-7])
COUNTS = st.sampled_from([1, 2, 50, 257, 1500, 10**6])
FIRST_FILTERS = st.one_of(
    st.just({}),
    *(
        st.fixed_dictionaries({name: values})
        for name, values in (("top_k", COUNTS), ("top_p", SHARES), ("min_p", SHARES), ("top_h", SHARES))
    ),
)
OTHERS = {
    "temperature": st.sampled_from([0, 1e-38, 1e-7, 2e-6, 0.05, 0.7, 1.5, 20, 9e5, 1e35]),
    "min_keep": COUNTS,
    "order": st.sampled_from([["top_p"], ["min_p"], ["top_k"]]),
}
LATER = st.sampled_from(
    [{}, {}, {}, {"min_p": 0.01}, {"typical_p": 0.5}, {"mirostat_tau": 4}, {"logit_bias": {0: 3}}]
)


@st.composite
def rows(draw):
    width, key = draw(st.sampled_from([1, 7, 300, 2049, 9001])), draw(st.integers(0, 2**20))
    logits = draw(st.sampled_from(SHAPES))(key, 1, width)[0].astype(np.float64)
    logits = logits * draw(st.sampled_from([1, 1, 1, 1e-38, 1e-5, 1e18, 1e29]))
    logits += draw(st.sampled_from([0, 0, 0, -300, 1e7]))
    for value in draw(st.lists(st.sampled_from(SPECIAL), max_size=2)):
        key += 1
        logits[inputs.integers(key, draw(st.sampled_from([1, 3, width])), width)] = value
    allowed = draw(st.sampled_from([None, None, 0, 2, 90]))
    mask = None if allowed is None else inputs.integers(key, width, 100) < allowed
    start = draw(st.sampled_from([0, 3, 2**31 - 10_000]))
    fields = draw(LATER) | draw(FIRST_FILTERS) | draw(st.fixed_dictionaries({}, optional=OTHERS))
    if "logit_bias" in fields:
        fields["logit_bias"] = {start: 3}
    seed, position = draw(st.integers(0, 2**64 - 1)), draw(st.integers(0, 2**32 - 1))
    return row_of(logits, mask, start, seed, position, **fields)


@pytest.mark.parametrize("count", [600, pytest.param(30_000, marks=pytest.mark.slow)])
def test_random_rows(count):
    settings(max_examples=count, derandomize=True, deadline=None)(
        given(rows())(lambda row: assert_as_the_reference(row))
    )()


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0},
        {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
        {"top_p": 0.9},
        {"top_p": 0.95, "min_p": 0.05, "temperature": 0.8},
        {"min_p": 0.05, "logit_bias": {5: 1}},
    ],
    ids=str,
)
def test_real_rows_need_no_sorting_of_the_whole(fields, real_rows, monkeypatch):
    rows = [row_of(logits, seed=seed, **fields) for seed, logits in enumerate(real_rows[:16])]
    for row in rows:
        assert_as_the_reference(row)
    monkeypatch.delattr(reference, "survivors_of")
    assert all(0 < len(pruning.survivors_of(row, token_only=True)) < 2000 for row in rows)


def test_only_the_sort_plan_is_without_shortcuts(monkeypatch):
    monkeypatch.delattr(pruning, "survivors_of")
    monkeypatch.delattr(pruning, "winners")
    assert gs.sample([0, 99], backend="cpu", plan="sort").tolist() == [1]
    with pytest.raises(AttributeError, match="survivors_of"):
        gs.sample([0, 99], backend="cpu")


@pytest.mark.parametrize("shape", [inputs.peaked, inputs.bell])
def test_a_nucleus_that_ends_within_rounding_of_a_token(shape):
    for key in range(12):
        logits = shape(key, 1, SIZE)[0]
        through = np.cumsum(reference.survivors_of(row_of(logits)).masses)
        edge = (int(through[3 * key]) << 32) // int(through[-1])
        kept = set()
        for share in (edge - 300, edge - 10, edge, edge + 1, edge + 10, edge + 300):
            assert_as_the_reference(row := row_of(logits, top_p=share / 2**32))
            kept.add(len(pruning.survivors_of(row)))
        assert kept == {3 * key + 1, 3 * key + 2}


def test_scores_within_rounding_of_min_ps_threshold():
    for step in range(1, 200):
        share, temperature = step / 201, 0.3 + step / 77
        edge = exact.bits_of(np.log(share) * temperature)
        logits = np.r_[0, (edge + np.arange(-4, 5, dtype=np.int32)).view(np.float32)]
        assert_as_the_reference(row := row_of(logits, min_p=share, temperature=temperature))
        assert 1 < len(pruning.survivors_of(row)) < len(logits)


@pytest.mark.parametrize("fields", [{}, {"top_p": 0.8}, {"min_p": 0.5}], ids=str)
def test_temperatures_that_bring_out_subnormals_or_lift_bans(fields):
    logits, allowed = inputs.bell(0, 1, SIZE)[0], np.arange(SIZE) % 3 == 0
    for seed in range(8):
        assert_as_the_reference(row_of(logits * 3e-39, seed=seed, temperature=2e-38, **fields))
        assert_as_the_reference(row_of(logits, allowed, seed=seed, temperature=1e35, **fields))


def test_numpys_exponential_is_as_near_to_ours_as_the_nucleus_assumes():
    z = np.linspace(-30, 0, 1_000_003, dtype=np.float32)
    assert exact.fixed(exact.exp(z[0])) == 0
    assert np.abs(np.exp(z).astype(float) / exact.exp(z) - 1).max() < nucleus.TAIL_ERROR / 2


@pytest.mark.parametrize("count", [1, 100, 101, 40_000])
@pytest.mark.parametrize("spread", [1, 50])
def test_high_words_are_the_noises(count, spread):
    tokens = 2**31 - 1 - np.random.default_rng(count).permutation(count * spread)[:count]
    key = 2**64 - 12345, 2**32 - 1, noise.Stream.RESIDUAL
    assert high_words.of_tokens(tokens, key).tolist() == (noise.noise_bits(tokens, *key) >> 32).tolist()


LOTS = {
    "equal": np.zeros(SIZE),
    "nearly equal": np.linspace(0, -1e-4, SIZE),
    "a heavy tail": np.r_[0, np.full(SIZE - 1, -8.5)],
    "the best last": np.linspace(-110, -60, SIZE),  # after a rejected draft, z is not in rank order
    "a few": np.linspace(0, -2, 5),
}


@pytest.mark.parametrize("shape", LOTS)
def test_the_contenders_are_few_and_hold_the_winner(shape):
    random, z = np.random.default_rng(0), LOTS[shape].astype(np.float32)
    for seed in range(60):
        tokens = random.permutation(2 * SIZE)[: len(z)] + int(random.integers(2**31 - 2 * SIZE))
        lot = draw.Lot(tokens, z, 2**64 - 1 - seed, seed, noise.Stream(seed % 4))
        assert len(race.contenders(lot).tokens) <= 2
        assert race.winners([lot]) == draw.winners([lot])


@pytest.mark.parametrize("size", [2, 300])
def test_a_draw_that_rounding_decides(size):
    tokens, winners = np.arange(size), set()
    for seed in range(40):
        gumbel = noise.gumbel(noise.noise_bits(tokens, seed, 0, noise.Stream.DRAW))
        lot = draw.Lot(tokens, 5 - gumbel - np.float32(9), seed, 0, noise.Stream.DRAW)  # all but level
        assert race.winners([lot]) == draw.winners([lot])
        winners.update(draw.winners([lot]))
    assert len(winners) > 1


@pytest.mark.parametrize("order", "<>")
def test_every_float16_is_widened_exactly(order):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(f"{order}f2")
    np.testing.assert_array_equal(read_floats("logits", halves).float32_row(0, 1 << 16), halves.astype(float))
