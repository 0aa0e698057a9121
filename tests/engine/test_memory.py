"""Memory is reported, bounded and given back, and the tokens never notice."""

import gc
import os
import tracemalloc

import numpy as np
import pytest
from conftest import require
from support import (
    CHAT,
    MIXED,
    REMEMBERING,
    Twins,
    add_all,
    assert_same,
    histories,
    long_options,
    long_targets,
    on_device,
    random_logits,
    require_hardware,
)

import gpusample as gs

MIB = 1 << 20


def test_trim_and_suspend_give_memory_back_and_tokens_go_on(target):
    with Twins(target, 5003) as twins:
        sampler = twins.sampler
        twins.step()
        before = sampler.memory()
        assert before.total == before.state + before.scratch
        assert (before.state > 0, before.scratch > 0) == (target["backend"] != "cpu",) * 2
        sampler.trim()
        assert sampler.memory().scratch == 0
        assert sampler.memory().total <= before.state
        twins.check()
        for call in (
            twins.step,
            lambda: twins.accept([3] * len(MIXED)),
            lambda: twins.rewind([2] * len(MIXED)),
        ):
            sampler.suspend()
            sampler.suspend()
            assert histories(twins.sequences) == histories(twins.expected)
            suspended = sampler.memory()
            assert (suspended.state, suspended.scratch, suspended.total) == (0, 0, 0)
            assert suspended.host > 0
            call()
            twins.check()


def test_sequences_may_change_while_suspended(target):
    with Twins(target, 40) as twins:
        twins.step()
        twins.sampler.suspend()
        for sampler, sequences in ((twins.sampler, twins.sequences), (twins.oracle, twins.expected)):
            sequences[0].update(REMEMBERING)
            sequences.pop(2).close()
            sequences += [sequences[1].fork(seed=3), sampler.add(REMEMBERING, [4, 4])]
        twins.check()


def test_under_a_limit_the_rows_go_in_pieces(gpu_target):
    with Twins(gpu_target, 20_001, MIXED * 3) as twins:
        sampler = twins.sampler
        twins.step()
        sampler.memory_limit = limit = sampler.memory().total // 3
        assert sampler.memory().total <= sampler.memory_limit == limit
        twins.step(mask=twins.fresh_logits() > -2, return_probs=True)
        assert sampler.memory().total <= limit
        logits = twins.fresh_logits(2)
        twins.verify(logits, logits[:, :1].argmax(axis=2), draft_probs=np.ones_like(logits[:, :1]) / 20_001)
        assert sampler.memory().total <= limit
        sampler.memory_limit = None
        twins.check()


def test_histories_that_do_not_all_fit_take_turns(gpu_target):
    prompt = np.random.default_rng(0).integers(0, 40, 30_000)
    all_params = [REMEMBERING.replace(seed=seed, dry_window=500) for seed in range(12)]
    with Twins(gpu_target, 40, all_params, prompt) as twins:
        twins.step()
        twins.sampler.memory_limit = limit = 12 * 4 * len(prompt) * 2 // 3
        assert twins.sampler.memory().total <= limit
        for call in (
            twins.step,
            lambda: twins.accept([[1, 2]] * 12),
            lambda: twins.rewind([3] * 12),
            twins.check,
        ):
            call()
            assert twins.sampler.memory().total <= limit


def test_a_limit_fails_only_when_one_row_cannot_fit_and_loses_nothing(gpu_target):
    with Twins(gpu_target, 20_001, [REMEMBERING] * 4) as twins:
        twins.step()
        limit = twins.sampler.memory().total
        with pytest.raises(gs.MemoryLimitError, match="memory_limit"):  # noqa: PT012
            while limit:
                limit = limit * 2 // 3
                twins.sampler.memory_limit = limit
                twins.step()
                assert twins.sampler.memory().total <= limit
        assert twins.sampler.memory().total <= limit
        with Twins(gpu_target | {"memory_limit": limit}, 20_001, [REMEMBERING]) as alone:
            with pytest.raises(gs.MemoryLimitError):
                alone.step()
            assert histories(alone.sequences) == [[]]
        assert histories(twins.sequences) == histories(twins.expected)
        twins.sampler.memory_limit = None
        twins.check()


def test_a_batch_that_cannot_fit_is_refused_and_pins_nothing(gpu_target):
    with Twins(gpu_target | {"memory_limit": 4 * MIB}, 40) as twins:
        twins.step()
        with (
            pytest.raises(gs.MemoryLimitError),
            twins.sampler.batch(len(MIXED), like=MIXED, max_history=1 << 21) as batch,
        ):
            batch.assign(twins.sequences)
        assert twins.sampler.memory().total <= 4 * MIB
        twins.sampler.suspend()
        twins.check()


@pytest.mark.parametrize("rows", [1, 8, *(pytest.param(rows, marks=pytest.mark.gpu) for rows in (64, 256))])
@pytest.mark.parametrize("top_k", [50, 256])
def test_scratch_is_a_small_share_of_the_logits(gpu_backend, rows, top_k):
    if rows > 8:
        require_hardware(gpu_backend)
    logits = np.tile(random_logits(0, 151_936).astype(np.float16), (rows, 1))
    with gs.Sampler(151_936, backend=gpu_backend, plan="select") as sampler:
        sampler.step(
            on_device(gpu_backend, logits), add_all(sampler, [CHAT.replace(top_k=top_k)] * rows)
        ).tolist()
        assert 0 < sampler.memory().scratch <= 0.05 * logits.nbytes + MIB


def used_by_the_driver():
    """Bytes in use on every NVIDIA GPU, by any process."""
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
    return sum(nvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)


@pytest.mark.gpu
@pytest.mark.alone
def test_the_drivers_own_figure_shows_the_memory_coming_back(gpu_backend):
    require_hardware(gpu_backend)
    logits, slack = np.tile(random_logits(0, 151_936), (128, 1)), 24 * MIB
    prompt, params = np.arange(1 << 18) % 151_936, CHAT.replace(repetition_penalty=1.1)

    def fill(sampler, rows):
        sequences = add_all(sampler, [params] * rows, prompt)
        sampler.step(logits[:rows], sequences).tolist()
        return sequences

    with gs.Sampler(151_936, backend=gpu_backend, plan="sort") as sampler:
        fill(sampler, 1)  # loads the kernels, which stay
    gc.collect()
    idle = used_by_the_driver()
    sampler = gs.Sampler(151_936, backend=gpu_backend, plan="sort")
    sequences, figures = fill(sampler, 128), {}
    for name, call in [
        ("working", lambda: None),
        ("trimmed", sampler.trim),
        ("suspended", sampler.suspend),
        ("resumed", lambda: sampler.step(logits, sequences).tolist()),
    ]:
        call()
        figures[name] = sampler.memory().total, used_by_the_driver() - idle
    sampler.close()
    figures["closed"] = 0, used_by_the_driver() - idle
    for name, (ours, drivers) in figures.items():
        print(f"{gpu_backend} {name}: memory().total {ours / MIB:.1f} MiB, driver {drivers / MIB:.1f} MiB")
    assert figures["working"][1] - figures["trimmed"][1] > 2 * slack
    assert figures["trimmed"][1] - figures["suspended"][1] > 2 * slack
    assert all(abs(ours - drivers) <= slack + 0.1 * ours for ours, drivers in figures.values()), figures


class Churn:
    """Steps four sequences, of which one leaves, by `close` or by being dropped, every eighth step."""

    def __init__(self, sampler, logits):
        self.sampler, self.logits, self.count = sampler, logits, 0
        self.sequences = add_all(sampler, MIXED[:4])

    def run(self, steps):
        for step in range(steps):
            if step % 8 == 0:
                self.count += 1
                if self.count % 3:
                    self.sequences[0].close()
                prompt = range(self.count * 7 % 100)
                self.sequences = [*self.sequences[1:], self.sampler.add(MIXED[self.count % 8], prompt)]
            result = self.sampler.step(self.logits, self.sequences)
        result.tolist()
        gc.collect()
        return self.sampler.memory()


@pytest.mark.long
def test_sequences_coming_and_going_leave_nothing_behind(backend):
    with gs.Sampler(33, backend=backend) as sampler:
        churn = Churn(sampler, random_logits(0, 4, 33))
        before = churn.run(256)
        tracemalloc.start()
        try:
            churn.run(64)
            traced = tracemalloc.get_traced_memory()[0]
            after = churn.run(128)
            grown = tracemalloc.get_traced_memory()[0] - traced
        finally:
            tracemalloc.stop()
    assert after.total <= before.total
    assert grown < 32 << 10


@pytest.mark.alone
@pytest.mark.parametrize("long_target", long_targets(["select"]))
def test_100_000_steps_leave_memory_flat(long_target):
    options, process = long_options(long_target), pytest.importorskip("psutil").Process(os.getpid())
    driver = used_by_the_driver if long_target[2] else lambda: 0
    with gs.Sampler(33, **options) as sampler:
        churn = Churn(sampler, on_device(options["backend"], random_logits(0, 4, 33)))
        before, after = (
            np.array([churn.run(steps).total, process.memory_info().rss, driver()])
            for steps in (10_000, 90_000)
        )
    print(f"{options}: total, resident and driver bytes: {before} at step 10,000, {after} at the end")
    assert (after - before <= [0, 4 * MIB, 4 * MIB]).all()


def test_memory_may_go_while_a_step_is_in_flight(gpu_target):
    with Twins(gpu_target, 40) as twins:
        logits = twins.fresh_logits()
        result = twins.sampler.step(
            on_device(gpu_target["backend"], logits), twins.sequences, return_probs=True
        )
        twins.sampler.trim()
        twins.sampler.suspend()
    assert_same(result, twins.oracle.step(logits, twins.expected, return_probs=True))


@pytest.mark.vulkan
def test_a_closed_vulkan_sampler_leaves_a_little_memory_to_the_next(monkeypatch):
    manager, made = require("vulkan")._manager, []
    allocate = manager._allocate
    monkeypatch.setattr(manager, "_allocate", lambda *given: made.append(1) or allocate(*given))

    def open_draw_close(vocab):
        made.clear()
        with Twins({"backend": "vulkan"}, vocab, [REMEMBERING]) as twins:
            twins.step()
        assert 0 < manager.spares.words <= MIB
        return len(made)

    manager.spares.clear()
    assert open_draw_close(5003) > 0 == open_draw_close(5003)
    for vocab in range(150_000, 150_080, 16):
        open_draw_close(vocab)
    gs.Sampler(40, backend="vulkan").suspend()
    assert manager.spares.words == 0
