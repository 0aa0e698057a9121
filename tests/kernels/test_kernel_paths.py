"""Inputs on both sides of the sizes at which the select plan changes its method."""

import numpy as np
import pytest
from support import CHAT, CPU, REMEMBERING, Twins, add_all, assert_same, random_logits

import gpusample as gs

VOCAB = 20_011


@pytest.mark.parametrize("k", [2, 100, 127, 129, 230, 257, 1000, 1900, 2100])
@pytest.mark.parametrize("decimals", [0, 2, 6])
def test_any_number_of_candidates(gpu_backend, k, decimals):
    logits = random_logits(k, 4, VOCAB).round(decimals)
    params = gs.SamplingParams(top_k=k, top_p=0.98, temperature=3, logprobs=3, seed=k)
    assert_same(
        gs.sample(logits, params, backend=gpu_backend, plan="select"), gs.sample(logits, params, **CPU)
    )


@pytest.mark.parametrize("offset", [-1e29, -30, -6, 0, 1000, 9.9e29])
@pytest.mark.parametrize("more", [{}, {"min_keep": 2}], ids=["bounded", "chain"])
def test_many_candidates_of_bfloat16_keep_their_ties_in_order(gpu_backend, offset, more):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    logits = (random_logits(0, 4, VOCAB) * max(1, abs(offset) / 50) + offset).astype(bfloat16)
    params = gs.SamplingParams(top_k=900, top_p=0.8, logprobs=256, seed=0, **more)
    result = gs.sample(logits, params, return_kept=True, backend=gpu_backend, plan="select")
    assert_same(result, gs.sample(logits, params, return_kept=True, **CPU))


@pytest.mark.parametrize("k", [256, 257, 700])
@pytest.mark.parametrize("chunks_reaching", [170, 240, 300, 600])
def test_every_pack_of_a_chunk_may_reach_the_bound(gpu_backend, k, chunks_reaching):
    """600 chunks fit in the list, but their packs do not."""
    logits = random_logits(k, 4, 4 * 640 * 8 - 3)
    for row, packs in enumerate([(0, 1, 2, 3), (3,), (1, 3), (0, 2, 3)]):
        chunks = np.arange(640 - chunks_reaching, 640)
        columns = 8 * np.add.outer(640 * np.array(packs), chunks).ravel() + row
        logits[row, columns] = 20 + np.arange(len(columns)) % 7 / 1024
        logits[row, columns[::5] + 1] = np.nan
    params = gs.SamplingParams(top_k=k, top_p=0.999, logprobs=256, logprobs_mode="processed", seed=k)
    target = {"backend": gpu_backend, "plan": "select"}
    assert_same(gs.sample(logits, params, **target), gs.sample(logits, params, **CPU))
    np.testing.assert_array_equal(gs.probs(logits, params, **target), gs.probs(logits, params, **CPU))


@pytest.mark.parametrize("bits", [0x7F800001, 0x7FFFFFFF, 0xFF800001, 0xFFFFFFFF, 0x7F800000, 0xFF800000])
@pytest.mark.parametrize("others", [-1, 1])
def test_one_nan_of_either_sign_is_found_among_scores_of_either_sign(gpu_backend, bits, others):
    logits = others * (1 + np.abs(random_logits(0, 3, VOCAB)))
    logits.view(np.uint32)[[0, 1], [0, VOCAB - 1]] = bits
    result = gs.sample(logits, CHAT, backend=gpu_backend)
    assert result.status.tolist() == [gs.Status.NAN * (bits & 0x7FFFFF != 0)] * 2 + [0]
    assert_same(result, gs.sample(logits, CHAT, **CPU))


def test_auto_sorts_for_many_candidates_unless_memory_is_limited(gpu_backend):
    with Twins({"backend": gpu_backend}, VOCAB, [CHAT.replace(top_k=5000)]) as twins:
        twins.step()
        assert twins.sampler.memory().scratch > 16 * VOCAB
        twins.sampler.memory_limit = 8 * VOCAB
        twins.check()


@pytest.mark.parametrize("offset", [-1e6, -20, -10, -5, 1e6])
def test_the_bound_on_the_candidates_drops_no_survivor(gpu_backend, offset):
    """Scores on the edges of the histogram's bins, and next to them, around zero and far from it."""
    edges = np.float32(offset + 20) - np.arange(1, 1281, dtype=np.float32) / 64
    logits = np.stack(
        [edges, np.nextafter(edges, np.float32(np.inf)), np.nextafter(edges, -np.float32(np.inf))]
    )
    logits[:, 0] = offset + 20
    spread = np.full((3, VOCAB), -np.inf, np.float32)
    spread[:, : 15 * 1280 : 15] = logits
    for k in (2, 63, 64, 65, 255, 320, 640, 1280):
        params = gs.SamplingParams(top_k=k, seed=0)
        expected = gs.filter_logits(spread, params, **CPU)
        np.testing.assert_array_equal(gs.filter_logits(spread, params, backend=gpu_backend), expected)


@pytest.mark.parametrize("biases", [511, 512, 513, 3000])
def test_any_number_of_biases(gpu_backend, biases):
    rng = np.random.default_rng(biases)
    bias = dict(zip(rng.choice(VOCAB, biases, replace=False).tolist(), rng.normal(2, 3, biases), strict=True))
    all_params = [
        params.replace(logit_bias=bias) for params in (CHAT, CHAT.replace(top_k=0, temperature=1.5))
    ]
    with Twins({"backend": gpu_backend}, VOCAB, all_params) as twins:
        for _ in range(4):
            twins.step()


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 0.9), (0, 0.7), (0, 1)])
@pytest.mark.parametrize("biases", [1, 6, 63])
def test_a_row_ignores_the_biased_tokens_of_the_step_before(gpu_backend, top_k, top_p, biases):
    """Their scores, just below its best, still lie in the scratch that it inherits."""
    logits = random_logits(biases, 32, VOCAB)
    logits[:, :100], logits[:, -1] = 0, 9
    with gs.Sampler(VOCAB, backend=gpu_backend) as sampler, gs.Sampler(VOCAB, **CPU) as oracle:
        for bias in (dict.fromkeys(range(100), 8.9), dict.fromkeys(range(biases), 1)):
            all_params = [
                CHAT.replace(top_k=top_k, top_p=top_p, logit_bias=bias, seed=row) for row in range(32)
            ]
            assert_same(*(each.step(logits, add_all(each, all_params)) for each in (sampler, oracle)))


def test_a_tally_that_outgrows_its_threads_and_shrinks_again(gpu_backend):
    all_params = [params.replace(frequency_penalty=-1, penalty_window=None) for params in (CHAT, REMEMBERING)]
    with Twins({"backend": gpu_backend}, VOCAB, all_params, prompt=()) as twins:
        twins.accept(np.tile(np.arange(16_383), (2, 1)))
        for fresh in range(17_000, 17_003):
            twins.step()
            twins.accept([fresh, fresh])
        twins.rewind([16_000, 16_000])
        twins.check()


def test_more_rows_than_multiprocessors(gpu_backend):
    all_params = [(CHAT, REMEMBERING.replace(top_k=200))[row % 2].replace(seed=row) for row in range(300)]
    with Twins({"backend": gpu_backend}, 3001, all_params) as twins:
        twins.step()
        twins.check()


def test_tokens_that_share_slots_in_the_hash_tables(gpu_backend):
    """Random ids collide often, so neighbouring threads probe for different lengths."""
    rng = np.random.default_rng(0)
    tokens = rng.choice(VOCAB, (2, 60))
    prompt = np.stack([np.full(60, 7), tokens[0]], axis=1).ravel()  # DRY marks all that followed a 7
    with Twins(
        {"backend": gpu_backend}, VOCAB, [REMEMBERING.replace(penalty_window=40)] * 2, prompt
    ) as twins:
        for _ in range(12):
            twins.accept(np.append(rng.choice(tokens.ravel(), (2, 8)), [[7], [7]], axis=1))
            twins.step(twins.fresh_logits() / 100, return_probs=True)


@pytest.mark.parametrize("rows", [64, 65])
def test_raw_logprobs_with_and_without_scouts(gpu_backend, rows):
    """Hot draws fall behind the ranks that are gathered ahead, and the flat rows' ties overflow them."""
    logits = random_logits(rows, rows, 3001)
    logits[::5] = logits[::5] > -1
    logits[1::5, 20:] = -np.inf
    all_params = [
        gs.SamplingParams(temperature=(0.3, 50)[row % 2], logprobs=(0, 5, 256)[row % 3], seed=row)
        for row in range(rows)
    ]
    result = gs.sample(logits, all_params, backend=gpu_backend)
    assert_same(result, gs.sample(logits, all_params, **CPU))
    assert result.ranks.min() == 1
    assert result.ranks.max() > 2048


@pytest.mark.parametrize("length", [1, 3, 4, 5, 8191, 8193, 16_383, 16_386, 32_703, 32_706, 32_771])
def test_a_search_covers_its_window_at_any_alignment(gpu_backend, length):
    """Each token that follows a 0 does so once, so a place that is skipped leaves its token unmarked."""
    prompt = np.zeros(length, np.int64)
    prompt[-2::-2] = np.arange(1, length // 2 + 1)
    dry = gs.SamplingParams(dry_multiplier=3, dry_allowed_length=1, seed=0)
    windows = [dry.replace(dry_window=max(length - short, 1)) for short in range(5)]
    bans = [gs.SamplingParams(no_repeat_ngram_size=size, seed=0) for size in (1, 2)]
    with Twins({"backend": gpu_backend}, 16_400, windows + bans, prompt) as twins:
        twins.step(np.zeros((7, 16_400), np.float32), return_probs=True)


@pytest.mark.parametrize("vocab", [1031, 200_003])
def test_greedy_takes_the_first_of_the_best(gpu_backend, vocab):
    """Ties lie in one chunk or in many, and some are equal only once they are read as scores."""
    rng = np.random.default_rng(vocab)
    ties = [(3, 3), (-1e-40, 1e-40), (np.finfo(np.float32).max, np.inf), (-0.0, 0.0)]
    logits, firsts = np.full((8, vocab), -9, np.float32), rng.integers(vocab - 9, size=8)
    for row, first in enumerate(firsts):
        later = rng.integers(first + 1, (first + 9, vocab)[row // 4], vocab // 20)
        logits[row, first], logits[row, later] = ties[row % 4]
    assert (
        gs.sample(logits, gs.SamplingParams(temperature=0), backend=gpu_backend).tolist() == firsts.tolist()
    )
