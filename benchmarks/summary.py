"""A run as a short summary for the terminal, with the verdict on each target."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable

from .report import caveats
from .results import FLOOR, OURS, UNITS, Results, Task
from .tables import grouped, in_order, number
from .targets import Verdict, one_read, verdicts


def _setup(task: Task) -> str:
    return f"{task.backend} {task.cell.inputs} {task.cell.dtype} {task.cell.vocab}"


def _across(tasks: list[Task], value: Callable[[Task], float | None]) -> str:
    values = [value(task) for task in tasks]
    return " / ".join(map(number, values)) if any(values) else ""


def _tally(judged: list[Verdict]) -> str:
    held, failed = sum(v.held for v in judged), sum(v.failed for v in judged)
    goals = f"{sum(v.goal_met for v in judged)} of {sum(v.goal is not None for v in judged)}"
    return f"Musts: {held} hold, {failed} fail, {len(judged) - held - failed} not judged. Goals met: {goals}."


def _marked(results: Results, tasks: list[Task], judged: dict[Task, Verdict]) -> str:
    """Our times, with a ! at those that miss their must."""
    failed = {task for task in tasks if task in judged and judged[task].failed}
    return " / ".join(number(results.value(task)) + "!" * (task in failed) for task in tasks)


def summary(results: Results) -> str:
    everything = verdicts(results)
    judged = {verdict.task: verdict for verdict in everything}
    lines = [f"{backend}: {device}" for backend, device in results.about.get("devices", {}).items()]
    if launch := next((record for record in results.records if record.route == "empty launch"), None):
        lines.append(f"An empty CUDA launch: {number(launch.value)} µs")
    for setup, cells in grouped(sorted(results.asked("gpu"), key=lambda task: task.backend), _setup).items():
        group = grouped(in_order(cells), lambda task: task.cell.workload)
        widest = max(group.values(), key=len)
        limit = _across(widest, lambda task: one_read(results, task) if task.cell.inputs == "real" else None)
        sizes = " / ".join(str(task.cell.rows) for task in widest)
        lines.append(f"{setup}, µs at {sizes} rows" + f" (one read {limit})" * bool(limit))
        for name, tasks in group.items():
            must = _across(tasks, lambda task: judged[task].must if task in judged else None)
            faster = _across(tasks, results.speedup)
            line = f"{_marked(results, tasks, judged)}\t{'must ' * bool(must)}{must}\t"
            line += f"x{faster}" * bool(faster)
            lines.append(f"  {name:13}" + line.replace(" / ", "/").expandtabs(24).rstrip())
    for task in results.tasks():
        verdict, peer, floor = judged.get(task), results.fastest_peer(task), results.best(task, FLOOR)
        if task.measure != "gpu" and (task.measure != "scratch" or (verdict and verdict.failed)):
            line = f"{task}: {number(results.value(task))}{'!' * bool(verdict and verdict.failed)}"
            line += f" {UNITS[task.measure]}" + (f", must {number(verdict.must)}" if verdict else "")
            lines.append(line + "".join(f", {r.who} {number(r.value)}" for r in (peer, floor) if r))
    errors = Counter((record.name, record.error) for record in results.errors())
    lines += [f"ERROR x{count} {name}: {error}" for (name, error), count in errors.most_common(6)]
    spent: dict[str, float] = defaultdict(float, {"warm-up": results.about.get("warm_up_seconds", 0)})
    for record in results.records:
        spent[f"{record.task.backend} {record.task.measure}" if record.who == OURS else record.who] += (
            record.seconds
        )
    lines.append("Seconds: " + ", ".join(f"{name} {seconds:.1f}" for name, seconds in spent.items()))
    lines += caveats(results)
    lines.append(f"{_tally(everything)} A peer wins {len(results.peer_wins())} cells. ! misses its must.")
    return "\n".join(lines)
