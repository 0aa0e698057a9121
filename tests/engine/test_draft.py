"""The n-gram drafter."""

import numpy as np
import pytest
from support import CHAT, random_logits, refused

import gpusample as gs


def looked_up(history, count, min_match):
    for length in range(min(256, len(history) - 1), min_match - 1, -1):
        for end in range(len(history) - 1, length - 1, -1):
            if history[end - length : end] == history[-length:]:
                return (history[end : end + count] + [-1] * count)[:count]
    return [-1] * count


def test_the_longest_suffix_wins_and_then_the_latest(backend):
    with gs.Sampler(10, backend=backend) as sampler:
        prompts = [1, 2, 3, 4, 9, 2, 3, 5, 1, 2, 3], [2, 3, 4, 2, 3, 5, 6, 2, 3], [7, 8, 7], []
        sequences = [sampler.add(CHAT, prompt) for prompt in prompts]
        assert sampler.draft(sequences, 5).tolist() == [[4, 9, 2, 3, 5], [5, 6, 2, 3, -1], [-1] * 5, [-1] * 5]
        assert sampler.draft(sequences[2:], 3, min_match=1).tolist() == [[8, 7, -1], [-1] * 3]
        assert sampler.draft(sequences, 0).shape == (4, 0)
        assert sampler.draft([], 3).shape == (0, 3)


@pytest.mark.parametrize("limit", [None, 16_000])
def test_it_follows_the_history_on_the_device(backend, limit):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(0, kinds, size).tolist() for kinds in (1, 2, 3, 6) for size in (1, 30, 1100)]
    with gs.Sampler(3, backend=backend, memory_limit=limit) as sampler:
        sequences = [sampler.add(CHAT.replace(seed=seed), prompt) for seed, prompt in enumerate(prompts)]
        for step, (count, min_match) in enumerate([(1, 1), (6, 2), (64, 4), (3, 256)]):
            sampler.step(random_logits(step, len(prompts), 3), sequences)
            drafts = sampler.draft(sequences, count, min_match=min_match)
            whole = [prompt + each.tokens for prompt, each in zip(prompts, sequences, strict=True)]
            assert drafts.dtype == np.int32
            assert drafts.tolist() == [looked_up(history, count, min_match) for history in whole]


def test_a_batch_with_an_idle_row_and_the_kind_of_the_latest_logits(backend):
    torch = pytest.importorskip("torch")
    with gs.Sampler(10, backend=backend) as sampler:
        batch, sequence = sampler.batch(2, like=CHAT, max_history=16), sampler.add(CHAT, [1, 2, 3, 1])
        batch.assign([None, sequence])
        sampler.step(torch.eye(10)[[0, 2]] * 60, batch)
        sampler.batch(1, like=CHAT, max_history=16).close()
        assert torch.equal(sampler.draft(batch, 2), torch.tensor([[-1, -1], [3, 1]], dtype=torch.int32))


@pytest.mark.parametrize(
    ("name", "value"), [("count", 65), ("count", -1), ("min_match", 0), ("min_match", 257)]
)
def test_bad_sizes_are_refused(name, value):
    with gs.Sampler(10, backend="cpu") as sampler, refused(name):
        sampler.draft([sampler.add(CHAT)], **{"count": 4, name: value})
