"""A table for each question that a user has. Each picks its cells, and is empty if the run has none."""

from __future__ import annotations

from .results import Results, Task
from .tables import batch, grouped, in_order, number, pivot, table
from .targets import one_read
from .workloads import AMONG_CHAT, BASIC, MIXED_ROWS

_BACKENDS = {"cuda": "CUDA", "vulkan": "Vulkan", "cpu": "CPU"}
_INPUTS = {"real": "real rows", "normal": "N(0, 2) rows", "equal": "all-equal rows"}
_MEASURES = {"after-head": "behind a head", "wall": "wall time", "from-numpy": "wall time from NumPy"}


def _section(question: str, lead: str, answer: str) -> str:
    return f"### {question}\n\n{lead}\n\n{answer}" if answer else ""


def _tasks(results: Results, measure: str) -> list[Task]:
    return in_order(results.asked(measure))


def _setup(task: Task) -> list[str]:
    cell = task.cell
    return [_BACKENDS[task.backend], cell.dtype, _INPUTS[cell.inputs], f"vocabulary {cell.vocab:,}"]


def _usual(results: Results) -> list[str]:
    """The setup that the others are compared with: the run's first backend and type, on real rows."""
    tasks = results.tasks("gpu")
    first = next((task for task in tasks if task.cell.inputs == "real"), tasks[0])
    return _setup(first._replace(cell=first.cell._replace(inputs="real", vocab=results.about["vocab"])))


def _changes(task: Task, usual: list[str]) -> list[str]:
    return [part for part in _setup(task) if part not in usual]


def _settings(task: Task) -> str:
    return f"**{task.cell.workload}**: {task.cell.spec.description}"


def gpu_time(results: Results) -> list[str]:
    sections = []
    if tasks := _tasks(results, "gpu"):
        usual = _usual(results)
        plain = [task for task in tasks if _setup(task) == usual]
        sections = [
            _speed(results, plain, usual),
            _setups(results, tasks, usual),
            _costs(results, plain, usual),
        ]
    lead = "µs of GPU time added, with CUDA and bfloat16, when the head has just flushed the cache."
    head = pivot(results, _tasks(results, "after-head"), _settings)
    return [*sections, _section("What does sampling add behind a model's head?", lead, head)]


def _speed(results: Results, plain: list[Task], usual: list[str]) -> str:
    tasks = [task for task in plain if task.cell.workload in BASIC]
    reads = {str(task.cell.rows): number(read) for task in tasks if (read := one_read(results, task))}
    lead = f"µs a step: {', '.join(usual)}."
    if reads:
        lead += f" Reading the logits once takes {' / '.join(reads.values())} µs"
        lead += f" at {' / '.join(reads)} rows."
    return _section("How fast is it with my settings?", lead, pivot(results, tasks, _settings))


def _setups(results: Results, tasks: list[Task], usual: list[str]) -> str:
    """Two workloads at two batch sizes, which are those that the grid has for every setup."""
    changed = [task for task in tasks if len(_changes(task, usual)) == 1]
    workloads = list(grouped(changed, lambda task: task.cell.workload))[:2]
    sizes = {task.cell.rows for task in changed}
    shown = [
        task
        for task in results.tasks("gpu")
        if task.cell.workload in workloads
        and task.cell.rows in (sizes & {1, 64} or sizes)
        and len(_changes(task, usual)) <= 1
    ]
    answer = pivot(
        results,
        shown,
        lambda task: "".join(_changes(task, usual)) or "No change",
        lambda task: f"{task.cell.workload}, {batch(task)}",
    )
    lead = f"µs a step, with one change at a time from {', '.join(usual)}."
    return _section("What does another type, backend or vocabulary change?", lead, answer)


def _costs(results: Results, plain: list[Task], usual: list[str]) -> str:
    def line(task: Task) -> str:
        name = task.cell.workload.removeprefix("one-")  # it shares a line with its chain
        return _settings(task._replace(cell=task.cell._replace(workload=name)))

    def column(task: Task) -> str:
        return f"1 row among {MIXED_ROWS - 1} of chat" if task.cell.workload in AMONG_CHAT else batch(task)

    extras = [task for task in plain if task.cell.workload not in BASIC]
    chat = [task for task in plain if task.cell.workload == "chat"]
    answer = pivot(results, chat + extras, line, column) if extras else ""
    lead = f"µs a call: {', '.join(usual)}."
    return _section("What do penalties, logprobs, slow chains and `verify` cost?", lead, answer)


def wall_time(results: Results) -> str:
    def line(task: Task) -> str:
        source = " from NumPy" * (task.measure == "from-numpy")
        return f"{_BACKENDS[task.backend]}{source}, {task.cell.workload}"

    tasks = [task for task in results.tasks() if task.measure in ("wall", "from-numpy")]
    dtype = tasks[0].cell.dtype if tasks else ""
    answer = pivot(results, [task for task in tasks if task.cell.dtype == dtype], line)
    return _section("How long does a call from Python take?", f"µs of wall time, with {dtype}.", answer)


def memory(results: Results) -> str:
    tasks = _tasks(results, "scratch")
    top_k = " or ".join(grouped(tasks, lambda task: str(task.cell.spec.params[0].top_k)))
    lead = f'For `plan="select"` with top-k {top_k}: the most that any measured backend and type took.'
    return _section(
        "How much memory does it take?", lead, pivot(results, tasks, lambda _: "Bytes of scratch")
    )


def start_up(results: Results) -> str:
    def column(task: Task) -> str:
        cold = "Empty caches" if task.cell.workload == "chat" else f"Then {task.cell.workload}"
        return {"start": "Kernels on disk", "cold": cold, "warm-up": "`warm_up()`, CPU s"}[task.measure]

    tasks = [task for task in results.tasks() if task.measure in ("start", "cold", "warm-up")]
    answer = pivot(results, tasks, lambda task: _BACKENDS[task.backend], column)
    lead = "Seconds. With empty caches, each new kind of request compiles its kernels, and `warm_up()` all."
    return _section("How long until the first token?", lead, answer)


def peer_wins(results: Results) -> str:
    """Every such cell of the run, whether or not another table shows it."""

    def line(task: Task) -> str:
        parts = [task.cell.workload, _INPUTS[task.cell.inputs], _MEASURES.get(task.measure)]
        parts += [_BACKENDS[task.backend] * (task.backend != "cuda")]
        parts += [f"vocabulary {task.cell.vocab:,}" * (task.cell.vocab != results.about["vocab"])]
        return ", ".join(filter(None, parts))

    rows = []
    for name, tasks in grouped(results.peer_wins(), line).items():
        sizes = "; ".join(
            f"{dtype}: {', '.join(str(task.cell.rows) for task in group)}"
            for dtype, group in grouped(tasks, lambda task: task.cell.dtype).items()
        )
        worst = min(tasks, key=lambda task: results.speedup(task) or 0)
        peer = results.fastest_peer(worst)
        assert peer
        times = f"{number(results.value(worst))} µs against {number(peer.value)} for {peer.name}"
        ratio = f"{number(speedup)}x" if (speedup := results.speedup(worst)) else ""
        rows.append([name, sizes, ratio, f"{batch(worst)}, {worst.cell.dtype}: {times}"])
    return table(["", "Batch sizes", "At worst", "The worst cell"], rows)
