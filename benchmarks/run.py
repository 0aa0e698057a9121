"""Runs the tasks. Whatever one raises is recorded, and the run goes on."""

from __future__ import annotations

import datetime
import gc
import os
import platform
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import gpusample as gs

from . import beside_transformers, cuda, first_token, graphs, peers, vulkan
from .head import behind_the_head, head_time
from .inputs import argument_sets
from .results import FLOOR, OURS, Record, Results, Task
from .rig import scratch_bytes, wall_time
from .workloads import BASIC, ROWS

_ROOT = Path(__file__).parent.parent
_COMPILE_SECONDS = 120


def measure_ours(task: Task) -> float:
    measure, backend, cell = task
    on_cuda = backend == "cuda"
    if backend == "cpu":
        return beside_transformers.wall_ours_cpu(cell)
    if measure == "gpu":
        return cuda.time_ours_cuda(*cell) if on_cuda else vulkan.time_ours_vulkan(*cell)
    if measure == "after-head":
        return cuda.added_by_ours(cell)
    if measure == "wall":
        return cuda.wall_ours_cuda(*cell) if on_cuda else vulkan.wall_ours_vulkan(*cell)
    if measure == "from-numpy":
        return vulkan.wall_ours_from_numpy(*cell)
    if measure == "scratch":
        return scratch_bytes(cell, backend, (argument_sets if on_cuda else vulkan.device_sets)(cell)[0])
    label = gs.get_device(backend).label
    if measure == "start":
        return first_token.cached_seconds(label, cell.vocab)
    measured = first_token.with_empty_caches(measure, label, cell.vocab)
    return float(measured[cell.workload] if measure == "cold" else measured)


def measure_route(task: Task, route: peers.Route) -> float:
    sets = argument_sets(task.cell)
    if task.measure == "gpu":
        return graphs.graph_time(route, sets, graphs.calls_for(task.cell.logit_rows))
    if task.measure == "after-head":
        both = behind_the_head(route, task.cell)
        return graphs.graph_time(both, sets, graphs.calls_for(task.cell.rows)) - head_time(task.cell)
    route(sets[0]).tolist()
    return wall_time(lambda given: route(given).tolist(), sets)


def _floors(task: Task) -> list[tuple[Task, str, Callable[[], float]]]:
    """A floor is filed under the chat task of its shape."""
    measure, backend, cell = task
    chat = task._replace(cell=cell._replace(workload="chat"))
    if (measure, backend, cell.inputs) == ("gpu", "cuda", "real") and cell.workload in BASIC:
        read = partial(cuda.time_one_read, cell.rows, cell.dtype, cell.vocab)
        nothing = task._replace(cell=chat.cell._replace(rows=0, dtype="float32", vocab=0))
        return [(chat, "one read", read), (nothing, "empty launch", cuda.time_empty_launch)]
    if (measure, backend, cell.rows) == ("wall", "cuda", 1):
        return [(chat, "bare launch and read", cuda.wall_empty_launch)]
    if (measure, backend, cell.rows) == ("wall", "vulkan", 1):
        return [(chat, "empty dispatch", vulkan.wall_empty_dispatch)]
    if measure == "from-numpy":
        return [(chat, "bare upload and dispatch", partial(vulkan.wall_bare_upload, cell.rows, cell.vocab))]
    return []


class Run:
    def __init__(self, results: Results, out: Path, with_peers: bool) -> None:
        self.results, self.out, self.with_peers = results, out, with_peers
        self.peers = peers.installed() if with_peers else []

    def all(self, tasks: list[Task], deadline: float) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        about = self.results.about
        about.update(date=str(datetime.date.today()), devices={}, unavailable={})
        for backend in dict.fromkeys(task.backend for task in tasks):
            try:
                info = gs.get_device(backend).info
                about["devices"][backend] = f"{info.name} ({info.driver})"
            except Exception as error:
                about["unavailable"][backend] = self._log(backend, error)
        tasks = [task for task in tasks if task.backend in about["devices"]]
        self._warm_caches(tasks)
        gc.freeze()  # or each full collection would walk PyTorch's and transformers' modules
        saved, about["not_run"] = 0.0, len(tasks)
        for task in tasks:
            if time.monotonic() > deadline:
                break
            self._task(task)
            about["not_run"] -= 1
            if time.monotonic() > saved + 1:
                self._save()
                saved = time.monotonic()
        gc.unfreeze()
        self._save()

    def _task(self, task: Task) -> None:
        self._attempt(task, OURS, "", partial(measure_ours, task))
        for home, name, floor in _floors(task):
            if not self.results.best(home, FLOOR):
                self._attempt(home, FLOOR, name, floor)
        if task.backend == "cpu" and self.with_peers:
            self._attempt(
                task, "transformers", "", partial(beside_transformers.wall_transformers_cpu, task.cell)
            )
        elif self._has_peers(task):
            for peer in self.peers:
                self._peer(task, peer)

    def _has_peers(self, task: Task) -> bool:
        # Other batch sizes are there only as baselines for verify.
        asked = self.results.about.get("rows", ROWS)
        return (
            task.backend == "cuda"
            and task.measure in ("gpu", "wall", "after-head")
            and task.cell.rows in asked
        )

    def _peer(self, task: Task, peer: str) -> None:
        try:
            routes = peers.routes(peer, task.cell)
        except Exception as error:
            self.results.add(Record(task, peer, "", None, self._log(f"{peer}: {task}", error)))
            return
        for name, route in routes.items():
            self._attempt(task, peer, name, partial(measure_route, task, route))

    def _attempt(self, task: Task, who: str, route: str, measure: Callable[[], float]) -> None:
        start, value, problem = time.perf_counter(), None, None
        try:
            value = round(measure(), 3)
        except Exception as error:
            problem = self._log(f"{who} {route}: {task}", error)
        self.results.add(Record(task, who, route, value, problem, round(time.perf_counter() - start, 3)))

    def _log(self, subject: str, error: Exception) -> str:
        with (self.out / "errors.log").open("a") as log:
            print(f"== {subject}", "".join(traceback.format_exception(error)), sep="\n", file=log)
        return " ".join(f"{type(error).__name__}: {error}".split())[:300]

    def _save(self) -> None:
        self.results.about["versions"] = _versions()
        self.results.save(self.out / "results.json")

    def _warm_caches(self, tasks: list[Task]) -> None:
        """Fills the compilers' disk caches from parallel processes, which end before anything is timed."""
        commands = [
            first_token.command("cached", gs.get_device(task.backend).label, task.cell.vocab)
            for task in tasks
            if task.measure == "start"
        ]
        if "vLLM" in self.peers:
            commands += _vllm_commands([task for task in tasks if self._has_peers(task)])
        start = time.monotonic()
        with (
            (self.out / "warm-up.log").open("w") as log,
            ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool,
        ):
            for command in commands:  # what one leaves undone is compiled when its cell runs
                pool.submit(
                    subprocess.run, command, cwd=_ROOT, stdout=log, stderr=log, timeout=_COMPILE_SECONDS
                )
        self.results.about["warm_up_seconds"] = round(time.monotonic() - start, 1)


def _vllm_commands(tasks: list[Task]) -> list[list[str]]:
    """One process for each group of kernels that Triton compiles apart."""
    same_kernels = {"wide": "chat", "flat": "nucleus"}
    groups: dict[tuple[int, str, int], set[int]] = {}
    for _, _, cell in tasks:
        workload = same_kernels.get(cell.workload, cell.workload)
        if workload in ("chat", "nucleus"):
            part = (cell.rows > 1) + (cell.rows > 64)
            groups.setdefault((cell.vocab, workload, part), set()).add(cell.rows)
    return [
        [sys.executable, "-m", "benchmarks.peers", str(vocab), workload, *map(str, sorted(rows))]
        for (vocab, workload, _), rows in groups.items()
    ]


def _versions() -> dict[str, Any]:
    """Of what the run has loaded."""
    names = ("gpusample", "numpy", "cupy", "kp", "torch", "triton", "flashinfer", "vllm", "transformers")
    loaded = {
        name: str(getattr(sys.modules[name], "__version__", "?")) for name in names if name in sys.modules
    }
    return {"Python": platform.python_version(), **loaded}
