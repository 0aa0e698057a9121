"""Mirostat's and adaptive-p's values follow a sequence wherever it goes."""

import numpy as np
import pytest
from conftest import require
from support import CHAT, CPU, STEERING, Twins, add_all, assert_same, on_device, random_logits, refused

import gpusample as gs

VOCAB = 40
MIROSTAT, ADAPTIVE = STEERING[:2]


def assert_same_state(twins):
    assert [each.snapshot() for each in twins.sequences] == [each.snapshot() for each in twins.expected]


def verify_likely_drafts(twins):
    logits = 3 * twins.fresh_logits(4)
    twins.verify(logits, logits[:, :-1].argmax(axis=2))


def test_values_outlast_a_growing_history_and_edits_on_the_device(gpu_backend):
    rows = len(STEERING)
    with Twins({"backend": gpu_backend}, VOCAB, STEERING) as twins:
        for count in (100, 300):
            twins.step()
            tokens, counts = np.full((rows, count), 5, np.int32), np.full(rows, count // 2, np.int32)
            twins.sampler.accept(twins.sequences, on_device(gpu_backend, tokens))
            twins.oracle.accept(twins.expected, tokens)
            verify_likely_drafts(twins)
            twins.sampler.rewind(twins.sequences, on_device(gpu_backend, counts))
            twins.oracle.rewind(twins.expected, counts)
        twins.step()
        assert_same_state(twins)


def test_values_outlast_pieces_and_turns_on_the_device(gpu_target):
    prompt = np.random.default_rng(0).integers(0, VOCAB, 3000)
    with Twins(gpu_target, VOCAB, STEERING * 2, prompt) as twins:
        twins.step()
        whole = twins.sampler.memory()
        for limit in (whole.state + whole.scratch // 3, whole.total // 4):
            twins.sampler.memory_limit = limit
            twins.step()
            verify_likely_drafts(twins)
            assert twins.sampler.memory().total <= limit
            assert_same_state(twins)


@pytest.mark.parametrize("in_a_batch", [False, True])
def test_an_update_keeps_the_value_only_within_one_rule(gpu_backend, in_a_batch):
    with Twins({"backend": gpu_backend}, VOCAB, [MIROSTAT]) as twins:
        batch = twins.sampler.batch(1, like=[MIROSTAT, ADAPTIVE, CHAT], max_history=64)
        batch.assign(twins.sequences * in_a_batch)
        for updates, kept in [
            ([MIROSTAT.replace(mirostat_tau=1, stop_token_ids=[999])], True),
            ([CHAT, MIROSTAT], False),
            ([ADAPTIVE], False),
        ]:
            twins.step()
            before = twins.sequences[0].snapshot()["running"]
            for params in updates:
                twins.sequences[0].update(params)
                twins.expected[0].update(params)
            assert twins.sequences[0].snapshot()["running"] == (before if kept else [[0, 0]] * len(before))
            twins.step()
            assert_same_state(twins)


@pytest.mark.gpu
def test_values_follow_the_logits_to_another_backend(monkeypatch):
    require("cuda")
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu")
    with Twins({}, VOCAB, STEERING) as twins:
        for backend in ("cpu", "cuda", "vulkan", "cuda"):
            twins.step(place=lambda logits, backend=backend: on_device(backend, logits))
            assert twins.sampler.device.backend == backend
        assert_same_state(twins)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("mirostat_tau", CHAT.replace(mirostat_tau=3)),
        ("forced_ids", CHAT.replace(forced_ids={0: 1})),
        ("stages", STEERING[4]),
        ("logprob_token_ids", CHAT.replace(logprob_token_ids=[1])),
    ],
)
def test_a_batch_refuses_a_rule_that_it_has_no_launches_for(name, params):
    with gs.Sampler(VOCAB, **CPU) as sampler, refused(name):
        sampler.batch(1, like=CHAT.replace(logprobs=0), max_history=9).assign([sampler.add(params)])


@pytest.mark.vulkan
def test_rows_without_the_rules_launch_none_of_their_code(launched):
    with gs.Sampler(VOCAB, backend="vulkan") as sampler:
        logits = random_logits(0, 1, 3, VOCAB)
        unused = CHAT.replace(
            thinking_start_ids=[1], thinking_end_ids=[2], xtc_protected_ids=[1], mirostat_eta=1
        )
        result = sampler.verify(logits, add_all(sampler, [unused]), [[1, 2]])
        assert [(each.name, each.variant) for each in launched] == [
            ("prepare", "ONLY_FLOAT32"),
            ("bounded", ""),
            ("general", ""),
            ("commit", ""),
        ]
        assert_same(result, sampler.verify(logits, add_all(sampler, [CHAT]), [[1, 2]]))
