"""The musts and goals, each as the most that a measurement may be."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .results import FLOOR, Results, Task
from .workloads import AMONG_CHAT, ROWS, RULES, UNBOUNDED

# Times faster than the fastest peer: the must and the goal.
_OVER_PEERS = {
    "chat": (4, 6),
    "nucleus": (3.5, 5),
    "flat": (1.5, 3),
    "min-p": (3.5, 5.5),
    "wide": (2, 4),
    "plain": (1, 1.3),
    "greedy": (1, 1.1),
    "sort": (1.5, 3),
}
# A factor on our own baseline, the µs on top, and the baseline's name.
_OVER_OURS = {
    "mixed": (1.2, 0, "the slowest of its parts"),
    **{name: ({"typical": 6, "k5000": 5}.get(name, 3), 0, "chat") for name in UNBOUNDED},
    "penalties": (1.3, 0, "chat"),
    "logprobs": (2, 0, "chat"),
    "llama.cpp": (2, 0, "chat"),
    "verify": (1.3, 2, "a step of as many logit rows"),
    "tree": (1.3, 2, "a step of as many logit rows"),
    "verify-probs": (1.3, 2, "a step of as many logit rows"),
    **{
        name: (1.5, 0, "chat") for name in RULES if name not in ("dry", "raw-logprobs")
    },  # those two are for scale
}
_COLD_SECONDS = {"cuda": (3, 2), "vulkan": (4, 3)}  # the first token, and then each new kind of request
_WARM_UP_SECONDS = {"cuda": (40, 15), "vulkan": (60, 20)}  # the must and the goal


class Verdict(NamedTuple):
    task: Task
    rule: str
    value: float | None  # None if our measurement failed
    must: float | None  # None if what it is set by was not measured
    goal: float | None = None

    @property
    def failed(self) -> bool:
        return self.value is None or (self.must is not None and self.value > self.must)

    @property
    def held(self) -> bool:
        return self.must is not None and not self.failed

    @property
    def goal_met(self) -> bool:
        return self.value is not None and self.goal is not None and self.value <= self.goal

    @property
    def outcome(self) -> str:
        return (
            "FAILS"
            if self.failed
            else "not judged"
            if not self.held
            else "goal"
            if self.goal_met
            else "holds"
        )


def verdicts(results: Results) -> list[Verdict]:
    return [
        Verdict(task, rule, results.value(task), must, goal)
        for task in results.tasks()
        for rule, must, goal in _rules(results, task)
    ]


def one_read(results: Results, task: Task) -> float | None:
    return results.value(task._replace(cell=task.cell._replace(workload="chat", inputs="real")), FLOOR)


_Rule = tuple[str, float | None, float | None]


def _scaled(base: float | None, factor: float, extra: float = 0) -> float | None:
    return None if base is None else base * factor + extra


def _rules(results: Results, task: Task) -> Iterator[_Rule]:
    measure, backend, cell = task
    fastest = results.fastest_peer(task)
    peer = fastest.value if fastest else None
    if measure == "gpu":
        if cell.vocab == results.about["vocab"] and cell.inputs != "normal" and cell.rows in ROWS:
            yield from _gpu_rules(results, task, peer)
    elif measure == "scratch":
        yield "5% of the logits + 1 MiB", 0.05 * cell.logit_bytes + 2**20, None
    elif measure == "start":
        yield "1 s beyond the vendor library's start", 1.0, None
    elif measure == "cold":
        first, later = _COLD_SECONDS[backend]
        yield (
            "a quick start",
            first if cell.workload == "chat" else later,
            1.5 if cell.workload == "chat" else None,
        )
    elif measure == "warm-up":
        yield "a short compile", *_WARM_UP_SECONDS[backend]
    elif measure == "from-numpy":
        yield "a bare upload and dispatch + 25 µs", _scaled(results.value(task, FLOOR), 1, 25), None
    elif backend == "cpu":
        yield "faster than transformers", peer, None
    elif measure == "wall" and cell.workload == "mixed":
        yield "GPU time + 40 µs", _scaled(results.value(task._replace(measure="gpu")), 1, 40), None
    elif measure == "wall" and backend == "vulkan":
        yield "an empty dispatch + 25 µs", _scaled(results.value(task, FLOOR), 1, 25), None
    elif measure == "wall" and cell.rows == 1:
        yield "2 times faster than the fastest peer", _scaled(peer, 1 / 2), _scaled(peer, 1 / 3)


def _gpu_rules(results: Results, task: Task, peer: float | None) -> Iterator[_Rule]:
    cell = task.cell
    parts = [results.value(task._replace(cell=part)) for part in cell.baselines()]
    baseline = None if None in parts else max(filter(None, parts), default=None)
    if task.backend == "vulkan":
        yield "1.5 times CUDA + 3 µs", _scaled(results.value(task._replace(backend="cuda")), 1.5, 3), None
    elif cell.inputs == "equal":
        yield "level with the fastest peer", peer, None
    elif cell.workload in AMONG_CHAT:
        yield "chat + that row alone", baseline and sum(filter(None, parts)), None
    elif cell.workload in _OVER_OURS:
        factor, extra, name = _OVER_OURS[cell.workload]
        yield (
            f"{factor} times {name}" + f" + {extra} µs" * bool(extra),
            _scaled(baseline, factor, extra),
            None,
        )
    elif cell.workload in _OVER_PEERS:
        must, goal = _OVER_PEERS[cell.workload]
        limit = 1.1 * (one_read(results, task) or 0)
        rule = f"{must} times faster than the fastest peer"
        yield rule, peer and max(peer / must, limit), peer and max(peer / goal, limit)
