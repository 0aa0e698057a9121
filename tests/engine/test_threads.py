"""Eight threads give each sequence the tokens that it gets alone."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import CPU, MIXED, on_device, random_logits

import gpusample as gs

VOCAB, STEPS = 301, 12
LOGITS = random_logits(0, len(MIXED), STEPS, VOCAB)


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def in_eight_threads(function):
    barrier = threading.Barrier(8, timeout=60)

    def run(index):
        barrier.wait()
        return function(index)

    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(run, range(8)))


def request(sampler, index):
    """One client's calls. Results are read late, after other threads have had their turn."""
    results = []
    with sampler.add(MIXED[index], [index] * 3) as sequence:
        for step, logits in enumerate(LOGITS[index]):
            results.append(sampler.step(logits, [sequence]))
            if step % 4 == 1:
                sampler.accept([sequence], [[1, 2]])
                sampler.rewind([sequence], [1])
                with sequence.fork(seed=step) as fork:
                    results.append(sampler.verify(LOGITS[index][None, :2], [fork], [[logits.argmax()]]))
            if step == index:
                (sampler.suspend if index % 2 else sampler.trim)()
        return [result.tolist() for result in results], sequence.tokens


@functools.cache
def alone():
    return [request(gs.Sampler(VOCAB, **CPU), index) for index in range(8)]


def test_threads_share_a_sampler(target):
    with gs.Sampler(VOCAB, **target) as sampler:
        assert in_eight_threads(lambda index: request(sampler, index)) == alone()


def test_each_thread_has_a_sampler_on_the_shared_device(target):
    def own(index):
        with gs.Sampler(VOCAB, **target) as sampler:
            return request(sampler, index)

    assert in_eight_threads(own) == alone()


def test_threads_share_the_stateless_calls(target):
    def draw(index, options):
        # More vocabularies than the library keeps memory for.
        sizes = [VOCAB - (index + step) % 6 for step in range(6)]
        return [gs.sample(LOGITS[index], MIXED[index], vocab_size=size, **options).tolist() for size in sizes]

    assert in_eight_threads(lambda index: draw(index, target)) == [draw(index, CPU) for index in range(8)]


def test_threads_that_step_one_sequence_never_share_a_position(backend):
    logits, params = on_device(backend, LOGITS[0, 0]), MIXED[2]
    with gs.Sampler(VOCAB, backend=backend) as sampler:
        sequence = sampler.add(params)
        drawn = in_eight_threads(lambda _: [sampler.step(logits, [sequence]).tolist()[0] for _ in range(8)])
        expected = gs.sample(LOGITS[0, [0] * 64], params, position=range(64), **CPU).tolist()
        assert sequence.tokens == expected
    assert sorted(token for tokens in drawn for token in tokens) == sorted(expected)


def test_closing_under_running_threads_gives_each_a_clear_error(backend):
    sampler = gs.Sampler(VOCAB, backend=backend)
    expected = gs.sample(LOGITS[0, [0] * 16], MIXED[2], position=range(16), **CPU).tolist()

    def run(index):
        tokens = []
        with pytest.raises(gs.GpuSampleError, match="closed"):  # noqa: PT012
            sequence = sampler.add(MIXED[2])
            while True:
                tokens += sampler.step(LOGITS[0, 0], [sequence]).tolist()
                if len(tokens) == 5 + index:
                    sampler.close()
        return tokens

    assert all(tokens == expected[: len(tokens)] for tokens in in_eight_threads(run))
