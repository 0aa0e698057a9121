"""Slow chains: split passes, a pack's totals at once, guessed bounds and gathered tokens."""

import numpy as np
import pytest
from conftest import require
from support import CHAT, CPU, REMEMBERING, Twins, assert_same, random_logits

import gpusample as gs
from gpusample.layout.scratch import PACK

VOCAB = 20_011
WIDE = 50_176
CHUNKS = WIDE // (4 * PACK)


def assert_agrees(backend, logits, **settings):
    """In the survivors, their total and the draw."""
    params = gs.SamplingParams(logprobs=0, logprobs_mode="processed", seed=1, **settings)
    result = gs.sample(logits, params, return_kept=True, backend=backend, plan="select")
    assert_same(result, gs.sample(logits, params, return_kept=True, **CPU))


@pytest.mark.vulkan
@pytest.mark.parametrize(
    ("settings", "splits"),
    [
        ({"top_n_sigma": 1}, 2),
        ({"typical_p": 0.9}, 1),
        ({"dynatemp_range": 0.5}, 2),
        ({"top_k": 50, "typical_p": 0.9}, 0),
        ({"top_p": 0.9}, 0),
        ({"top_k": 2000, "top_p": 0.9}, 1),
        ({"top_k": 5000, "top_p": 0.9}, 0),
    ],
)
def test_each_long_pass_has_a_launch_of_several_workgroups(monkeypatch, settings, splits):
    dispatches, logits = [], random_logits(0, 1, VOCAB)
    monkeypatch.setattr(require("vulkan")._manager, "submitted", dispatches)
    params = gs.SamplingParams(seed=1, **settings)
    assert_same(gs.sample(logits, params, backend="vulkan", plan="select"), gs.sample(logits, params, **CPU))
    grids = [each.launch.grid for each in dispatches if each.launch.kernel.name == "long_pass"]
    assert [grid[0] > 1 for grid in grids] == [True] * splits


SLOW_CHAINS = [
    {"top_n_sigma": 1},
    {"eta_cutoff": 1e-3},
    {"typical_p": 0.9},
    {"dynatemp_range": 0.5},
    {"dynatemp_range": 0.3, "top_k": 50, "top_p": 0.9},
    {"xtc_probability": 0.5},
    {"xtc_probability": 0.5, "top_k": 50, "order": ["xtc"]},
    {"mirostat_tau": 5},
    {"mirostat_tau": 15},
    {"adaptive_target": 0.3},
    {"top_p": 0.9, "min_keep": 2},
    {"top_k": 50, "typical_p": 0.9},
    {"top_k": 1000, "typical_p": 0.9},
    {"top_k": 1600},
    {"top_k": 4900, "top_p": 0.95},
    {"top_k": 4000, "temperature": 3, "typical_p": 0.99},
    {"top_k": 3000, "dynatemp_range": 0.5, "top_p": 0.9},
]


@pytest.mark.vulkan
@pytest.mark.parametrize("settings", SLOW_CHAINS, ids=str)
def test_real_rows_need_no_general_kernel(launched, real_rows, settings):
    """It would give the same tokens, several times later. Every third row is one of chat."""
    params = [gs.SamplingParams(seed=row, **settings) if row % 3 else CHAT for row in range(8)]
    result = gs.sample(real_rows[:8], params, backend="vulkan")
    assert {kernel.name for kernel in launched} & {"chain", "general"} == {"chain"}
    assert_same(result, gs.sample(real_rows[:8], params, **CPU))


@pytest.mark.vulkan
@pytest.mark.parametrize("more", [{"top_p": 0.9}, {"typical_p": 0.9}], ids=["bounded", "chain"])
@pytest.mark.parametrize(("width", "top_k"), [(32_000, 1000), (49_152, 1200)])
def test_nor_does_a_top_k_as_large_as_the_number_of_chunks(launched, real_rows, width, top_k, more):
    logits, params = real_rows[:16, :width], gs.SamplingParams(top_k=top_k, seed=0, **more)
    result = gs.sample(logits, params, backend="vulkan")
    assert "general" not in {kernel.name for kernel in launched}
    assert_same(result, gs.sample(logits, params, **CPU))


@pytest.mark.parametrize("more", [{"temperature": 9}, {"min_keep": 2}], ids=["bounded", "chain"])
def test_fewer_chunks_than_the_top_k_may_fall_short_of_it(gpu_backend, more):
    """Each chunk has one token far ahead of the others."""
    logits = random_logits(0, 2, 32_768) / 10
    logits[:, : 1024 * PACK : PACK] += 4 + random_logits(1, 2, 1024) / 4
    assert_agrees(gpu_backend, logits, top_k=1000, **more)


@pytest.mark.parametrize("settings", [{"top_p": 0.9}, {"typical_p": 0.9}, {"typical_p": 0.2}], ids=str)
def test_a_cut_may_end_in_any_turn_of_gathering(gpu_backend, settings):
    heads = [1, 30, 45, 50, 120, 140, 400, 440, 1100, 1400, 2400]
    logits = random_logits(0, len(heads), WIDE) / 4
    for row, head in enumerate(heads):
        logits[row, np.random.default_rng(row).permutation(WIDE)[:head]] += 16
    assert_agrees(gpu_backend, logits, **settings)


@pytest.mark.parametrize("typical_p", [0.01, 0.5, 0.999])
def test_the_bound_on_nearness_drops_no_survivor(gpu_backend, typical_p):
    """Every token is the best of its chunk, so the bound is as tight as it can be."""
    logits = np.full((6, 4096), -np.inf, np.float32)
    logits[:, :1024:8] = random_logits(0, 6, 128) * np.float32([[1e-4], [0.01], [0.3], [1], [3], [100]])
    logits[2] = (logits[2] * 64).round() / 64
    for more in ({}, {"min_keep": 100}, {"epsilon_cutoff": 0.005, "order": ["epsilon_cutoff"]}):
        params = gs.SamplingParams(typical_p=typical_p, **more)
        expected = gs.filter_logits(logits, params, **CPU)
        np.testing.assert_array_equal(gs.filter_logits(logits, params, backend=gpu_backend), expected)


TOTALS = [
    {"typical_p": 0.7},
    {"top_n_sigma": 1},
    {"eta_cutoff": 0.01},
    {"top_p": 1 - 2**-24},
    {"xtc_probability": 1, "xtc_threshold": 0.002, "epsilon_cutoff": 0.001, "order": ["xtc"]},
]


@pytest.mark.parametrize("settings", TOTALS, ids=lambda settings: next(iter(settings)))
@pytest.mark.parametrize("power", [-122, -41, -39, 0, 39, 41, 96])
def test_totals_at_any_scale(gpu_backend, settings, power):
    """Beyond 2^40 either way, packs give way to single tokens."""
    logits = random_logits(0, 6, 1500) * np.float32([[0.1], [1], [1], [1], [1], [4]])
    logits[1] -= logits[1].max()
    logits[:4] *= np.float32(2.0**power)
    logits[2, ::3], logits[2, 1::7], logits[2, 2::11] = -np.inf, np.nan, -1e-40
    logits[3, 5], logits[3, 6] = -9e29, 1e-39
    logits[4, [9, 700]] = np.inf
    order = ["temperature", *settings.get("order", ())]
    assert_agrees(gpu_backend, logits, **settings | {"temperature": 2.0**power, "order": order})


def test_the_lightest_masses_round_as_in_the_reference(gpu_backend):
    """Each weighs a few units, and top-p's cut falls among them: it moves with every unit of the total."""
    logits = np.random.default_rng(0).uniform(-29, -24, (4, VOCAB)).astype(np.float32)
    logits[:, 77] = 0
    assert_agrees(gpu_backend, logits, top_p=1 - 2**-24)


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 2100}, {"top_k": 3000, "top_p": 0.9}, {"top_p": 0.9}, {"typical_p": 0.9, "min_keep": 1500}],
)
def test_a_guessed_bound_may_fall_short(gpu_backend, settings):
    """Each chunk has one token far ahead of the others, where the guess expects several."""
    logits = random_logits(0, 3, WIDE) / 10
    logits[:, : CHUNKS * PACK : PACK] += np.float32([[2], [4], [4]]) + random_logits(1, 3, CHUNKS) / 4
    logits[2, : CHUNKS * PACK : PACK] = 4
    assert_agrees(gpu_backend, logits, **settings)


def test_a_top_k_that_fell_short_is_not_drawn_in_another_rows_pass(gpu_backend):
    logits = random_logits(0, 5, WIDE) / 10
    logits[:, : CHUNKS * PACK : PACK] += 2 + random_logits(1, 5, CHUNKS) / 4
    params = [gs.SamplingParams(top_k=2100, temperature=9, seed=seed) for seed in range(4)]
    params.append(gs.SamplingParams(top_n_sigma=1, seed=0))
    assert_same(gs.sample(logits, params, backend=gpu_backend), gs.sample(logits, params, **CPU))


@pytest.mark.vulkan
def test_the_guess_holds_a_tenth_of_a_small_vocabulary(launched):
    logits, params = random_logits(0, 64, VOCAB), gs.SamplingParams(top_k=VOCAB // 10, seed=0)
    result = gs.sample(logits, params, backend="vulkan")
    assert {kernel.name for kernel in launched} & {"chain", "general"} == {"chain"}
    assert_same(result, gs.sample(logits, params, **CPU))


@pytest.mark.parametrize("settings", [{"top_p": 0.95}, {"typical_p": 0.95}])
def test_the_heavy_tokens_may_share_a_chunk(gpu_backend, settings):
    logits = random_logits(0, 4, WIDE)
    logits[:, 16:24] += np.float32([[12], [14], [16], [20]])
    assert_agrees(gpu_backend, logits, **settings)


@pytest.mark.parametrize("top_k", [1999, 2100], ids=["chain", "general"])
@pytest.mark.parametrize("excess", [-1, 0, 1, 4800])
def test_the_gathered_tokens_may_fill_their_room(gpu_backend, top_k, excess):
    """There is room for twice the top-k."""
    ties = 2 * top_k + excess
    logits = random_logits(ties, 2, VOCAB) - 30
    logits[:, np.random.default_rng(0).permutation(VOCAB)[:ties]] = 1
    logits[1, logits[1].argmax()] = 3
    assert_agrees(gpu_backend, logits, top_k=top_k, top_p=0.6)


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.99},
        {"top_n_sigma": 2, "order": ["top_k"]},
        {"typical_p": 0.9, "min_keep": 1700},
        {"eta_cutoff": 1e-4},
        {"xtc_probability": 1, "xtc_threshold": 0.002, "order": ["xtc"]},
        {"min_p": 1e-3, "min_keep": 3500, "order": ["min_p"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_any_step_may_take_a_large_top_k_from_scratch(gpu_backend, settings):
    """The rows are plain, coarse, negative, and with fewer tokens than the top-k."""
    logits = random_logits(0, 4, WIDE)
    logits[1] = (logits[1] * 8).round() / 8
    logits[2] -= logits[2].max()
    logits[3, 2500:] = -np.inf
    assert_agrees(gpu_backend, logits, top_k=3000, **settings)


def test_drafts_are_tested_among_a_large_top_k(gpu_backend):
    wide = gs.SamplingParams(top_k=1900, temperature=4, seed=1)
    with Twins({"backend": gpu_backend}, VOCAB, [wide, REMEMBERING.replace(top_k=1700), CHAT]) as twins:
        for drafter in (1e-6, 1e-3, 1):  # it passes; it may fail; it leaves no excess
            logits = twins.fresh_logits(3)
            q = np.full((3, 2, VOCAB), drafter, np.float32)
            twins.verify(logits, logits[:, :2].argmax(2), draft_probs=q)


def test_a_top_k_that_keeps_everything_gets_no_room_for_that(gpu_backend):
    def scratch(top_k):
        with Twins({"backend": gpu_backend, "plan": "select"}, VOCAB, [CHAT.replace(top_k=top_k)]) as twins:
            twins.step()
            return twins.sampler.memory().scratch

    assert scratch(VOCAB) < scratch(2500)


@pytest.mark.parametrize("memory_limit", [None, 1 << 20])
def test_long_cuts_beside_split_passes_and_shortcuts(gpu_backend, memory_limit):
    """Some rows have a long pass after a long cut, which no workgroup has stored."""
    wide = gs.SamplingParams(top_k=2500, top_p=0.9, seed=1)
    all_params = [
        CHAT,
        wide,
        wide.replace(top_k=0, top_p=0.999),
        wide.replace(top_k=0, top_n_sigma=3, typical_p=0.9),
        wide.replace(dynatemp_range=0.5, epsilon_cutoff=1e-4),
        wide.replace(xtc_probability=1, xtc_threshold=0.002, order=["xtc"]),
        wide.replace(mirostat_tau=8),
        REMEMBERING.replace(top_k=3000, logit_bias=dict.fromkeys(range(0, VOCAB, 40), 3.0)),
    ]
    options = {"backend": gpu_backend, "plan": "select", "memory_limit": memory_limit}
    with Twins(options, VOCAB, all_params) as twins:
        for _ in range(3):
            twins.step(return_kept=True)
