"""Ranks that disagree, fail alone or die: an error on every rank, and no state changed."""

import os
import time
from datetime import timedelta
from functools import partial
from unittest import mock

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from sharding import own_columns  # noqa: E402

import gpusample as gs  # noqa: E402
from benchmarks.processes import DIED, on_ranks  # noqa: E402
from gpusample.integrations.distributed import ShardedSampler  # noqa: E402
from gpusample.parity.scenarios import LIKELY, PROMPT, WIDTH, likely_logits  # noqa: E402

P = gs.SamplingParams
PARAMS = [
    P(top_k=5, mirostat_tau=2, frequency_penalty=3, seed=1),
    P(repetition_penalty=9, seed=2),
    P(top_k=2, stop_token_ids=LIKELY, seed=3),
]


class Scene:
    """A sharded sampler and a whole one, with the same sequences."""

    def __init__(self, group=None):
        self.sampler = ShardedSampler(WIDTH, group=group, backend="cpu")
        self.whole, self.steps = gs.Sampler(WIDTH, backend="cpu"), 0
        self.sequences = [self.sampler.add(each, PROMPT) for each in PARAMS]
        self.copies = [self.whole.add(each, PROMPT) for each in PARAMS]
        self.logits = torch.from_numpy(likely_logits(0, 3))[:, own_columns(WIDTH)]
        self.step_both()

    def step(self, logits=None, sequences=None, **options):
        return self.sampler.step(
            self.logits if logits is None else logits, sequences or self.sequences, **options
        )

    def step_both(self):
        self.steps += 1
        logits = likely_logits(self.steps, 3)
        tokens = self.step(logits[:, own_columns(WIDTH)]).tolist()
        assert tokens == self.whole.step(logits, self.copies).tolist()
        self.check_state()

    def check_state(self):
        assert [each.snapshot() for each in self.sequences] == [each.snapshot() for each in self.copies]
        assert [each._scout.tokens for each in self.sequences] == [each.tokens for each in self.copies]


def closed_on(scene, odd):
    sequence = scene.sampler.add(P())
    if odd:
        sequence.close()
    scene.step(scene.logits[:1], [sequence])


def other_sampler(scene, odd):
    other = ShardedSampler(WIDTH)
    (other if odd else scene.sampler).add(P())


def out_of_memory(method, number, call, scene, odd):
    """The rank's own `Sampler` fails at its `number`-th call of `method`."""
    real = getattr(scene.sampler._sampler, method)
    effects = [mock.DEFAULT] * (number - 1) + [gs.MemoryLimitError("no room")] if odd else None
    with mock.patch.object(scene.sampler._sampler, method, wraps=real, side_effect=effects):
        call(scene)


def mask_of(scene, width=None):
    return torch.ones(width or scene.logits.shape[1], dtype=torch.bool)


# What each rank does, with `odd` true on one; the error's `name`; and a part of its message.
FAULTS = {
    "vocab_size": (lambda s, odd: ShardedSampler(WIDTH + odd), "vocab_size", "1301, and rank 1 has 1302"),
    "bad backend": (lambda s, odd: ShardedSampler(9, backend="tpu" if odd else "cpu"), "backend", "tpu"),
    "params": (lambda s, odd: s.sampler.add(P(top_k=5 + odd)), "top_k", "rank 0 has 5, and rank 1 has 6"),
    "seed": (lambda s, odd: s.sampler.add(P(seed=4 if odd else None)), "seed", "disagree"),
    "long prompt": (lambda s, odd: s.sampler.add(P(), [7] * 999 + [int(odd)]), "prompt", "disagree"),
    "prompt or tokens": (
        lambda s, odd: s.sampler.add(P(), [1] * odd, tokens=[1] * (not odd)),
        "prompt",
        "[1]",
    ),
    "bad prompt": (lambda s, odd: s.sampler.add(P(), [-5 * odd]), "prompt", "not -5"),
    "no params": (lambda s, odd: s.sampler.add({} if odd else P()), "params", "not dict"),
    "snapshot": (lambda s, odd: s.sampler.restore(s.copies[odd].snapshot()), "snapshot", "disagree"),
    "call": (lambda s, odd: s.sampler.add(P()) if odd else s.step(), "call", '"step", and rank 1 has "add"'),
    "sampler": (other_sampler, "sampler", "disagree"),
    "order": (lambda s, odd: s.step(sequences=s.sequences[:: 1 - 2 * odd]), "sequences", "disagree"),
    "fewer rows": (lambda s, odd: s.step(s.logits[odd:], s.sequences[odd:]), "sequences", "disagree"),
    "closed": (closed_on, "sequences", "is closed"),
    "twice": (
        lambda s, odd: s.step(s.logits[:2], [s.sequences[0], s.sequences[not odd]]),
        "sequences",
        "twice",
    ),
    "unsharded": (lambda s, odd: s.step(sequences=s.copies if odd else None), "sequences", "is Sequence"),
    "bad shape": (lambda s, odd: s.step(s.logits[odd:]), "logits", "does not fit"),
    "no logits": (lambda s, odd: s.step("text" if odd else None), "logits", "must be an array"),
    "narrow": (lambda s, odd: s.step(s.logits[:, odd:]), "logits", "does not add up"),
    "wide": (lambda s, odd: s.step(torch.zeros(3, s.logits.shape[1] + odd)), "logits", "does not add up"),
    "whole rows": (lambda s, odd: s.step(torch.zeros(3, WIDTH)), "logits", "does not add up"),
    "type": (lambda s, odd: s.step(s.logits.half() if odd else None), "logits", "float16"),
    "one mask": (lambda s, odd: s.step(mask=mask_of(s) if odd else None), "mask", "disagree"),
    "whole mask": (lambda s, odd: s.step(mask=mask_of(s, WIDTH * odd)), "mask", "only this rank's"),
    "whole words": (lambda s, odd: s.step(mask=np.ones(41, np.int32) if odd else None), "mask", "only this"),
    "switch": (lambda s, odd: s.step(accept=odd), "accept", "disagree"),
    "update": (lambda s, odd: s.sequences[0].update(P(min_p=odd / 2)), "min_p", "disagree"),
    "whose update": (lambda s, odd: s.sequences[odd].update(P()), "sequence", "disagree"),
    "fork": (lambda s, odd: s.sequences[0].fork(int(odd)), "seed", "disagree"),
    "accept": (lambda s, odd: s.sampler.accept(s.sequences, [1, 2, 3 + odd]), "tokens", "disagree"),
    "rewind": (lambda s, odd: s.sampler.rewind(s.sequences, int(odd)), "counts", "disagree"),
    "bad rewind": (lambda s, odd: s.sampler.rewind(s.sequences, 999 * odd), "counts", "999"),
    "in the race": (partial(out_of_memory, "step", 1, Scene.step), None, "no room"),
    "in the draw": (partial(out_of_memory, "step", 2, Scene.step), None, "no room"),
    "after the draw": (partial(out_of_memory, "accept", 1, Scene.step), None, "no room"),
    "in accept": (
        partial(out_of_memory, "accept", 1, lambda s: s.sampler.accept(s.sequences, [[1, 2]] * 3)),
        None,
        "no room",
    ),
}


def error_of(call, *arguments):
    try:
        call(*arguments)
    except gs.GpuSampleError as error:
        return error
    return None


def all_faults():
    scene, errors = Scene(), {}
    for name, (fault, *_) in FAULTS.items():
        errors[name] = error_of(fault, scene, dist.get_rank() == 1)
        scene.check_state()
        scene.step_both()
    for holder, name in (
        (scene.sampler, "verify"),
        (scene.sampler, "batch"),
        (scene.sequences[0], "explain"),
    ):
        with pytest.raises(AttributeError, match=f"does not offer {name}"):
            getattr(holder, name)
    return errors


def test_a_fault_of_one_rank_is_an_error_on_all_and_changes_nothing():
    for rank, errors in enumerate(on_ranks(3, all_faults)):
        for fault, (_, name, words) in FAULTS.items():
            assert words in str(errors[fault]), (rank, fault, errors[fault])
            assert getattr(errors[fault], "name", None) == name, (rank, fault)


def losing_a_rank(dies, collective):
    """Rank 1 goes at a step's `collective`-th exchange."""
    scene = Scene()
    if not dies:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    if dist.get_rank() == 1:
        real, left = dist.all_gather, iter(range(collective, -1, -1))

        def leave(*arguments):
            if next(left) == 0:
                time.sleep(0 if dies else 5)
                os._exit(0)
            real(*arguments)

        dist.all_gather = leave
    errors = [error_of(scene.step), error_of(scene.sampler.add, P())]
    scene.check_state()
    return errors


@pytest.mark.parametrize(
    ("dies", "collective"), [(True, 1), (True, 4), pytest.param(False, 0, marks=pytest.mark.long)]
)
def test_a_lost_rank_is_an_error_and_changes_nothing(dies, collective):
    (first, later), lost = on_ranks(2, losing_a_rank, dies, collective)
    assert lost == DIED
    assert type(first) is type(later) is gs.DeviceError
    assert "another rank has died" in str(first)
    assert dies or "Timed out" in str(first)
    assert "restore snapshots in a new group" in str(later)


def test_it_needs_a_group():
    with pytest.raises(gs.ParameterError, match="init_process_group"):
        ShardedSampler(10)
