"""Times the steps of a server whose batch and settings change, until the results are Python values.

python -m benchmarks.server_step
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import gpusample as gs

from .inputs import history, logit_sets
from .workloads import VOCABULARY, WORKLOADS

CHAT = WORKLOADS["chat"].params[0]
REMEMBERING = CHAT.replace(repetition_penalty=1.1, dry_multiplier=0.8)
ROWS, PROMPT, LONG_PROMPT, DRAFTS = 32, 2000, 32_000, 3
Step = Callable[[], object]


class Server:
    def __init__(self, backend: str, rows: int, vocab: int) -> None:
        self.backend, self.vocab, self.sampler = backend, vocab, gs.Sampler(vocab, backend=backend)
        self.sets = logit_sets(rows, "float32", "real", vocab)
        self.logits = itertools.cycle(self.sets).__next__
        self.prompts = [history(PROMPT, vocab, row).tolist() for row in range(rows)]
        self.seeds = itertools.count()
        self.sequences = [self.join(row) for row in range(rows)] if rows > 1 else [self.sampler.add(CHAT)]

    def join(self, row: int) -> gs.Sequence:
        return self.sampler.add(REMEMBERING.replace(seed=next(self.seeds)), self.prompts[row])


def steady(server: Server) -> Step:
    step, logits, sequences = server.sampler.step, server.logits, server.sequences
    return lambda: step(logits(), sequences).tolist()


def status(server: Server) -> Step:
    step, logits, sequences = server.sampler.step, server.logits, server.sequences

    def call() -> object:
        result = step(logits(), sequences)
        return result.tolist(), result.numpy().status.tolist()

    return call


def logprobs(server: Server) -> Step:
    sequences = [server.sampler.add(CHAT.replace(logprobs=5))]

    def call() -> object:
        result = server.sampler.step(server.logits(), sequences).numpy()
        return (
            result.tolist(),
            result.logprobs.tolist(),
            result.top_ids.tolist(),
            result.top_logprobs.tolist(),
        )

    return call


def _in_turn(server: Server, lists: list[list[gs.Sequence]]) -> Step:
    step, logits, sequences = server.sampler.step, server.logits, itertools.cycle(lists).__next__
    return lambda: step(logits(), sequences()).tolist()


def two_in_turn(server: Server) -> Step:
    return _in_turn(server, [server.sequences, [server.sampler.add(CHAT)]])


def new_order(server: Server) -> Step:
    orders = (np.random.default_rng(seed).permutation(ROWS) for seed in range(512))
    return _in_turn(server, [[server.sequences[row] for row in order] for order in orders])


def masked(server: Server) -> Step:
    step, logits, sequences = server.sampler.step, server.logits, server.sequences
    thirds = np.random.default_rng(0).integers(2**32, size=(3, len(sequences), -(-server.vocab // 32)))
    mask = np.bitwise_or.reduce(thirds).astype(np.uint32).view(np.int32)
    return lambda: step(logits(), sequences, mask=mask).tolist()


def _updating(server: Server, params: Callable[[], gs.SamplingParams]) -> Step:
    draw = steady(server)
    return lambda: (server.sequences[0].update(params()), draw())  # type: ignore[func-returns-value]


def updated(server: Server) -> Step:
    return _updating(server, itertools.cycle([CHAT.replace(temperature=0.8), CHAT]).__next__)


def updated_afresh(server: Server) -> Step:
    return _updating(server, lambda: CHAT.replace(temperature=0.7 + next(server.seeds) * 1e-6))


def verified(server: Server) -> Step:
    sets = [each[None] for each in logit_sets(DRAFTS + 1, "float32", "real", server.vocab)]
    given = itertools.cycle([(each, each[:, :-1].argmax(-1).tolist()) for each in sets])

    def call() -> object:
        logits, drafts = next(given)
        return server.sampler.verify(logits, server.sequences, drafts).tolist()

    return call


def stateless(server: Server) -> Step:
    return lambda: gs.sample(server.logits(), CHAT, backend=server.backend).tolist()


def leave_and_join(server: Server) -> Step:
    draw, rows = steady(server), itertools.cycle(range(ROWS))

    def call() -> object:
        row = next(rows)
        server.sequences[row].close()
        server.sequences[row] = server.join(row)
        return draw()

    return call


def long_prompt(server: Server) -> Step:
    prompt = history(LONG_PROMPT, server.vocab, 0)

    def call() -> object:
        with server.sampler.add(REMEMBERING, prompt) as sequence:
            return server.sampler.step(server.logits(), [sequence]).tolist()

    return call


def _on_the_host(server: Server) -> Callable[[], Any]:
    return itertools.cycle([each.cpu().numpy() for each in server.sets[:4]]).__next__


def from_numpy(server: Server) -> Step:
    logits, sequences = _on_the_host(server), [server.sampler.add(CHAT) for _ in range(ROWS)]
    return lambda: server.sampler.step(logits(), sequences).tolist()


def memcpy(server: Server) -> Step:
    logits = _on_the_host(server)
    target = logits().copy()
    return lambda: np.copyto(target, logits())


def open_draw_close(server: Server) -> Step:
    logits = _on_the_host(server)

    def call() -> object:
        with gs.Sampler(server.vocab, backend=server.backend) as sampler:
            return sampler.step(logits(), [sampler.add(CHAT)]).tolist()

    return call


class Case(NamedTuple):
    """Its target is `times` its `baseline`, plus `plus` µs."""

    title: str
    rows: int
    make: Callable[[Server], Step]
    times: float = 0
    plus: float = 0
    baseline: Callable[[Server], Step] = steady


CASES = {
    "cuda": (
        Case("also reading `status`", 1, status, 1.2),
        Case("reading 5 logprobs", 1, logprobs, 2),
        Case("two sequences in turn", 1, two_in_turn, 1.3),
        Case("a mask from the host", 1, masked, 1.7),
        Case("`update`, then a draw", 1, updated, 4),
        Case("the same, making settings never seen before", 1, updated_afresh, 4),
        Case(f"`verify` with {DRAFTS} drafts from the host", 1, verified, 2),
        Case("stateless `sample`", 1, stateless, 2.5),
        Case("a new order", ROWS, new_order, 1.5),
        Case("masks from the host", ROWS, masked, 2.5),
        Case("one leaves and one joins, its prompt a list", ROWS, leave_and_join, 5),
        Case(f"`add` of {LONG_PROMPT:,} int32 tokens, a draw, `close`", 1, long_prompt, plus=500),
    ),
    "vulkan": (
        Case("logits from NumPy, beside a `memcpy` of them", ROWS, from_numpy, 1.3, 200, memcpy),
        Case("opening a `Sampler`, a draw, `close`", 1, open_draw_close, plus=2000),
    ),
}


def _times(step: Step, count: int) -> Iterator[float]:
    for _ in range(count):
        start = time.perf_counter()
        step()
        yield (time.perf_counter() - start) * 1e6


def measure(case: Case, backend: str, vocab: int, calls: int) -> list[float]:
    """Median µs of the case and of its baseline. They take turns, since the host's speed drifts."""
    makers = [case.make, case.baseline] if case.times else [case.make]
    servers = [Server(backend, case.rows, vocab) for _ in makers]
    steps = [make(server) for make, server in zip(makers, servers, strict=True)]
    _warm_up, *turns = ([list(_times(step, calls)) for step in steps] for _ in range(6))
    for server in servers:
        server.sampler.close()
    return [statistics.median(itertools.chain(*times)) for times in zip(*turns, strict=True)]


def table(backend: str, cases: tuple[Case, ...], vocab: int, calls: int) -> Iterator[str]:
    yield f"| {gs.get_device(backend).name}, {backend} | Rows | µs | Baseline, µs | Times | Target | |"
    yield "|---|---|---|---|---|---|---|"
    for case in cases:
        ours, *baseline = measure(case, backend, vocab, calls)
        beside = f"{baseline[0]:,.1f} | {ours / baseline[0]:.2f}" if baseline else " | "
        target = " + ".join(
            [f"{case.times} times"] * bool(case.times) + [f"{case.plus:,} µs"] * bool(case.plus)
        )
        verdict = "met" if ours <= case.times * sum(baseline) + case.plus else "missed"
        yield f"| {case.title} | {case.rows} | {ours:,.1f} | {beside} | {target} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.server_step", description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--calls", type=int, default=64, help="in each of five turns (%(default)s)")
    options = parser.parse_args()
    for backend in options.backends:
        for line in (*table(backend, CASES[backend], VOCABULARY, options.calls), ""):
            print(line, flush=True)


if __name__ == "__main__":
    main()
