"""An explanation as a picture. This is the only module that needs matplotlib."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .trace import Trace, share

_KEPT, _DRAWN, _DROPPED, _FAINT = "#92b8dc", "#f2a541", "#b2182b", "#777777"
_LONGEST_LABEL = 28
_FONT = "DejaVu Sans"  # matplotlib ships it
# Whatever the user's style says, a token is neither TeX nor a formula.
_LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False, "family": _FONT, "fontsize": 9}


def _drawable(text: str) -> str:
    """Characters that the font lacks are spelled as in Python."""
    glyphs = font_manager.get_font(font_manager.findfont(_FONT)).get_charmap()
    return "".join(each if ord(each) in glyphs else ascii(each)[1:-1] for each in text)


def _short(text: str) -> str:
    text = _drawable(text)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _panel(axes: Axes, trace: Trace, index: int, columns: list[int]) -> None:
    state, summary = trace.states[index], trace.summaries[index]
    drawn = trace.token - trace.vocabulary.start
    colours = [_DRAWN if column == drawn else _KEPT for column in columns]
    axes.barh(range(len(columns)), state.p[columns], height=0.75, color=colours)
    beside: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "center"} | _LITERAL
    for place, column in enumerate(columns):
        if state.scores[column] > -np.inf:
            axes.text(0.04, place, share(state.p[column]), **beside)
        elif not index or trace.states[index - 1].scores[column] > -np.inf:
            axes.text(0.04, place, "dropped", color=_DROPPED, **beside)
    axes.set_title(_short(summary.name), loc="left", weight="bold", **_LITERAL)
    totals = f"{summary.survivors:,} left\nmass {share(summary.mass)}\nentropy {summary.entropy:.2f}"
    axes.set_xlabel(totals, loc="left", color=_FAINT, **_LITERAL)
    axes.set_xticks([])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(_FAINT)


def picture(trace: Trace, label: Callable[[int], str]) -> Figure:
    columns = trace.leading()
    tokens = [column + trace.vocabulary.start for column in columns]
    labels = [_short(label(token) or str(token)) for token in tokens]
    panel = 0.09 * max(13, *(len(_short(state.name)) for state in trace.states))  # inches; one scale for all
    width = max(panel * len(trace.states) + 0.09 * max(map(len, labels)) + 0.5, 6.5)
    figure = Figure(figsize=(width, 1.4 + 0.26 * len(columns)), dpi=130, layout="constrained")
    panels = figure.subplots(1, len(trace.states), sharex=True, sharey=True, squeeze=False)[0]
    for index, axes in enumerate(panels):
        _panel(axes, trace, index, columns)
    panels[0].set_yticks(range(len(columns)), labels, **_LITERAL)
    panels[0].set_ylim(len(columns) - 0.5, -0.5)
    panels[0].set_xlim(0, max(state.p.max() for state in trace.states) or 1)
    figure.suptitle(trace.headline(_short(label(trace.token))), **_LITERAL | {"fontsize": 11})
    return figure
