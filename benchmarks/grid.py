"""The list of tasks in a run."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .first_token import COLD_WORKLOADS
from .results import Task
from .workloads import (
    AMONG_CHAT,
    BASIC,
    DTYPES,
    FEATURES,
    MIXED_ROWS,
    ROWS,
    RULES,
    SCRATCH,
    SPECULATION,
    SPOT_VOCABULARIES,
    UNBOUNDED,
    VERIFY,
    VOCABULARY,
    WORKLOADS,
    Cell,
)

# In the order of the run: those with a must come first.
SECTIONS = ("real", "rules", "head", "wall", "memory", "cpu", "start", "cold", "equal", "normal", "vocab")
BACKENDS = ("cuda", "vulkan", "cpu")


@dataclass(frozen=True)
class Selection:
    only: Sequence[str] = ()  # sections and workloads; workloads alone mean the section "real"
    rows: Sequence[int] = ROWS
    dtypes: Sequence[str] = DTYPES
    backends: Sequence[str] = BACKENDS
    vocab: int = VOCABULARY

    def tasks(self) -> list[Task]:
        sections = [name for name in SECTIONS if name in self.only] or (["real"] if self.only else SECTIONS)
        workloads = [name for name in self.only if name in WORKLOADS] or list(WORKLOADS)
        tasks: list[Task] = []
        for task in itertools.chain(*map(self._section, sections)):
            if task.backend in self.backends and task.cell.workload in workloads:
                tasks += [*_needed_by(task), task]
        return list(dict.fromkeys(tasks))

    def _section(self, name: str) -> Iterator[Task]:
        pair, gpus = ("chat", "nucleus"), ("cuda", "vulkan")
        if name == "real":
            yield from self._cross(
                "gpu", ["cuda"], (*BASIC, *FEATURES, "mixed", *VERIFY, *UNBOUNDED, *AMONG_CHAT)
            )
            yield from self._cross("gpu", ["cuda"], SPECULATION, rows=[1, 8])
            yield from self._cross("gpu", ["vulkan"], (*BASIC, *FEATURES, "mixed", *UNBOUNDED))
        elif name == "rules":
            yield from self._cross("gpu", ["cuda"], RULES, dtypes=["float32"])
        elif name == "head":
            yield from self._cross("after-head", ["cuda"], (*pair, "plain", "greedy"), dtypes=["bfloat16"])
        elif name == "wall":
            yield from self._cross("wall", ["cuda"], ("chat", "mixed"))
            yield from self._cross("wall", ["vulkan"], ("chat",), rows=[1])
            yield from self._cross("wall", ["vulkan"], ("mixed",))
            yield from self._cross("from-numpy", ["vulkan"], ("chat",), rows=[1], dtypes=["float32"])
        elif name == "memory":
            yield from self._cross("scratch", gpus, SCRATCH)
        elif name == "cpu":
            yield from self._cross("wall", ["cpu"], pair, rows=[1])
        elif name == "start":
            yield from self._cross("start", gpus, ("chat",), rows=[1], dtypes=["float32"])
        elif name == "cold":
            yield from self._cross("cold", gpus, COLD_WORKLOADS, rows=[1], dtypes=["float32"])
            yield from self._cross("warm-up", gpus, ("chat",), rows=[1], dtypes=["float32"])
        elif name == "equal":
            yield from self._cross("gpu", gpus, pair, inputs="equal")
        elif name == "normal":
            yield from self._cross("gpu", ["cuda"], BASIC, inputs="normal")
        else:
            for vocab in SPOT_VOCABULARIES:
                for task in self._cross("gpu", ["cuda"], pair, rows=[1, 64]):
                    yield task._replace(cell=task.cell._replace(vocab=vocab))

    def _cross(
        self,
        measure: str,
        backends: Sequence[str],
        workloads: Sequence[str],
        *,
        rows: Sequence[int] | None = None,
        dtypes: Sequence[str] = DTYPES,
        inputs: str = "real",
    ) -> Iterator[Task]:
        """Workloads vary fastest, since they share their logits."""
        for backend, dtype, count, workload in itertools.product(backends, self.dtypes, self.rows, workloads):
            if (
                dtype in dtypes
                and count in (rows or self.rows)
                and (workload not in ("mixed", *AMONG_CHAT) or count == MIXED_ROWS)
            ):
                yield Task(measure, backend, Cell(workload, count, dtype, inputs, self.vocab))


def _needed_by(task: Task) -> list[Task]:
    """Our other times on the same backend, without which this task could not be judged."""
    if task.measure == "gpu":
        return [task._replace(cell=cell) for cell in task.cell.baselines()]
    return [task._replace(measure="gpu")] if task.cell.workload == "mixed" else []
