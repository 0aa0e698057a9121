"""A tree of drafts, or drafts of unequal length, change no output."""

import numpy as np
import pytest
from support import (
    CHAT,
    MIXED,
    STEERING,
    Twins,
    add_all,
    assert_same,
    histories,
    on_device,
    random_logits,
    refused,
)
from toy_model import ALL_PARAMS, LENGTH, PROMPT, VOCAB, model, plain_records, record_of

import gpusample as gs
from gpusample import Status

PARENTS = np.array([-1, -1, 0, 1, 1, 2, 4, 3])
DEPTHS = np.array([0, 0, 1, 1, 1, 2, 2, 2])


def wanting(*tokens):
    """Logits [1, positions, 40] that all but force these tokens."""
    return np.where(np.arange(40) == np.array([tokens])[..., None], 60, 0).astype(np.float32)


def test_a_tree_gives_plain_decodings_tokens_and_logprobs_under_every_parameter(target):
    plain, rng = plain_records(), np.random.default_rng(0)
    truth = np.array([[record[0] for record in row] + [0] * (LENGTH + 3 - len(row)) for row in plain])
    records, paths = [[] for _ in plain], set()
    with gs.Sampler(VOCAB, **target) as sampler:
        sequences = add_all(sampler, ALL_PARAMS, PROMPT)
        while live := [row for row, done in enumerate(records) if len(done) < min(8, len(plain[row]))]:
            starts = np.array([len(records[row]) for row in live])[:, None]
            right = np.take_along_axis(truth[live], starts + DEPTHS, axis=1)
            drafts = np.where(rng.random(right.shape) < 0.6, right, rng.integers(-1, VOCAB, right.shape))
            last = [records[row][-1][0] if records[row] else PROMPT[-1] for row in live]
            inputs = model(np.column_stack([last, drafts]), starts + np.append(0, DEPTHS + 1))
            members = [sequences[row] for row in live]
            result = sampler.verify(sequences=members, draft_tokens=drafts, parents=PARENTS, **inputs)
            for index, (row, count) in enumerate(zip(live, result.counts.tolist(), strict=True)):
                loops = [0] * (count - 1) + [result.status[index] & Status.LOOP]
                records[row] += [
                    [*record_of(result, (index, j), ALL_PARAMS[row]), loops[j]] for j in range(count)
                ]
                path = result.path[index, : count - 1].tolist()
                assert result.path[index, count - 1 :].tolist() == [-1] * (len(PARENTS) - len(path))
                assert drafts[index, path].tolist() == result.tokens[index, : count - 1].tolist()
                assert PARENTS[path].tolist() == [-1, *path][:-1]
                going_on = [-1, *path][-1] == PARENTS
                assert result.status[index] or result.tokens[index, count - 1] not in drafts[index, going_on]
                paths.add(tuple(path))
        pushed = histories(sequences)
    for params, got, wanted, tokens in zip(ALL_PARAMS, records, plain, pushed, strict=True):
        assert got == wanted[: len(got)], params
        assert tokens == [record[0] for record in got], params
    assert paths == {(), (0,), (1,), (0, 2), (1, 3), (1, 4), (0, 2, 5), (1, 4, 6), (1, 3, 7)}


def test_a_chain_of_parents_is_a_plain_draft_at_the_longest(target):
    tokens = np.arange(65) % 40
    with gs.Sampler(40, **target) as sampler:
        sequence = sampler.add(CHAT.replace(repetition_penalty=1.1))
        result = sampler.verify(wanting(*tokens), [sequence], tokens[None, :-1], parents=np.arange(-1, 63))
        assert result.tolist() == [tokens.tolist()]
        assert result.path.tolist() == [list(range(64))]


def test_of_equal_siblings_the_first_is_walked(target):
    with gs.Sampler(40, **target) as sampler:
        result = sampler.verify(wanting(5, 1, 2, 3), [sampler.add(CHAT)], [[4, 5, 5]], parents=[-1, -1, -1])
        assert (result.tolist(), result.path.tolist()) == ([[5, 2]], [[1, -1, -1]])


@pytest.mark.parametrize("parent", [1, 2, -2, 2**32 - 1, 2**32, -(2**63), 2**63 - 1])
def test_a_bad_parent_is_refused_on_the_host_and_ends_its_branch_on_the_device(gpu_backend, parent):
    logits, drafts, parents = wanting(5, 6, 7, 8), np.array([[5, 6, 7]]), np.array([[-1, parent, 1]])
    with gs.Sampler(40, backend=gpu_backend) as sampler:
        sequence = sampler.add(CHAT)
        with refused("parents") as caught:
            sampler.verify(logits, [sequence], drafts, parents=parents)
        assert "parents[0][1]" in str(caught.value)
        result = sampler.verify(logits, [sequence], drafts, parents=on_device(gpu_backend, parents))
        assert (result.tolist(), result.numpy().path.tolist()) == ([[5, 6]], [[0, -1, -1]])
        assert sequence.tokens == [5, 6]


def test_trees_within_a_memory_limit(gpu_target):
    with Twins(gpu_target, 2000, STEERING + MIXED, prompt=[1, 2, 3] * 300) as twins:
        for limit in (2_000_000, 400_000 if gpu_target["plan"] == "select" else 650_000):  # pieces, pages
            twins.sampler.memory_limit = limit
            logits = twins.fresh_logits(len(PARENTS) + 1)
            logits[..., :2] += 12
            drafts = np.tile([0, 1, 1, 0, 1, 0, 1, 1], (len(logits), 1))
            assert twins.verify(logits, drafts, parents=PARENTS, return_kept=True).counts.max() > 2
            assert twins.sampler.memory().total <= limit
        assert [each.snapshot() for each in twins.sequences] == [each.snapshot() for each in twins.expected]


def test_lists_of_unequal_length_are_padded(target):
    logits = np.concatenate([wanting(5, 6, 7, 8)] * 3)
    with Twins(target, 40, [CHAT] * 3) as twins:
        result = twins.sampler.verify(logits, twins.sequences, [[5], (), np.array([5, 6, 7])])
        assert result.tolist() == [[5, 6], [5], [5, 6, 7, 8]]
        assert result.path is None
        assert_same(result, twins.oracle.verify(logits, twins.expected, [[5, -1, -1], [-1] * 3, [5, 6, 7]]))
        result = twins.verify(logits, [[9, 5], [], [5, 6, 7]], parents=[[-1, -1], [], [-1, 0, 0]])
        assert result.tolist() == [[5, 7], [5], [5, 6, 7]]


@pytest.mark.parametrize("drafts", [[[5], [5, 6]], [[5, 9], [5, 6]]])
def test_a_list_of_device_arrays_of_any_lengths(drafts):
    torch = pytest.importorskip("torch")

    class AsOnCuda(torch.Tensor):
        def __array__(self, *_, **__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

    with gs.Sampler(40, backend="cpu") as sampler:
        rows, logits = [torch.tensor(row).as_subclass(AsOnCuda) for row in drafts], [wanting(5, 6, 7)[0]] * 2
        assert sampler.verify(logits, add_all(sampler, [CHAT] * 2), rows).tolist() == [[5, 6], [5, 6, 7]]


def test_a_tree_of_no_drafts_is_a_step(target):
    with Twins(target, 40, [CHAT]) as twins:
        result = twins.verify(wanting(5), [[]], parents=[[]])
        assert (result.tolist(), result.path.shape) == ([[5]], (1, 0))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("parents", {"parents": [-1]}),
        ("parents", {"parents": [[-1, 0], [-1]]}),
        ("parents", {"parents": [[-1, 0]] * 3}),
        ("parents", {"parents": [-1.0, 0.0]}),
        ("parents", {"parents": [-1, 0], "draft_probs": np.ones((2, 2, 40), np.float32)}),
        ("method", {"method": "block"}),
        ("method", {"method": "tree", "draft_probs": np.ones((2, 2, 40), np.float32)}),
        ("return_kept", {"return_kept": "no"}),
        ("draft_tokens", {"draft_tokens": [[1, 2], 3]}),
        ("draft_tokens", {"draft_tokens": [[1, 2], [0.5]]}),
        ("draft_tokens", {"draft_tokens": [[1], range(10**12)]}),
    ],
)
def test_bad_arguments_are_refused_and_change_nothing(name, options):
    with gs.Sampler(40, backend="cpu") as sampler:
        sequences = add_all(sampler, [CHAT] * 2)
        with refused(name):
            sampler.verify(random_logits(0, 2, 3, 40), sequences, **{"draft_tokens": [[1, 2]] * 2} | options)
        assert histories(sequences) == [[], []]
