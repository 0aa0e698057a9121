"""`Result.ready` on a GPU, where it has to ask the driver."""

import time

import pytest
from conftest import require
from support import CHAT, CPU, assert_same, random_logits, run_isolated
from test_cuda import CUDA, VOCAB, CuPyKit

import gpusample as gs

pytestmark = pytest.mark.gpu


def test_asking_only_whether_it_is_ready_brings_a_result():
    require("cuda")
    values = random_logits(0, VOCAB)
    result, deadline = gs.sample(CuPyKit().array(values), CHAT), time.monotonic() + 10
    while not result.ready():
        assert time.monotonic() < deadline
    assert_same(result, gs.sample(values, CHAT, **CPU))


def test_ready_may_be_asked_while_its_stream_is_captured():
    require("cuda")
    kit = CuPyKit()
    with gs.Sampler(VOCAB, **CUDA) as sampler, kit.stream() as stream:
        logits, sequences = kit.array(random_logits(0, VOCAB)), [sampler.add(CHAT)]
        sampler.step(logits, sequences).tolist()
        kit.sleep(500)
        result = sampler.step(logits, sequences)
        stream.begin_capture()
        ready = result.ready()
        kit.sleep(0)
        stream.end_capture()  # raises if the capture was ruined
        assert not ready


def ask_behind_a_fault():
    kit = CuPyKit()
    sampler = gs.Sampler(VOCAB, **CUDA)
    logits, sequences = kit.array(random_logits(0, VOCAB)), [sampler.add(CHAT)]
    trap = kit.cupy.RawKernel('extern "C" __global__ void trap() { __trap(); }', "trap")
    trap.compile()
    sampler.step(logits, sequences).tolist()
    kit.sleep(500)  # so that the step is launched before the fault
    trap((1,), (1,), ())
    result, deadline = sampler.step(logits, sequences), time.monotonic() + 10
    with pytest.raises(gs.DeviceError):  # noqa: PT012
        while not result.ready():
            assert time.monotonic() < deadline


def test_ready_reports_a_fault():
    require("cuda")
    run_isolated(ask_behind_a_fault)
