"""The stored form of a sequence. Every version that was released must stay readable."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .errors import ParameterError
from .inputs import values
from .inputs.calls import read_history
from .params import SamplingParams
from .rules.exact import LARGEST_SCORE
from .rules.history import NO_VALUES, History
from .rules.recipe import recipe_of

VERSION = 2  # which adds the running values. A snapshot without them stays at 1, for older readers.
_KEYS = ("params", "seed", "prompt", "tokens", "checksum")


class Snapshot(NamedTuple):
    params: SamplingParams
    seed: int
    history: History
    prompt_length: int


def write(snapshot: Snapshot) -> dict[str, Any]:
    # Defaults are left out, so that a parameter added later changes no checksum.
    defaults = SamplingParams().to_dict()
    params = {name: value for name, value in snapshot.params.to_dict().items() if value != defaults[name]}
    # Seeds are text, since JavaScript would round a 64-bit number.
    if "seed" in params:
        params["seed"] = str(params["seed"])
    tokens, split = snapshot.history.tokens.tolist(), snapshot.prompt_length
    content: dict[str, Any] = {
        "params": params,
        "seed": str(snapshot.seed),
        "prompt": tokens[:split],
        "tokens": tokens[split:],
    }
    if recipe_of(snapshot.params).running:
        content["running"] = snapshot.history.values_of_last(len(tokens) - split).tolist()
    checksum = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    return {"version": 2 if "running" in content else 1, **content, "checksum": checksum}


def _damaged(cause: object) -> ParameterError:
    return ParameterError("snapshot", f"the snapshot is damaged: {cause}")


def _seed(text: Any) -> int:
    if not isinstance(text, str) or not text.isdecimal() or len(text) > 20:
        raise ParameterError("seed", f"seed must be a number written as text, not {values.brief(text)}")
    return values.integer("seed", int(text), 0, 2**64 - 1)


def _running(stored: Any, count: int) -> Any:
    pairs = [
        values.items("running", pair, "two numbers", 2) for pair in values.items("running", stored, "pairs")
    ]
    if [len(pair) for pair in pairs] != [2] * count:
        raise ParameterError("running", "running must hold two numbers for each accepted token")
    largest = float(LARGEST_SCORE)
    numbers = [values.real("running", number, -largest, largest) for pair in pairs for number in pair]
    return np.array(numbers, np.float32).reshape(-1, 2)


def read(stored: Any) -> Snapshot:
    if not isinstance(stored, Mapping):
        raise _damaged(f"it is {type(stored).__name__}, not the dict that Sequence.snapshot returns")
    version = stored.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(f"its version is {values.brief(version)}")
    if version > VERSION:
        raise ParameterError(
            "snapshot",
            f"the snapshot has version {values.brief(version)}, and this gpusample reads up to {VERSION}; "
            "upgrade gpusample",
        )
    if missing := [key for key in _KEYS if key not in stored]:
        raise _damaged(f"it has no {missing[0]!r}")
    try:
        params = stored["params"]
        if isinstance(params, Mapping) and "seed" in params:
            params = {**params, "seed": _seed(params["seed"])}
        prompt, tokens = (list(values.token_ids(key, stored[key])) for key in ("prompt", "tokens"))
        params = SamplingParams.from_dict(params)
        running = _running(stored.get("running"), len(tokens)) if recipe_of(params).running else NO_VALUES
        history = History(read_history(prompt, tokens)[0], running)
        snapshot = Snapshot(params, _seed(stored["seed"]), history, len(prompt))
    except ParameterError as error:
        raise _damaged(error) from None
    expected = write(snapshot)
    if version != expected["version"]:
        raise _damaged(f"its content is that of version {expected['version']}, not {version}")
    if expected["checksum"] != stored["checksum"]:
        raise _damaged("its content does not match its checksum")
    return snapshot
