"""Measurements as Markdown tables."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from .results import Results, Task
from .workloads import AMONG_CHAT, WORKLOADS


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def batch(task: Task) -> str:
    return f"{task.cell.rows} row{'s' * (task.cell.rows > 1)}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if there are no rows."""
    lines = ["| " + " | ".join(entry.replace("|", "/") for entry in row) + " |" for row in rows]
    return "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines]) if lines else ""


def grouped(tasks: Iterable[Task], name: Callable[[Task], str]) -> dict[str, list[Task]]:
    groups: dict[str, list[Task]] = {}
    for task in tasks:
        groups.setdefault(name(task), []).append(task)
    return groups


def in_order(tasks: Iterable[Task]) -> list[Task]:
    return sorted(tasks, key=lambda task: (list(WORKLOADS).index(task.cell.workload), task.cell.rows))


def _figure(results: Results, tasks: list[Task]) -> str:
    """Where several tasks share a place, the worst stands for all."""
    if any(results.value(task) is None for task in tasks):
        return "failed"
    worst = max(tasks, key=lambda task: results.value(task) or 0)
    speedup = results.speedup(worst)
    return number(results.value(worst)) + (f" ({number(speedup)}x)" if speedup else "")


def pivot(
    results: Results, tasks: list[Task], line: Callable[[Task], str], column: Callable[[Task], str] = batch
) -> str:
    """Our figures in the order of `tasks`, with the lead over the fastest peer where one was timed."""
    columns = grouped(sorted(tasks, key=lambda t: (t.cell.workload in AMONG_CHAT, t.cell.rows)), column)
    with_peers = any(map(results.fastest_peer, tasks))
    rows = []
    for name, group in grouped(tasks, line).items():
        places = grouped(group, column)
        figures = [_figure(results, places[title]) if title in places else "" for title in columns]
        peers = dict.fromkeys(peer.who for peer in map(results.fastest_peer, group) if peer)
        rows.append([name, *figures, *[", ".join(peers)] * with_peers])
    return table(["", *columns, *["Fastest peer"] * with_peers], rows)
