"""The stored form of a sequence. Every version that was released must stay readable."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from .errors import ParameterError
from .inputs import values
from .params import SamplingParams

VERSION = 1
_KEYS = ("params", "seed", "prompt", "tokens", "checksum")


class Snapshot(NamedTuple):
    params: SamplingParams
    seed: int
    prompt: list[int]
    tokens: list[int]


def write(snapshot: Snapshot) -> dict[str, Any]:
    # Defaults are left out, so that a parameter added later changes no checksum.
    defaults = SamplingParams().to_dict()
    params = {name: value for name, value in snapshot.params.to_dict().items() if value != defaults[name]}
    # Seeds are text, since JavaScript would round a 64-bit number.
    if "seed" in params:
        params["seed"] = str(params["seed"])
    content = {
        "params": params,
        "seed": str(snapshot.seed),
        "prompt": snapshot.prompt,
        "tokens": snapshot.tokens,
    }
    checksum = zlib.crc32(json.dumps(content, sort_keys=True).encode())
    return {"version": VERSION, **content, "checksum": checksum}


def _damaged(cause: object) -> ParameterError:
    return ParameterError("snapshot", f"the snapshot is damaged: {cause}")


def _seed(text: Any) -> int:
    if not isinstance(text, str) or not text.isdecimal() or len(text) > 20:
        raise ParameterError("seed", f"seed must be a number written as text, not {values.brief(text)}")
    return values.integer("seed", int(text), 0, 2**64 - 1)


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
        snapshot = Snapshot(SamplingParams.from_dict(params), _seed(stored["seed"]), prompt, tokens)
    except ParameterError as error:
        raise _damaged(error) from None
    if write(snapshot)["checksum"] != stored["checksum"]:
        raise _damaged("its content does not match its checksum")
    return snapshot
