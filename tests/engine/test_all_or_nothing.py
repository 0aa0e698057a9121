"""A call that fails or is interrupted leaves every sequence as before it, or as after it."""

import ast
import contextlib
import gc
import importlib
import itertools
import linecache
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import CHAT, REMEMBERING, bits_of, random_logits

import gpusample as gs

VOCAB = 40
LOGITS = random_logits(0, 6, VOCAB)
SOURCE = str(Path(gs.__file__).parent)
OTHER = REMEMBERING.replace(seed=99, logit_bias={3: 2.0}, top_k=9)
PAGED = 40_000  # a limit under which the four outsiders take turns


class World:
    """A batch of two members and an idle row, and four sequences outside it. On CUDA a graph holds it."""

    def __init__(self, backend, limit=None, pinned=True, rows_at_once=None):
        self.sampler = sampler = gs.Sampler(VOCAB, backend=backend, memory_limit=limit)
        if rows_at_once and backend != "cpu":
            planner = sampler._runtime.engine._planner
            planner.limits = planner.limits._replace(groups=rows_at_once)
        self.members = [sampler.add(REMEMBERING.replace(seed=row), [1, 2, 1], tokens=[2]) for row in range(2)]
        prompt = np.arange(2040) % 7
        self.outsiders = [
            sampler.add(REMEMBERING.replace(seed=row), prompt, tokens=[4, 5]) for row in range(4)
        ]
        self.batch = self.replay = None
        if pinned:
            self.batch = sampler.batch(3, like=OTHER, max_history=16)
            self.batch.assign(self.members)
        if pinned and backend == "cuda":
            cupy = importlib.import_module("cupy")
            self.logits = cupy.asarray(LOGITS[:3])
            with cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                self.captured = sampler.step(self.logits, self.batch)
                self.replay = stream.end_capture().launch
        sampler.step(LOGITS[:4], self.outsiders)

    @property
    def everyone(self):
        return self.members + self.outsiders

    def observe(self, replaying=True):
        """What the sequences are, and do next. The graph goes first, since no call may mend anything."""

        def attempt(look):
            try:
                return look()
            except gs.GpuSampleError as error:
                return type(error).__name__

        seen = []
        if self.replay and replaying:
            self.replay()
            seen.append(self.captured.tolist())
        elif self.batch:
            seen.append(attempt(lambda: self.sampler.step(LOGITS[:3], self.batch).tolist()))
        seen.append(self.sampler.memory_limit)
        seen += [(each.params, each.seed, attempt(lambda each=each: each.tokens)) for each in self.everyone]
        live = [
            each
            for each, (*_, tokens) in zip(self.everyone, seen[-6:], strict=True)
            if isinstance(tokens, list)
        ]
        seen.append(attempt(lambda: bits_of(self.sampler.step(LOGITS[: len(live)], live))))
        return seen


def set_limit(world, limit=PAGED):
    world.sampler.memory_limit = limit


def verify(world):
    logits = random_logits(1, 6, 3, VOCAB)
    logits[::2, :, 7] = 30
    world.sampler.verify(logits, world.everyone, np.full((6, 2), 7))


def step_with_a_deferred_row(world):
    """Nothing is allowed in one row, which the general kernel reports."""
    chat = [world.sampler.add(CHAT)]
    world.sampler.step(LOGITS, chat + world.everyone[1:], mask=np.arange(6)[:, None] * np.ones(VOCAB) != 3)


def step_and_report(world):
    world.sampler.step(LOGITS, world.everyone, return_probs=True)


# Each is the world's arguments, and a call that changes state.
CALLS = {
    "step": ({}, lambda w: w.sampler.step(LOGITS, w.everyone)),
    "step as before": ({"pinned": False}, lambda w: w.sampler.step(LOGITS[:4], w.outsiders[::-1])),
    "step of the batch": ({}, lambda w: w.sampler.step(LOGITS[:3], w.batch)),
    "step with a deferred row": ({}, step_with_a_deferred_row),
    "step in pieces": ({"rows_at_once": 4}, step_and_report),
    "verify in pieces": ({"rows_at_once": 4}, verify),
    "rewind in several launches": ({"rows_at_once": 4}, lambda w: w.sampler.rewind(w.everyone, [0, 1] * 3)),
    "step in pages": ({"limit": PAGED}, step_and_report),
    "step in pages, no batch": ({"limit": PAGED, "pinned": False}, step_and_report),
    "verify": ({}, verify),
    "accept past the blocks": ({}, lambda w: w.sampler.accept(w.everyone, np.ones((6, 9), int))),
    "accept in pages": ({"limit": PAGED}, lambda w: w.sampler.accept(w.everyone, [3] * 6)),
    "rewind": ({}, lambda w: w.sampler.rewind(w.everyone, 1)),
    "memory_limit": ({}, set_limit),
    "suspend": ({"pinned": False}, lambda w: w.sampler.suspend()),
    "update of a member": ({}, lambda w: w.members[0].update(OTHER)),
    "update of a member under a limit": ({"limit": PAGED}, lambda w: w.members[0].update(OTHER)),
    "update": ({}, lambda w: w.outsiders[0].update(OTHER)),
    "close of a member": ({}, lambda w: w.members[1].close()),
    "assign": ({}, lambda w: w.batch.assign([None, w.sampler.add(OTHER, [5]), w.members[0]])),
    "another batch": ({}, lambda w: w.sampler.batch(8, like=OTHER, max_history=4096)),
    "another batch under a limit": ({"limit": PAGED}, lambda w: w.sampler.batch(1, like=CHAT, max_history=8)),
    "close of the batch": ({}, lambda w: w.batch.close()),
    "close of the sampler": ({}, lambda w: w.sampler.close()),
}


@cache
def outcomes(name):
    """What the CPU shows before the call, and after it."""
    arguments, call = CALLS[name]
    untouched, changed = World("cpu", **arguments), World("cpu", **arguments)
    call(changed)
    return untouched.observe(), changed.observe()


def check(world, name, where):
    runtime = world.sampler._runtime
    for owner in (runtime, getattr(runtime.engine.device, "_manager", runtime)):
        assert not owner.lock._is_owned(), f"still locked, when cut short at {where}"
    seen = world.observe(replaying=not name.startswith("close of the"))
    assert seen in outcomes(name), f"neither before nor after, when cut short at {where}"
    if world.sampler.memory_limit:
        assert world.sampler.memory().total <= world.sampler.memory_limit, where
    world.sampler.close()
    return seen


def run_traced(call, world, on_line):
    """Leaves out finalizers, whose exceptions Python drops, and the return to a `with` line at the end of its
    block, where it takes no signal."""
    entered = set()

    def trace(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_name in ("__del__", "_drop"):
            return None
        if event == "line" and linecache.getline(code.co_filename, frame.f_lineno).lstrip().startswith(
            "with "
        ):
            entered.symmetric_difference_update([(frame, frame.f_lineno)])
            if (frame, frame.f_lineno) not in entered:
                return trace
        if event == "line":
            on_line((code.co_filename, frame.f_lineno))
        return trace if code.co_filename.startswith(SOURCE) else None

    gc.disable()
    sys.settrace(trace)
    try:
        call(world)
    finally:
        sys.settrace(None)
        gc.enable()


def interrupt_at_lines(backend, name, stride):
    """At each line's first turn, and at its last."""
    arguments, call = CALLS[name]
    for _ in range(2):  # the first run compiles
        world, lines = World(backend, **arguments), []
        run_traced(call, world, lines.append)
        assert check(world, name, "no line") == outcomes(name)[1]
    reference_only = ("/rules/", "/inputs/", "/layout/")  # these change no state, and come at many lines
    turns = {
        line: count
        for line, count in Counter(lines).items()
        if not any(part in line[0] for part in reference_only)
    }
    points = [(line, turn) for line, count in turns.items() for turn in {1, count}]
    interrupted = 0
    for line, turn in points[::-stride]:
        world, seen = World(backend, **arguments), Counter()

        def interrupt(at, line=line, turn=turn, seen=seen):
            seen[at] += 1
            if (at, seen[at]) == (line, turn):
                raise KeyboardInterrupt

        try:
            run_traced(call, world, interrupt)
        except KeyboardInterrupt:
            interrupted += 1
        check(world, name, f"{line}, turn {turn}")
    assert interrupted > len(points) // stride // 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stride", [40, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_at_any_line(backend, name, stride):
    interrupt_at_lines(backend, name, stride)


@pytest.mark.parametrize("name", CALLS)
def test_whichever_allocation_fails_nothing_changes(gpu_backend, allocations, name):
    arguments, call = CALLS[name]
    for allowed in itertools.count():
        world, failed = World(gpu_backend, **arguments), True
        allocations.countdown = allowed
        with contextlib.suppress(gs.DeviceError):
            call(world)
            failed = False
        allocations.countdown = None
        assert check(world, name, f"allocation {allowed}") == outcomes(name)[not failed]
        if not failed:
            break


def test_the_limits_do_cut_the_calls(launched):
    def draws(**arguments):
        world = World("vulkan", **arguments)
        before = len(list(launched))
        step_and_report(world)
        names = Counter(kernel.name for kernel in list(launched)[before:])
        return names["prepare"] > 1, names["accept"]

    assert [draws(), draws(rows_at_once=4), draws(limit=PAGED)] == [(False, 0), (True, 2), (True, 0)]


def test_an_accept_of_many_rows_on_the_cpu_is_all_or_nothing():
    sampler, stop = gs.Sampler(VOCAB, backend="cpu"), itertools.count(-2500)
    sequences = [sampler.add(CHAT) for _ in range(5000)]

    def interrupt(line):
        if line[0].endswith("host.py") and not next(stop):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_traced(lambda _: sampler.accept(sequences, [1] * 5000), None, interrupt)
    assert {each.position for each in sequences} == {0}


def test_no_loop_runs_directly_under_a_lock_or_a_pushed_context():
    """Some Pythons from 3.12 on skip a `with` block's exit if Ctrl-C lands on a loop's jump back."""
    loops = ast.For | ast.While | ast.ListComp | ast.SetComp | ast.DictComp
    locked = [
        (path, block)
        for folder in ("gpusample", "backends")
        for path in (Path(__file__).parents[2] / folder).rglob("*.py")
        for block in ast.walk(ast.parse(path.read_text()))
        if isinstance(block, ast.With) and re.search(r"(?i)lock|active\(", ast.unparse(block.items))
    ]
    assert len(locked) > 20
    assert [
        f"{path.name}:{node.lineno}"
        for path, block in locked
        for node in ast.walk(block)
        if isinstance(node, loops)
    ] == []
