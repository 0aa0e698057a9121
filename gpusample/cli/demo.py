"""`gpusample demo`."""

import argparse
import statistics
import time
from importlib import resources
from typing import Any

import numpy as np

from ..engine.dispatch import devices
from ..params import SamplingParams
from ..sampler import Sampler
from .info import describe

# The data holds the text of every token that this top_k can keep.
_PARAMS = SamplingParams(temperature=0.9, top_k=50, top_p=0.9, seed=7)
_STEPS = 16
_STEPS_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def _load() -> tuple[Any, dict[int, str]]:
    with (resources.files("gpusample") / "data" / "demo.npz").open("rb") as file, np.load(file) as data:
        return data["logits"], dict(zip(data["ids"].tolist(), data["texts"].tolist(), strict=True))


def _draw(logits: Any, backend: str) -> tuple[list[list[int]], float]:
    """Each row's tokens, and the seconds of a step. The median leaves out the first step's compilation."""
    seconds = []
    with Sampler(logits.shape[1], backend=backend) as sampler:
        sequences = [sampler.add(_PARAMS) for _ in logits]
        for _ in range(_STEPS):
            started = time.perf_counter()
            sampler.step(logits, sequences).tolist()
            seconds.append(time.perf_counter() - started)
        return [sequence.tokens for sequence in sequences], statistics.median(seconds)


def run(args: argparse.Namespace) -> int:
    logits, texts = _load()
    rows, width = logits.shape
    print(f"{rows} rows of {width:,} logits from SmolLM2-135M-Instruct, each sampled {_STEPS} times with")
    print(f"{_PARAMS}\n", flush=True)

    drawn = {}
    for info in devices():
        print(describe(info), flush=True)
        if info.available:
            drawn[info.label], seconds = _draw(logits, info.label)
            for row, tokens in enumerate(drawn[info.label]):
                shown = "  ".join(f"{token} {texts.get(token)!a}" for token in tokens[:_STEPS_SHOWN])
                print(f"  row {row}:  {shown} ...")
            print(f"  {seconds * 1e3:.3f} ms a step, from logits on the host to tokens on the host")
        print()

    differing = [label for label, tokens in drawn.items() if tokens != drawn["cpu:0"]]
    if differing:
        print(f"{', '.join(differing)} drew other tokens than the CPU. That is a bug; please report it.")
    elif len(drawn) > 1:
        print(f"{', '.join(drawn)} agree on all {rows * _STEPS} tokens.")
    else:
        print("Only the CPU works here, so there is nothing to compare it with.")
    return 1 if differing else 0
