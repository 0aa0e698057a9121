"""What is closed or dropped costs nothing afterwards, and what a call repeats does not pile up."""

import gc
import sys
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from support import CHAT, CPU, REMEMBERING, Twins, add_all, random_logits

import gpusample as gs


def peek(sampler, sequences, logits):
    sampler.step(logits, sequences, accept=False)


def probs(sampler, sequences, logits):
    sampler.probs(logits, sequences)


def fail_drafts_and_rewind(sampler, sequences, logits):
    sampler.verify(np.tile(logits, (1, 2, 1)), sequences, [[-1]])
    sampler.rewind(sequences, 1)


def draw_nothing(sampler, sequences, logits):
    sampler.step(logits, sequences, mask=np.zeros(4096, bool))


@pytest.mark.parametrize("limit", [None, 105_000])
@pytest.mark.parametrize("call", [peek, probs, fail_drafts_and_rewind, draw_nothing])
def test_calls_that_add_no_token_need_constant_memory(gpu_backend, call, limit):
    logits = random_logits(0, 1, 4096)
    with gs.Sampler(4096, backend=gpu_backend, memory_limit=limit) as sampler:
        sequences = [sampler.add(CHAT.replace(repetition_penalty=1.1), range(1000))]
        call(sampler, sequences, logits)
        before = sampler.memory().state
        for _ in range(60):
            call(sampler, sequences, logits)
        assert (sampler.memory().state, sequences[0].position) == (before, 0)


def test_a_dropped_batch_lets_its_members_go(backend):
    with Twins({"backend": backend}, 40, [CHAT] * 2) as twins:
        twins.sampler.batch(2, like=CHAT, max_history=6).assign(twins.sequences)
        twins.sampler.suspend()
        assert twins.sampler.memory().total == 0
        for _ in range(3):  # past the batch's max_history
            twins.check()
        twins.sampler.batch(2, like=CHAT, max_history=64).assign(twins.sequences)


@pytest.mark.parametrize(
    "change",
    [gs.Sequence.close, lambda member: member.update(CHAT.replace(top_k=9))],
    ids=["close", "update"],
)
def test_changing_a_member_takes_the_same_work_in_a_batch_of_any_size(backend, change):
    def lines_run(rows):
        with (
            gs.Sampler(40, backend=backend) as sampler,
            sampler.batch(rows, like=CHAT, max_history=8) as batch,
        ):
            members = add_all(sampler, [CHAT] * rows)
            batch.assign(members)
            change(members[0])
            lines = []
            sys.settrace(trace := lambda frame, *_: lines.append(frame) or trace)
            try:
                change(members[rows // 2])
            finally:
                sys.settrace(None)
            return len(lines)

    assert lines_run(2560) < 1.5 * lines_run(8)


def test_closed_requests_leave_none_of_their_parameters_behind(backend):
    logits = random_logits(0, 1, 4096)

    def serve(sampler, seed):
        params = REMEMBERING.replace(
            seed=seed, logit_bias=dict.fromkeys(range(2000), 0.5), bad_words_ids=[[seed, 1]] * 500
        )
        with sampler.add(params) as sequence:
            sampler.step(logits, [sequence]).tolist()
            sampler.step(logits, [sequence]).tolist()
        gs.sample(logits, params, backend=backend).tolist()
        return weakref.ref(params)

    with gs.Sampler(4096, backend=backend) as sampler:
        serve(sampler, 0)
        tracemalloc.start()
        try:
            served = [serve(sampler, seed) for seed in range(1, 6)]
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
    assert [params() for params in served] == [None] * 5
    assert held < 100_000  # one request's parameters take three times as much


def test_an_add_that_waits_for_a_close_is_refused():
    sampler, outcome = gs.Sampler(40, **CPU), []

    def add():
        try:
            outcome.append(sampler.add(CHAT))
        except gs.GpuSampleError as error:
            outcome.append(str(error))

    class ClosesFromWithinACall:
        def __array__(self, **_):
            adder.start()
            adder.join(0.2)  # it waits for the lock, which this call holds
            sampler.close()
            raise KeyboardInterrupt

    adder = threading.Thread(target=add)
    with pytest.raises(KeyboardInterrupt):
        sampler.step(ClosesFromWithinACall(), [])
    adder.join()
    assert outcome == ["this Sampler is closed; make a new one"]


def test_measuring_histories_stays_within_a_full_limit(gpu_backend):
    with gs.Sampler(200, backend=gpu_backend) as sampler:
        sequences = [sampler.add(CHAT) for _ in range(3)]
        sampler.step(np.zeros((3, 200), np.float32), sequences)
        sampler.trim()
        sampler.memory_limit = sampler.memory().total
        with pytest.raises(gs.ParameterError, match="above the position of 1"):
            sampler.rewind(sequences, 5)
        assert sampler.memory().total <= sampler.memory_limit
