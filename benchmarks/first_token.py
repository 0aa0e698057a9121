"""Start-up times, each taken in a fresh process, which is this module run as a program."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

# The requests of a cold start, in turn.
COLD_WORKLOADS = ("chat", "nucleus", "penalties", "logprobs")
_CACHE_FOLDERS = (
    "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "__GL_SHADER_DISK_CACHE_PATH",
    "MESA_SHADER_CACHE_DIR",
    "XDG_CACHE_HOME",
)


def command(mode: str, label: str, vocab: int) -> list[str]:
    return [sys.executable, "-m", "benchmarks.first_token", mode, label, str(vocab)]


def _run(mode: str, label: str, vocab: int, environment: dict[str, str]) -> Any:
    root = Path(__file__).parent.parent
    child = subprocess.run(
        command(mode, label, vocab),
        cwd=root,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    if child.returncode:
        raise RuntimeError(f"exit status {child.returncode}: {child.stderr.strip()[-300:]}")
    return json.loads(child.stdout.splitlines()[-1])


def cached_seconds(label: str, vocab: int) -> float:
    """To the first token, with the kernels on disk and the vendor's library started."""
    return float(_run("cached", label, vocab, {}))


@cache
def with_empty_caches(mode: str, label: str, vocab: int) -> Any:
    """For "cold", the seconds of each of COLD_WORKLOADS; for "warm-up", the CPU seconds of `warm_up`."""
    with tempfile.TemporaryDirectory() as folder:
        return _run(mode, label, vocab, dict.fromkeys(_CACHE_FOLDERS, folder))


def _start_vendor(label: str) -> Any:
    """Returns the Kompute manager, which gpusample then adopts so that the start is not paid twice."""
    backend, index = label.split(":")
    if backend == "vulkan":
        import kp

        return kp.Manager(int(index))
    import cupy

    cupy.cuda.Device(int(index)).use()
    cupy.empty(1).get()
    return None


def _measure(mode: str, label: str, vocab: int) -> Any:
    import numpy as np

    logits = np.random.default_rng(0).normal(0, 2, vocab).astype(np.float32)
    manager = _start_vendor(label) if mode == "cached" else None
    start = time.perf_counter()
    import gpusample as gs

    from .workloads import row_params

    seconds = {}
    with gs.Sampler(vocab, backend=gs.get_device(label, manager=manager)) as sampler:
        if mode == "warm-up":
            start = time.process_time()
            sampler.warm_up()
            return time.process_time() - start
        for workload in COLD_WORKLOADS if mode == "cold" else ("chat",):
            sampler.step(logits, [sampler.add(row_params(workload, 0), [1, 2, 3])]).tolist()
            seconds[workload], start = time.perf_counter() - start, time.perf_counter()
    return seconds if mode == "cold" else seconds["chat"]


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
