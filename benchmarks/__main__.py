"""Times gpusample beside every installed peer, and writes results.json, results.md and chart.png.

Needs PyTorch, transformers and matplotlib. For the peers: pip install flashinfer-python vllm
"""

from __future__ import annotations

import argparse
import math
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from . import report
from .grid import BACKENDS, SECTIONS, Selection
from .results import FLOOR, OURS, Results
from .summary import summary
from .workloads import DTYPES, ROWS, VOCABULARY, WORKLOADS


def _names(choices: Sequence[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(choices)}")
        return text.split(",")

    return parse


def _counts(text: str) -> list[int]:
    if not all(part.isdecimal() and int(part) for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive numbers")
    return [int(part) for part in text.split(",")]


def _saved(text: str) -> Results:
    try:
        return Results.load(Path(text))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"{text} is not a saved run: {error!r}") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog="Lists are separated by commas."
    )
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/benchmarks"), help="folder to write to (%(default)s)")
    add(
        "--only",
        type=_names([*SECTIONS, *WORKLOADS]),
        default=(),
        help=f"sections ({', '.join(SECTIONS)}) and workloads ({', '.join(WORKLOADS)}); "
        "workloads alone mean the section real",
    )
    add("--rows", type=_counts, default=ROWS, help="batch sizes (1,8,64,256)")
    add("--dtypes", type=_names(DTYPES), default=DTYPES, help=",".join(DTYPES))
    add("--backends", type=_names(BACKENDS), default=BACKENDS, help=",".join(BACKENDS))
    add("--vocab", type=int, default=VOCABULARY, help="vocabulary, at least 512 (%(default)s)")
    add("--max-seconds", type=float, default=math.inf, help="start no cell after this long")
    source = parser.add_mutually_exclusive_group().add_argument
    source("--no-peers", action="store_true", help="time only gpusample")
    source(
        "--peers-from", type=_saved, metavar="JSON", help="for tuning: take the peers' times from a saved run"
    )
    source(
        "--render", type=_saved, metavar="JSON", help="measure nothing; write a saved run's page and chart"
    )
    return parser


def _borrow_peers(results: Results, saved: Results) -> None:
    results.about["peers_from"] = (
        f"{saved.about['date']}, {saved.about['devices'].get('cuda', 'no CUDA device')}"
    )
    for record in saved.records:
        if record.who not in (OURS, FLOOR) and not record.error:
            results.add(record._replace(seconds=0))


def main(arguments: list[str]) -> int:
    """Returns 1 if one of gpusample's own cells raised or none ran. A missed target is only reported."""
    start, parser = time.monotonic(), _parser()
    options = parser.parse_args(arguments)
    tasks = Selection(options.only, options.rows, options.dtypes, options.backends, options.vocab).tasks()
    if options.vocab < 512:
        parser.error("--vocab must be at least 512")
    if not tasks:
        parser.error("no cell matches all of --only, --rows, --dtypes and --backends")
    options.out.mkdir(parents=True, exist_ok=True)
    results = options.render
    if results is None:
        from .run import Run  # rendering needs no PyTorch

        command = shlex.join(["python", "-m", "benchmarks", *arguments])
        results = Results({"command": command, "vocab": options.vocab, "rows": list(options.rows)})
        if options.peers_from:
            _borrow_peers(results, options.peers_from)
        with_peers = not (options.no_peers or options.peers_from)
        Run(results, options.out, with_peers).all(tasks, start + options.max_seconds)
    print(summary(results), flush=True)
    drawn = False
    try:
        from . import chart

        drawn = chart.draw(results, options.out / "chart.png")
    finally:  # a missing matplotlib loses only the chart
        (options.out / "results.md").write_text(report.markdown(results, drawn), "utf-8")
    return int(not results.tasks() or any(record.who == OURS for record in results.errors()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
