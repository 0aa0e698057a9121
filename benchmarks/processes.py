"""Runs a function on the ranks of a gloo group, each a real process on this machine."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

_PATIENCE = 600  # seconds
DIED = "died"


def _rank(rank: int, count: int, store: str, pipe: Connection, work: Callable[..., Any], given: Any) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = timedelta(seconds=_PATIENCE)
    dist.init_process_group("gloo", store, timeout, count, rank)
    try:
        pipe.send((work(*given), None))
    except BaseException:
        pipe.send((None, f"rank {rank}: {traceback.format_exc()}"))
    else:
        pipe.recv()  # a rank that left early would look dead to the others


def on_ranks(count: int, work: Callable[..., Any], *given: Any) -> list[Any]:
    """What `work(*given)` returns on each rank, or DIED."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])  # which takes seconds to import
    processes, pipes, answers = [], [], []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(count):
                ours, theirs = context.Pipe()
                store = Path(folder, "store").as_uri()
                process = context.Process(target=_rank, args=(rank, count, store, theirs, work, given))
                process.start()
                theirs.close()
                processes.append(process)
                pipes.append(ours)
            for rank, pipe in enumerate(pipes):
                if not pipe.poll(_PATIENCE):
                    raise TimeoutError(f"rank {rank} hangs")
                try:
                    answers.append(pipe.recv())
                except EOFError:
                    answers.append((DIED, None))
        finally:
            for process in processes:
                process.kill()
                process.join()
    if failures := [failure for _, failure in answers if failure]:
        raise RuntimeError("\n".join(failures))
    return [answer for answer, _ in answers]
