"""`ShardedSampler` on real processes gives every rank the bits of one `Sampler`."""

import re
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from sharding import Splitting, answers, own_columns  # noqa: E402

import gpusample as gs  # noqa: E402
from benchmarks import distributed as benchmark  # noqa: E402
from benchmarks.processes import on_ranks  # noqa: E402
from gpusample.integrations.distributed import ShardedSampler  # noqa: E402
from gpusample.parity import CASES, histories, inputs, near_ties, steering  # noqa: E402
from gpusample.parity.scenarios import LIKELY, PROMPT, WIDTH, A, C, D, F, likely_logits  # noqa: E402
from gpusample.parity.trial import seeded  # noqa: E402
from gpusample.rules import noise  # noqa: E402

ROOT = Path(__file__).parents[2]
P = gs.SamplingParams
FIRST_CUTS = [{"top_k": 3, "top_p": 0.95}, {"temperature": 0}, {"temperature": 1.2}]
RULES = [
    *(rule for module in (histories, steering) for rules in module.RULES.values() for rule in rules),
    {"guidance_scale": 2.5, "round_bf16": True},
    {"top_h": 0.9},
]


def every_rule(trial):
    """The parity cases' rules under the cuts that exchange only candidates, with masks and NaNs."""
    sampler = trial.sampler(WIDTH)
    sequences = [
        sampler.add(each, PROMPT) for each in seeded(cut | rule for rule in RULES for cut in FIRST_CUTS)
    ]
    shape = len(sequences), WIDTH
    for key in range(500, 504):
        logits, unconditional = likely_logits(key, len(sequences)), likely_logits(key + 50, len(sequences))
        logits[inputs.integers(key, shape, 2000) == 0] = np.nan
        masks = {"mask": inputs.integers(key + 9, shape, 3) > 0} if key % 2 else {}
        trial.step(sampler, logits, sequences, unconditional=unconditional, **masks)
    trial.histories(sequences)


def ties(trial):
    """At the k-th place and at the first: a few on either side of each boundary, and whole rows of them."""
    few = inputs.bell(510, 1, WIDTH, 1)
    few[0, [0, 1, 30, 31, 32, 33, 519, 520, 649, 650, 699, 700, 923, 924, 1300]] = 7
    behind_two = few.copy()
    behind_two[0, [5, 1200]] = 7.5
    logits = np.vstack([few, behind_two, inputs.levels(511, 2, WIDTH, 40), np.zeros((1, WIDTH), np.float32)])
    for params in seeded([{"top_k": 1}, {"top_k": 2}, {"top_k": 3, "top_p": 0.6}, {"top_h": 0.8}, {}]):
        trial.every_way(inputs.as_type(logits, "bfloat16"), [params] * len(logits), position=np.arange(5))


def lone_shards(trial):
    """What a shard would get wrong if it took itself for the whole row, or knew nothing of a rule."""
    logits = likely_logits(520, 5)
    logits[2, 5] = logits[3, F] = np.nan
    logits[0, F] = 9
    mask = np.zeros((5, WIDTH), bool)
    for row, allowed in enumerate([[3, F], [A, F], LIKELY, [A, D], [A, 5]]):
        mask[row, allowed] = True
    rules = {"stop_token_ids": [A, F], "min_tokens": 4}, {"forced_ids": {0: 5}}, {"forced_ids": {0: F}}
    params = seeded(cut | rule for cut in FIRST_CUTS for rule in rules for _ in logits)
    copies = len(params) // len(logits), 1
    trial.every_way(np.tile(logits, copies), params, mask=np.tile(mask, copies))


def close_race(trial):
    """Two tokens of the last shard are a float from a tie, and rounding against the best decides."""
    params = P(seed=near_ties.SEED)
    for position in range(4):
        luck = noise.gumbel(noise.noise_bits(np.arange(WIDTH), params.seed, position, noise.Stream.DRAW))
        second, luckiest = 1000 + np.argsort(luck[1000:])[-2:]
        row = np.full((1, WIDTH), -np.inf, np.float32)
        row[0, luckiest], row[0, luck[:32].argmin()] = 0.1 + position / 37, 4.3
        rows = near_ties._around_win(row, int(second), params, position)
        trial.sample(rows, [params] * len(rows), position=position)


def chat(trial):
    """It needs few kernels, each of which software Vulkan takes long to compile."""
    sampler = trial.sampler(WIDTH)
    sequences = [sampler.add(each, PROMPT) for each in seeded(FIRST_CUTS[:2], repetition_penalty=1.5)]
    for key in range(3):
        trial.step(sampler, likely_logits(key, 2), sequences)


OWN = {each.__name__: each for each in (every_rule, ties, lone_shards, close_race, chat)}
MODULES = [
    "known",
    "filters",
    "scores",
    "shapes",
    "histories",
    "near_ties",
    "variants",
    "steering",
    "own_stages",
]
# Left out: what is not offered, and positions beyond a history's limit.
PARITY = [name for name in CASES if not re.search("verify|batch|seeds-and-positions", name)]


def answers_to(names, *target):
    """Cases go to the ranks by name, since some cannot be pickled."""
    return answers({name: OWN.get(name) or CASES[name] for name in names}, *target)


def check(count, names, *target):
    first, *others = on_ranks(count, answers_to, names, *target)
    assert all(first.values())
    assert others == [first] * (count - 1)


def test_ties_near_ties_and_what_a_shard_cannot_know():
    check(3, ["ties", "lone_shards", "close_race"])


@pytest.mark.long
def test_every_rule():
    check(3, ["every_rule"])


def test_four_ranks_some_with_no_column():
    check(4, ["known/3-tokens"])


@pytest.mark.long
def test_edits_and_masks():
    names = "vocab-start", "accept-rewind-fork", "stopping"
    edits = [*(f"histories/{name}" for name in names), "steering/update-restore-suspend"]
    check(2, [*edits, "scores/word-masks"])


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("module", MODULES)
def test_parity_cases(module, count):
    check(count, [name for name in PARITY if name.startswith(f"{module}/")])


@pytest.mark.vulkan
@pytest.mark.parametrize(
    "cases",
    [pytest.param(["chat"], marks=pytest.mark.long), pytest.param(list(OWN), marks=pytest.mark.slow)],
    ids=["chat", "every-rule"],
)
def test_on_vulkan(cases):
    check(2, cases, "vulkan")


@pytest.mark.cuda
@pytest.mark.gpu
def test_two_processes_on_one_card():
    check(2, [*OWN, "scores/word-masks", "histories/accept-rewind-fork"], "cuda", "cuda:0")


def unseeded():
    logits = inputs.bell(530, 3, WIDTH)
    with ShardedSampler(WIDTH, backend="cpu") as sampler, gs.Sampler(WIDTH, backend="cpu") as whole:
        sequences = [sampler.add(P(top_k=99)), sampler.add(P(top_k=99))]
        sequences.append(sequences[0].fork())
        seeds = [each.seed for each in sequences]
        sequences[1].update(P())
        assert [(each.params.seed, each.seed) for each in sequences] == [(None, seed) for seed in seeds]
        copies = [whole.restore(each.snapshot()) for each in sequences]
        shard = logits[:, own_columns(WIDTH)]
        assert np.array_equal(sampler.probs(shard, sequences), whole.probs(logits, copies))
        kept = sampler.step(shard, sequences, accept=False, return_kept=True).kept
        assert np.array_equal(kept, whole.step(logits, copies, accept=False, return_kept=True).kept)
        tokens = sampler.step(shard, sequences).tokens
        assert isinstance(tokens, np.ndarray)
        assert tokens.tolist() == whole.step(logits, copies).tolist()
        assert sampler.step(shard[:0], []).tolist() == []
    return [*seeds, ShardedSampler(WIDTH).add(P()).seed]


def test_unseeded_sequences_get_one_fresh_seed_on_all_ranks():
    first, second = on_ranks(2, unseeded)
    assert first == second
    assert len(set(first)) == 4


def in_a_subgroup():
    """Ranks 1 and 2, with a padded head and then with other widths."""
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(gs.ParameterError, match="this rank belongs to"):
            ShardedSampler(10, group=group)
        return None
    logits = torch.tensor([0, 0, 0, 1, 0, 0, 0, 0, 2, 0, 9, torch.nan], requires_grad=True)
    sampler, rank = ShardedSampler(10, group=group, backend="cpu"), dist.get_rank(group)
    sequence = sampler.add(P(temperature=0, no_repeat_ngram_size=1))
    results = [
        sampler.step(shards[rank], [sequence]) for shards in (logits.chunk(2), logits[:10].split([3, 7]))
    ]
    return [(each.tolist(), each.status.tolist()) for each in results]


def test_a_subgroup_padding_and_new_widths():
    assert on_ranks(3, in_a_subgroup) == [None, *[[([8], [0]), ([3], [0])]] * 2]


def bytes_by_rule():
    """For each rule that needs no logprobs, the most bytes a row under any of the first cuts."""
    found, size = {}, 50_000
    logits = inputs.peaked(540, 1, size)
    sampler = Splitting(size, "cpu", backend="cpu")
    given = {"mask": inputs.integers(541, size, 2) > 0, "unconditional": inputs.bell(542, 1, size)}
    sampler.step(logits, [sampler.add(P())])
    for cut in FIRST_CUTS:
        for rule in (
            {"repetition_penalty": 1.2, "dry_multiplier": 1, "no_repeat_ngram_size": 2, "logit_bias": {C: 3}},
            {"guidance_scale": 2, "stop_token_ids": [A], "min_tokens": 3, "forced_ids": {5: C}},
            {"top_k": 3, "mirostat_tau": 2, "logprobs": 2, "logprobs_mode": "processed"},
        ):
            step = partial(sampler.step, logits, [sampler.add(P(**cut | rule), PROMPT)], **given)
            found[str(cut | rule)] = benchmark.traffic_of(step, 1).collectives
    return found, benchmark.measure(["Chat"], "bfloat16", 1)


def test_only_candidates_are_exchanged():
    for by_rule, measured in on_ranks(4, bytes_by_rule):
        assert all(0 < count < 1000 for count in by_rule.values()), by_rule
        gathered, chat = measured["Gathering the logits"], measured["Chat"]
        assert gathered.collectives == 2 * benchmark.VOCABULARY
        assert gathered.collectives >= 50 * chat.collectives
        assert gathered.sockets >= 50 * chat.sockets


def example_in_the_docs():
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/distributed.md").read_text(), re.DOTALL)
    printed = []
    names = {"print": printed.append}
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        exec(source, names)
    whole = gs.sample(names["hidden"] @ names["head"].T, names["sequence"].params)
    return printed == [whole.tolist()]


def test_the_example_in_the_docs():
    assert on_ranks(2, example_in_the_docs) == [True, True]
