"""Draws docs/filters.png: what each filter keeps of one real row. Needs matplotlib."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import gpusample as gs

ROOT = Path(__file__).parent.parent
SHOWN = 50
KEPT, DROPPED = "#2166ac", "#cfcfcf"
PANELS: list[dict[str, Any]] = [
    {"top_k": 10},
    {"top_p": 0.65},
    {"min_p": 0.05},
    {"typical_p": 0.2},
    {"top_n_sigma": 1.0},
    {"epsilon_cutoff": 0.01},
    {"eta_cutoff": 0.1},
    {"xtc_probability": 1, "xtc_threshold": 0.05},
    {"temperature": 0.8, "top_p": 0.65},
]


def open_ended_row() -> Any:
    """The row whose best token is the least likely. Where one is all but certain, filters agree."""
    rows = np.load(ROOT / "tests/data/smollm2_logits.npy")
    return rows[gs.probs(rows, backend="cpu").max(axis=1).argmin()]


def main() -> None:
    row = open_ended_row()
    order = np.argsort(-row, kind="stable")
    before, ranks = gs.probs(row, backend="cpu")[0, order], np.arange(1, SHOWN + 1)
    figure = Figure(figsize=(11, 7), layout="constrained")
    grid: Any = figure.subplots(3, 3, sharex=True, sharey=True)
    for axes, settings in zip(grid.flat, PANELS, strict=True):
        kept = gs.filter_logits(row, gs.SamplingParams(**settings), backend="cpu")[0, order] > -np.inf
        axes.bar(ranks, before[:SHOWN], color=np.where(kept[:SHOWN], KEPT, DROPPED), log=True)
        axes.set_title(", ".join(f"{name}={value}" for name, value in settings.items()), fontsize=11)
        summary = f"keeps {kept.sum():,} tokens\n{before[kept].sum():.0%} of the mass"
        axes.text(0.97, 0.93, summary, transform=axes.transAxes, ha="right", va="top", color=KEPT)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"What each filter keeps (blue) of one row of SmolLM2-135M-Instruct, {len(row):,} tokens")
    figure.supxlabel(f"rank (the first {SHOWN})")
    figure.supylabel("the model's probability")
    figure.savefig(ROOT / "docs/filters.png", dpi=100)


if __name__ == "__main__":
    main()
