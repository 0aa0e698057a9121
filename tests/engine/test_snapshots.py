"""A sequence survives as JSON: on any backend, in any process, in any later release."""

import json

import numpy as np
from conftest import DATA
from support import CHAT, CPU, MIXED, REMEMBERING, Twins, histories, random_logits, refused, run_isolated

import gpusample as gs

VERSION_1 = json.loads((DATA.parent / "release" / "data" / "snapshot_v1.json").read_text())


def through_json(sequence):
    return json.loads(json.dumps(sequence.snapshot(), allow_nan=False))


def test_snapshots_move_between_backends(target):
    all_params = [*MIXED, REMEMBERING.replace(seed=2**64 - 1, logit_bias={1: -np.inf}, stop_token_ids=[3])]
    with Twins(target, 40, all_params) as twins:
        for _ in range(5):
            twins.step()
        twins.accept([3] * len(all_params))
        ours, theirs = (list(map(through_json, each)) for each in (twins.sequences, twins.expected))
        assert ours == theirs
        originals, twins.sequences = twins.sequences, list(map(twins.sampler.restore, theirs))
        assert [sequence.params for sequence in twins.sequences] == all_params
        twins.check()
        twins.rewind([6] * len(all_params))
        twins.check()
        assert histories(originals) == [snapshot["tokens"] for snapshot in ours]


def print_what_follows(snapshot):
    with gs.Sampler(40, **CPU) as sampler:
        sequence = sampler.restore(snapshot)
        print([sampler.step(row, [sequence]).tolist()[0] for row in random_logits(0, 20, 40)])


def test_a_seed_that_the_library_picked_goes_on_in_another_process(backend):
    with gs.Sampler(40, backend=backend) as sampler:
        sequence = sampler.add(REMEMBERING.replace(seed=None), [1, 2], tokens=[3])
        sampler.step(random_logits(1, 40), [sequence])
        snapshot = through_json(sequence)
        drawn = [sampler.step(row, [sequence]).tolist()[0] for row in random_logits(0, 20, 40)]
    assert json.loads(run_isolated(print_what_follows, snapshot)) == drawn


def damaged_snapshots():
    good = VERSION_1["snapshot"]
    yield from (None, [], json.dumps(good), {})
    for key in good:
        yield {name: value for name, value in good.items() if name != key}
        yield from (good | {key: value} for value in (None, "text", -1, 1.5, [[1]], {"a": 1}))
    yield good | {"tokens": good["tokens"][:-1]}
    yield good | {"prompt": [*good["prompt"][:-1], good["prompt"][-1] + 1]}
    yield good | {"seed": "12"}
    yield good | {"params": good["params"] | {"temperature": 0.25}}
    yield good | {"params": good["params"] | {"mirostat": 2}}


def test_a_damaged_or_newer_snapshot_is_refused_by_name():
    with gs.Sampler(len(VERSION_1["logits"]), **CPU) as sampler:
        for snapshot in damaged_snapshots():
            with refused("snapshot"):
                sampler.restore(snapshot)
        with refused("snapshot") as caught:
            sampler.restore(VERSION_1["snapshot"] | {"version": 1000})
        caught.match("version 1000")


def test_a_snapshot_that_does_not_fit_the_vocabulary_is_refused():
    snapshot = gs.Sampler(40, **CPU).add(CHAT.replace(logit_bias={39: 1})).snapshot()
    with refused("logit_bias"):
        gs.Sampler(39, **CPU).restore(snapshot)
