"""Run in a fresh process: prints the seconds to the first token, after the vendor library has started."""

import sys
import time
from typing import Any

import numpy as np


def command(label: str, vocab: int) -> list[str]:
    return [sys.executable, "-m", "benchmarks.first_token", label, str(vocab)]


def _start_vendor(backend: str, index: int) -> Any:
    """Returns the Kompute manager, which gpusample then adopts so that the start is not paid twice."""
    if backend == "vulkan":
        import kp

        return kp.Manager(index)
    import cupy

    cupy.cuda.Device(index).use()
    cupy.empty(1).get()
    return None


def _main(label: str, vocab: int) -> None:
    logits = np.random.default_rng(0).normal(0, 2, vocab).astype(np.float32)
    backend, index = label.split(":")
    manager = _start_vendor(backend, int(index))
    start = time.perf_counter()
    import gpusample as gs

    params = gs.SamplingParams(temperature=0.7, top_k=50, top_p=0.9)
    gs.sample(logits, params, backend=gs.get_device(label, manager=manager)).tolist()
    print(time.perf_counter() - start)


if __name__ == "__main__":
    _main(sys.argv[1], int(sys.argv[2]))
