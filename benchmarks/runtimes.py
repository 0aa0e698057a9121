"""Times Vulkan's direct runtime beside Kompute, in one process, taking turns. Kompute must be installed.

python -m benchmarks.runtimes
"""

from __future__ import annotations

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

import gpusample as gs
from gpusample.backends.vulkan.device import RUNTIMES, list_devices, open_device

from .workloads import VOCABULARY, WORKLOADS

CHAT = WORKLOADS["chat"].params[0].replace(seed=1)
TARGET = 1.2
Call = Callable[[], object]


def submission(device: Any) -> Call:
    """One word is copied: all that differs between the runtimes, and little else."""
    queue = device.queue()
    return partial(queue.copy, queue.allocate(4), 0, queue.allocate(4), 0, 1)


def step(device: Any, rows: int, vocab: int) -> Call:
    logits = np.random.default_rng(0).normal(0, 2, (rows, vocab)).astype(np.float32)
    sampler = gs.Sampler(vocab, backend=device)
    sequences = [sampler.add(CHAT) for _ in logits]
    if sampler.step(logits, sequences).tolist() != gs.sample(logits, CHAT, backend="cpu").tolist():
        raise SystemExit(f"The {device.info.runtime} runtime drew wrong tokens.")
    return lambda: sampler.step(logits, sequences).tolist()


def first_step(device: Any) -> Call:
    """It records its commands."""
    logits = np.random.default_rng(0).normal(0, 2, 1000).astype(np.float32)

    def call() -> object:
        with gs.Sampler(len(logits), backend=device) as sampler:
            return sampler.step(logits, [sampler.add(CHAT)]).tolist()

    return call


CASES: dict[str, Callable[[Any], Call]] = {
    "A bare submission": submission,
    "A step, 1 x 1,000": partial(step, rows=1, vocab=1000),
    f"A step, 1 x {VOCABULARY:,}": partial(step, rows=1, vocab=VOCABULARY),
    f"A step, 32 x {VOCABULARY:,}": partial(step, rows=32, vocab=VOCABULARY),
    "A new sampler's first step": first_step,
}


def times_in_turn(calls: list[Call], seconds: float) -> list[list[float]]:
    """In µs. A turn is ten calls, since a GPU takes a while to change between two open devices."""
    times: list[list[float]] = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while not times[0] or time.perf_counter() < end:
        for call, taken in zip(calls, times, strict=True):
            call()
            for _ in range(10):
                start = time.perf_counter()
                call()
                taken.append((time.perf_counter() - start) * 1e6)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="vulkan", help="such as vulkan:1")
    parser.add_argument("--seconds", type=float, default=2, help="for each line")
    args = parser.parse_args()
    info, devices = list_devices()[gs.get_device(args.backend).info.index], []
    for runtime in RUNTIMES:
        with mock.patch.dict(os.environ, GPUSAMPLE_VULKAN=runtime):
            devices.append(open_device(info))
    print(f"{info.name}; {info.driver}. Wall time from NumPy logits; the target is a ratio of {TARGET}.\n")
    print(
        "| | Kompute, median µs | Direct | Ratio | Kompute, least µs | Direct | Ratio |\n" + "|---" * 7 + "|"
    )
    for name, case in CASES.items():
        times = times_in_turn(list(map(case, devices)), args.seconds)
        pairs = [statistics.median(each) for each in times], [min(each) for each in times]
        cells = (f"{kompute:.0f} | {direct:.0f} | {direct / kompute:.2f}" for kompute, direct in pairs)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
