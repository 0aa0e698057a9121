"""An explanation as text."""

from collections.abc import Callable

from .trace import Trace, share


def _aligned(rows: list[tuple[str, ...]], sides: str) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (zip(row, sides, widths, strict=True) for row in rows)
    return "\n".join(
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in cells
    )


def table(trace: Trace, label: Callable[[int], str]) -> str:
    stages: list[tuple[str, ...]] = [("stage", "survivors", "mass", "entropy")]
    stages += [
        (name, f"{survivors:,}", share(mass), f"{entropy:.3f}")
        for name, survivors, mass, entropy in trace.summaries
    ]
    # The text comes last, since a terminal may give its characters any width.
    tokens: list[tuple[str, ...]] = [("token", "model p", "final p", "outcome", "")]
    for column in trace.leading():
        token = column + trace.vocabulary.start
        why = trace.why(column)
        outcome = f"dropped by {why}" if why else "drawn" if token == trace.token else "kept"
        first, last = trace.states[0].p[column], trace.states[-1].p[column]
        tokens.append((str(token), share(first), share(last), outcome, label(token)))
    parts = trace.headline(label(trace.token)), _aligned(stages, "<>>>"), _aligned(tokens, ">>><<")
    return "\n\n".join(parts)
