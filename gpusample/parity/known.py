"""Small inputs of kinds that broke other samplers."""

import json
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..params import SamplingParams
from .trial import Case, Trial

KNOWN = json.loads(Path(__file__).with_name("known.json").read_text())


class Known(NamedTuple):
    logits: Any
    params: SamplingParams
    prompt: list[int]
    accepted: list[int]
    options: dict[str, Any]  # for `step`


def read(entry: dict[str, Any]) -> Known:
    options = {
        name: np.array(entry[name], dtype)
        for name, dtype in (("mask", bool), ("unconditional", np.float32))
        if name in entry
    }
    logits = np.array([[float(logit) for logit in entry["logits"]]], np.float32)
    params = SamplingParams.from_dict({"seed": 7, **entry["params"]})
    return Known(logits, params, entry.get("prompt", []), entry.get("accepted", []), options)


def _of_width(width: int, trial: Trial) -> None:
    sampler = trial.sampler(width)
    for logits, params, prompt, accepted, options in map(read, KNOWN["cases"]):
        if logits.shape[1] == width:
            with sampler.add(params, prompt, tokens=accepted) as sequence:
                trial.step(sampler, logits, [sequence], accept=False, return_probs=True, **options)
                trial.step(sampler, logits, [sequence], **options)


CASES: dict[str, Case] = {
    f"{width}-tokens": partial(_of_width, width)
    for width in sorted({len(entry["logits"]) for entry in KNOWN["cases"]})
}
