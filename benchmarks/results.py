"""The measurements of a run, and their JSON."""

from __future__ import annotations

import json
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from .workloads import Cell

OURS = "gpusample"
FLOOR = "floor"  # what no sampler can beat: one read, an empty launch, a bare upload

UNITS = {
    "gpu": "µs",
    "after-head": "µs",
    "wall": "µs",
    "from-numpy": "µs",
    "scratch": "bytes",
    "start": "s",
    "cold": "s",
    "warm-up": "CPU s",
}


class Task(NamedTuple):
    measure: str  # a key of UNITS
    backend: str
    cell: Cell

    def __str__(self) -> str:
        return f"{self.backend} {self.measure} {self.cell}"


class Record(NamedTuple):
    task: Task
    who: str
    route: str
    value: float | None
    error: str | None = None
    seconds: float = 0  # that it took to measure

    @property
    def name(self) -> str:
        return f"{self.who} ({self.route})" if self.route else self.who


class Results:
    def __init__(self, about: dict[str, Any]) -> None:
        self.about = about
        self.records: list[Record] = []
        self._by_task: dict[Task, list[Record]] = defaultdict(list)

    def add(self, record: Record) -> None:
        self.records.append(record)
        self._by_task[record.task].append(record)

    def tasks(self, measure: str | None = None) -> list[Task]:
        """Where ours was attempted, in the order of the run."""
        ours = (record.task for record in self.records if record.who == OURS)
        return [task for task in ours if measure in (None, task.measure)]

    def best(self, task: Task, who: str) -> Record | None:
        timed = [r for r in self._by_task.get(task, ()) if r.who == who and r.value is not None]
        return min(timed, key=lambda record: record.value or 0, default=None)

    def value(self, task: Task, who: str = OURS) -> float | None:
        record = self.best(task, who)
        return record.value if record else None

    def fastest_peer(self, task: Task) -> Record | None:
        timed = [r for r in self._by_task.get(task, ()) if r.who not in (OURS, FLOOR) and r.value is not None]
        return min(timed, key=lambda record: record.value or 0, default=None)

    def speedup(self, task: Task) -> float | None:
        """How many times faster than the fastest peer we are."""
        ours, peer = self.value(task), self.fastest_peer(task)
        # A time behind the head is a difference, which noise can take to zero or below.
        if not ours or not peer or not peer.value or min(ours, peer.value) < 0:
            return None
        return peer.value / ours

    def asked(self, measure: str) -> list[Task]:
        """Batch sizes that nobody asked for are in a run only as baselines."""
        return [task for task in self.tasks(measure) if task.cell.rows in self.about["rows"]]

    def peer_wins(self) -> list[Task]:
        pairs = ((task, self.value(task), self.fastest_peer(task)) for task in self.tasks())
        return [task for task, ours, peer in pairs if ours is not None and peer and (peer.value or 0) < ours]

    def errors(self) -> list[Record]:
        return [record for record in self.records if record.error]

    def save(self, path: Path) -> None:
        """One record a line. The file is replaced whole, so a killed run leaves valid JSON."""
        lines = ",\n".join(json.dumps(_flat(record)) for record in self.records)
        partial = path.with_suffix(".partial")
        partial.write_text(f'{{"about": {json.dumps(self.about, indent=1)},\n"records": [\n{lines}\n]}}\n')
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> Results:
        saved = json.loads(path.read_text())
        results = cls(saved["about"])
        for flat in saved["records"]:
            task = Task(flat["measure"], flat["backend"], Cell(*(flat[name] for name in Cell._fields)))
            results.add(Record(task, *(flat[name] for name in Record._fields[1:])))
        return results


def _flat(record: Record) -> dict[str, Any]:
    fields = record._asdict()
    measure, backend, cell = fields.pop("task")
    return {"measure": measure, "backend": backend, **cell._asdict(), **fields}
