"""GPU time on real rows beside the fastest peer: a panel for each batch size."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .results import Results, Task
from .tables import number
from .workloads import BASIC, Cell

_SERIES = {"gpusample, CUDA": "#1f63b5", "gpusample, Vulkan": "#8fbbe8", "fastest peer, CUDA": "#a3a3a3"}
_BAR = 0.27


def draw(results: Results, path: Path) -> bool:
    """Returns whether the run had anything to draw."""
    about = results.about
    cells = [
        task.cell
        for task in results.asked("gpu")
        if (task.cell.inputs, task.cell.vocab) == ("real", about["vocab"])
        and task.cell.workload in BASIC[:-1]  # the sort plan is not what a user gets
        and results.value(task)
    ]
    if not cells:
        return False
    cells = [cell for cell in cells if cell.dtype == cells[0].dtype]
    workloads = [name for name in BASIC if any(cell.workload == name for cell in cells)]
    batch_sizes = sorted({cell.rows for cell in cells})
    size = max(8, 3 * len(batch_sizes)), 1.9 + 0.6 * len(workloads)
    figure = Figure(figsize=size, dpi=130, layout="constrained")
    panels = figure.subplots(1, len(batch_sizes), sharey=True, squeeze=False)[0]
    for panel, rows in zip(panels, batch_sizes, strict=True):
        _panel(panel, results, [cells[0]._replace(workload=name, rows=rows) for name in workloads])
    panels[0].set_yticks(range(len(workloads)), workloads)
    panels[0].invert_yaxis()
    devices = about["devices"]
    card = (devices.get("cuda") or devices["vulkan"]).split(" (")[0]
    title = "GPU time from logits to token, in µs (less is better)\n"
    title += f"{card}, real {cells[0].dtype} rows, vocabulary {about['vocab']:,}"
    figure.suptitle(title + "\nFor tuning only: peers from another run" * bool(about.get("peers_from")))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)
    return True


def _bars(results: Results, cell: Cell) -> list[tuple[float | None, str]]:
    """Each series' value, and the words after it."""
    task = Task("gpu", "cuda", cell)
    peer, speedup = results.fastest_peer(task), results.speedup(task)
    verdict = (
        "" if not speedup else f"{speedup:.1f}x faster" if speedup >= 1 else f"{1 / speedup:.2f}x slower"
    )
    return [
        (results.value(task), verdict),
        (results.value(task._replace(backend="vulkan")), ""),
        (peer.value, peer.who) if peer else (None, ""),
    ]


def _panel(panel: Any, results: Results, cells: list[Cell]) -> None:
    groups = [_bars(results, cell) for cell in cells]
    for index, (series, colour) in enumerate(_SERIES.items()):
        present = [(place, *group[index]) for place, group in enumerate(groups) if group[index][0]]
        if present:
            places, values, words = zip(*present, strict=True)
            bars = panel.barh(
                [p + (index - 1) * _BAR for p in places], values, _BAR, color=colour, label=series
            )
            labels = [f"{number(value)}  {word}" for value, word in zip(values, words, strict=True)]
            panel.bar_label(bars, labels, padding=3, fontsize=8, fontweight="normal" if index else "bold")
    panel.set_title(f"{cells[0].rows} row{'s' * (cells[0].rows > 1)}", loc="left", fontweight="bold")
    panel.set_xlim(0, 1.55 * max(value or 0 for group in groups for value, _ in group))
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(axis="y", length=0)
