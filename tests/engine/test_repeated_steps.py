"""A step like an earlier one reuses its plan. Nothing that differs may slip through."""

import gc
import weakref

import numpy as np
import pytest
from conftest import require
from support import CHAT, MIXED, Twins, assert_same, kompute_tensor, on_device, random_logits, refused

import gpusample as gs
from gpusample.engine.workspace import Workspace

VOCAB = 203


@pytest.fixture
def twins(gpu_backend):
    with Twins({"backend": gpu_backend}, VOCAB) as twins:
        yield twins


@pytest.fixture(params=["host", "device"])
def place(request, gpu_backend):
    return np.asarray if request.param == "host" else lambda values: on_device(gpu_backend, values)


@pytest.mark.long
def test_a_loop_repeats_past_the_growth_of_its_histories(twins, place, monkeypatch):
    plans, cut = [], Workspace.cut
    monkeypatch.setattr(Workspace, "cut", lambda *arguments: plans.append(cut(*arguments)) or plans[-1])
    for _ in range(140):
        twins.step(place=place)
    assert 0 < len(plans) < 10
    twins.check()


CHANGES = {
    "dtype": lambda twins, place: twins.step(twins.fresh_logits().astype(np.float16), place),
    "width": lambda twins, place: twins.step(random_logits(0, len(MIXED), VOCAB + 3), place),
    "accept": lambda twins, place: twins.step(place=place, accept=False),
    "mask": lambda twins, place: twins.step(place=place, mask=np.arange(VOCAB) % 2 == 0),
    "probs": lambda twins, place: twins.step(place=place, return_probs=True),
    "host": lambda twins, place: twins.step(twins.fresh_logits().astype(np.float64)),
    "order": lambda twins, place: (twins.sequences.reverse(), twins.expected.reverse()),
    "update": lambda twins, place: [each[2].update(CHAT) for each in (twins.sequences, twins.expected)],
    "long accept": lambda twins, place: twins.accept(np.ones((len(MIXED), 300), int)),
    "trim": lambda twins, place: twins.sampler.trim(),
    "suspend": lambda twins, place: twins.sampler.suspend(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect(twins, place, change):
    for _ in range(2):
        twins.step(place=place)
        twins.step(place=place)
        CHANGES[change](twins, place)
    twins.check()


def test_bad_input_is_still_refused(twins, place):
    twins.step(place=place)
    with refused("logits"):
        twins.sampler.step(place(twins.fresh_logits()[:, 1:].copy()), twins.sequences)
    twins.step(place=place)
    twins.sequences[0].close()
    with refused("sequences"):
        twins.sampler.step(place(twins.fresh_logits()), twins.sequences)


def test_the_logits_are_not_kept_alive(twins):
    logits = twins.fresh_logits()
    twins.step(logits)
    alive = weakref.ref(logits)
    del logits
    gc.collect()
    assert alive() is None


@pytest.mark.kompute
def test_a_destroyed_tensor_is_refused():
    device = require("vulkan")
    with Twins({"backend": "vulkan"}, VOCAB) as twins:
        logits = twins.fresh_logits()
        view = device.view(kompute_tensor(logits), logits.shape, "float32")
        twins.step(logits, lambda _: view)
        view.tensor.destroy()
        with refused("logits"):
            twins.sampler.step(view, twins.sequences)
        twins.check()


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_views_of_one_shape_at_other_alignments_and_strides(library):
    require("cuda")
    module, host = pytest.importorskip(library), random_logits(0, len(MIXED), 2 * VOCAB + 8)
    device = module.asarray(host) if library == "cupy" else module.from_numpy(host).cuda()
    starts = [slice(start, start + VOCAB) for start in (0, 4, 1, 5, 2)]
    with Twins({"backend": "cuda"}, VOCAB) as twins:
        for columns in [*starts, slice(0, 2 * VOCAB, 2), slice(4, 2 * VOCAB + 4, 2), starts[0]]:
            result = twins.sampler.step(device[:, columns], twins.sequences)
            assert_same(result, twins.oracle.step(host[:, columns], twins.expected))


@pytest.mark.parametrize("rows", [3, 64, 65, 300])
def test_rows_may_come_in_any_order_and_number(gpu_backend, place, rows):
    all_params = [CHAT.replace(repetition_penalty=1.5, seed=seed) for seed in range(rows)]
    with Twins({"backend": gpu_backend}, 40, all_params) as twins:
        for turn, count in enumerate((rows, rows, 2, rows - 1, rows)):
            order, logits = (
                np.random.default_rng(turn).permutation(rows)[:count],
                random_logits(turn, count, 40),
            )
            result = twins.sampler.step(place(logits), [twins.sequences[row] for row in order])
            assert_same(result, twins.oracle.step(logits, [twins.expected[row] for row in order]))


UPDATES = {
    "temperature": ({"temperature": 0.3}, True),
    "seed": ({"seed": 99}, True),
    "penalty": ({"repetition_penalty": 3.0}, True),
    "another route": ({"top_k": 0, "logprobs": 2}, True),
    "window": ({"penalty_window": 2}, False),
    "bias": ({"logit_bias": {3: 9.0}}, False),
    "stop": ({"stop_token_ids": [3, 0]}, False),
}


@pytest.mark.parametrize("update", UPDATES)
def test_an_update_moves_a_history_only_if_its_counts_or_lists_change(gpu_backend, update):
    changes, stays = UPDATES[update]
    params = CHAT.replace(repetition_penalty=1.2, logit_bias={3: 1.0}, stop_token_ids=[3])
    with Twins({"backend": gpu_backend}, VOCAB, [params] * 2) as twins:
        for each in (params.replace(**changes), params):
            twins.step()
            block = twins.sequences[1]._entry.block
            twins.sequences[1].update(each)
            twins.expected[1].update(each)
            twins.step()
            assert (twins.sequences[1]._entry.block is block) == stays
        twins.check()


@pytest.mark.parametrize("logprobs", [None, 3, 256])
@pytest.mark.parametrize("rows", [2, 40])
def test_numpy_gives_the_same_fields_on_the_host(gpu_backend, place, logprobs, rows):
    with Twins({"backend": gpu_backend}, VOCAB, [CHAT.replace(logprobs=logprobs)] * rows) as twins:
        logits, drafts = twins.fresh_logits(2), [[1]] * rows
        for call in (
            lambda sampler, sequences, to: sampler.step(to(logits[:, 0].copy()), sequences),
            lambda sampler, sequences, to: sampler.step(
                to(logits[:, 1].copy()), sequences, return_probs=True
            ),
            lambda sampler, sequences, to: sampler.verify(to(logits), sequences, drafts),
        ):
            result, expected = (
                call(twins.sampler, twins.sequences, place),
                call(twins.oracle, twins.expected, np.array),
            )
            fields = result.numpy()
            assert (type(fields), type(fields.status)) == (type(result), np.ndarray)
            assert fields.tolist() == result.tolist() == expected.tolist()
            assert_same(fields, expected)


def test_a_stateless_call_inherits_nothing_from_the_last(gpu_backend):
    biased = CHAT.replace(logit_bias={3: 9.0}, min_tokens=2, stop_token_ids=[3])
    for turn, params in enumerate([CHAT, CHAT, biased, biased, biased.replace(seed=5), *MIXED, CHAT]):
        logits, position = random_logits(0, 2, VOCAB), [turn % 3, 1]
        assert_same(
            *(gs.sample(logits, params, position=position, backend=each) for each in (gpu_backend, "cpu"))
        )
