"""A run as Markdown, for users."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from .results import FLOOR, OURS, UNITS, Record, Results, Task
from .targets import one_read
from .workloads import VOCABULARY, WORKLOADS

_INPUTS = {"real": "real rows", "normal": "N(0, 2) rows", "equal": "all-equal rows"}
_MEASURES = {
    "after-head": "GPU time added behind a model's head",
    "wall": "wall time",
    "from-numpy": "wall time from NumPy",
    "scratch": "scratch memory",
    "start": "first token, kernels on disk",
    "cold": "first token, empty caches",
    "warm-up": "`warm_up()`, empty caches",
}

_METHOD = """\
- Times run from logits to token. Ours is the public `Sampler.step` or `verify`, history push included, and
  a few rows of each cell are first compared with the CPU reference. A peer pays for the temperature,
  softmax or copy that it needs, and its fastest route counts. Much of our lead is in needing no softmax.
- Real rows are 64 rows of SmolLM2-135M-Instruct's logits, widened with draws from their own lowest 90% (or
  cut), plus N(0, 0.003) noise.
- CUDA GPU time is the median replay of a graph of 64 calls (1 row), 16 (to 8 rows) or 8, per call, by
  events. Vulkan GPU time is the dispatches of 50 steps in one submission, by the host's clock, per step.
  Wall time is the median eager call, until the tokens are Python ints.
- Cache: batches of up to 8 rows rotate over 64 rows (39 MB of float32 at a vocabulary of 151,936), which a
  large L2 can hold, as it would hold logits that a model has just written. Larger batches rotate over at
  least 512 rows (311 MB; 156 MB of bfloat16). At the small vocabularies, part of that fits in L2 too.
- Histories are synthetic: ids under Zipf's law, with an earlier phrase of 3 to 12 tokens repeated every 64.
  They are rewound between replays. Masks are on the device, one a row, and allow a random 7 tokens in 8.
  Drafts are each position's best token, and `draft_probs` is its softmax at T 1.
- Start-up is timed in a fresh process, from NumPy logits. With the kernels on disk, it runs from `import
  gpusample`, the vendor's library having started. With empty caches, chat runs from `import gpusample` and
  includes the vendor's start; nucleus, penalties and logprobs then follow in that process, each timed alone.
"""
_AFTER_HEAD = """\
- Behind a head, each call follows a product with 1,024 bfloat16 weights a token, and a copy that writes its
  logits. The time of the same graph without the sampler is taken off.
"""


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def caveats(results: Results) -> list[str]:
    """Why this run is not the whole, standard one."""
    about = results.about
    notes = [f"{backend} did not run: {reason}" for backend, reason in about.get("unavailable", {}).items()]
    if about.get("peers_from"):
        notes.append(f"FOR TUNING ONLY: the peers' times come from another run, {about['peers_from']}")
    if about["vocab"] != VOCABULARY:
        notes.append(f"The vocabulary is {about['vocab']:,}, not the usual {VOCABULARY:,}")
    if about.get("not_run"):
        notes.append(f"The run ended with {about['not_run']} cells left")
    timed = {record.who for record in results.records if record.value is not None}
    missing = [peer for peer in ("FlashInfer", "vLLM", "PyTorch") if peer not in timed]
    if missing and any(task.backend == "cuda" for task in results.tasks("gpu")):
        notes.append(f"Peers not timed: {', '.join(missing)}")
    return notes


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(str(entry).replace("|", "/") for entry in row) + " |" for row in rows]
    return (
        "\n".join(["| " + " | ".join(header) + " |", "|---" * len(header) + "|", *lines])
        if lines
        else "None."
    )


def series(results: Results, backend: str) -> dict[tuple[str, int, str], dict[str, list[Task]]]:
    """GPU times by (inputs, vocabulary, dtype), then by workload, in order of rows."""
    groups: dict[tuple[str, int, str], dict[str, list[Task]]] = defaultdict(lambda: defaultdict(list))
    for task in results.tasks("gpu"):
        cell = task.cell
        if task.backend == backend and cell.rows in results.about["rows"]:
            groups[cell.inputs, cell.vocab, cell.dtype][cell.workload].append(task)
    order = list(WORKLOADS)
    return {
        key: {name: sorted(group[name]) for name in sorted(group, key=order.index)}
        for key, group in groups.items()
    }


def across(tasks: list[Task], value: Callable[[Task], float | None]) -> str:
    values = [value(task) for task in tasks]
    return " / ".join(map(number, values)) if any(values) else ""


def _gpu_tables(results: Results) -> list[str]:
    columns: dict[str, Callable[[Task], float | None]] = {
        "FlashInfer": lambda task: results.value(task, "FlashInfer"),
        "vLLM": lambda task: results.value(task, "vLLM"),
        "PyTorch": lambda task: results.value(task, "PyTorch"),
        "Times faster": results.speedup,
    }
    parts = []
    for backend, title in (("cuda", "CUDA"), ("vulkan", "Vulkan")):
        for (inputs, vocab, dtype), group in series(results, backend).items():
            widest = max(group.values(), key=len)
            used = {name: get for name, get in columns.items() if any(across(t, get) for t in group.values())}
            rows = [
                [
                    name if len(tasks) == len(widest) else f"{name} ({rows_of(tasks)} rows)",
                    across(tasks, results.value),
                    *(across(tasks, get) for get in used.values()),
                ]
                for name, tasks in group.items()
            ]
            if limit := across(widest, lambda task: one_read(results, task)):
                rows.append(["one read of the logits", limit, *[""] * len(used)])
            parts.append(f"### {title}, {_INPUTS[inputs]}, {dtype}, vocabulary {vocab:,}")
            parts.append(_table([f"µs at {rows_of(widest)} rows", OURS, *used], rows))
    return parts


def rows_of(tasks: list[Task]) -> str:
    return " / ".join(str(task.cell.rows) for task in tasks)


def _named(record: Record | None) -> str:
    return f"{number(record.value)}, {record.name}" if record else ""


def _other_table(results: Results) -> str:
    rows = [
        [
            f"{_MEASURES[task.measure]}, {UNITS[task.measure]}",
            task.backend,
            task.cell,
            number(results.value(task)),
            _named(results.fastest_peer(task)),
            f"{number(floor.value)}, {floor.route}" if (floor := results.best(task, FLOOR)) else "",
        ]
        for task in results.tasks()
        if task.measure != "gpu"
    ]
    return _table(["Measure", "Backend", "Cell", OURS, "Fastest peer", "Floor"], rows)


def peer_wins(results: Results) -> list[Task]:
    return [task for task in results.tasks() if (results.speedup(task) or 1) < 1]


def facts_of(results: Results) -> list[str]:
    about = results.about
    facts = [f"{backend}: {device}" for backend, device in about.get("devices", {}).items()]
    facts += [
        f"An empty CUDA launch: {number(r.value)} µs" for r in results.records if r.route == "empty launch"
    ][:1]
    return facts


def markdown(results: Results) -> str:
    about = results.about
    versions = ", ".join(f"{name} {version}" for name, version in about.get("versions", {}).items())
    facts = [f"`{about['command']}`, {about.get('date')}", *facts_of(results), versions]
    wins = ([t, number(results.value(t)), _named(results.fastest_peer(t))] for t in peer_wins(results))
    errors = [[r.task, r.name, r.error] for r in results.errors()]
    used = {task.cell.workload for task in results.tasks()}
    parts = [
        "# Benchmark",
        "\n".join(f"- {fact}" for fact in [*facts, *(f"**{note}**" for note in caveats(results))]),
        "## GPU time",
        "Times faster is over the fastest peer; the other figures are µs.",
        *_gpu_tables(results),
        "## Wall time, memory and start-up",
        _other_table(results),
        "## Cells where a peer wins",
        _table(["Cell", OURS, "Peer"], wins),
        *(["## Errors", _table(["Cell", "Who", "Error"], errors)] if errors else []),
        "## Workloads",
        _table(
            ["Name", "Settings"],
            ([name, spec.description] for name, spec in WORKLOADS.items() if name in used),
        ),
        "## Method",
        _METHOD + _AFTER_HEAD * bool(results.tasks("after-head")),
    ]
    return "\n\n".join(parts)
