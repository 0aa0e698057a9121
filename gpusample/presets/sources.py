"""Every reader, and what can be said of a key that none of them knows."""

import difflib

from ..errors import ParameterError
from ..inputs import values
from . import hf, koboldcpp, llama_cpp, lm_studio, ollama, openai, sillytavern, webui
from .keys import TABLE, plain
from .source import Reading, Source

_MODULES = (hf, openai, llama_cpp, ollama, sillytavern, webui, koboldcpp, lm_studio)
SOURCES: dict[str, Source] = {module.SOURCE.name: module.SOURCE for module in _MODULES}
_OTHERS = {plain(key): key for source in SOURCES.values() for key in source.others.split()}
_KNOWN = _OTHERS | {plain(key): key for setting in TABLE for key in setting.keys}
_MOST_DOUBTS = 20  # looking for the nearest key is slow


def doubts(reading: Reading) -> list[ParameterError]:
    """About the keys that had no effect, and are not known to be the caller's job."""
    unknown = [key for key in reading.unknown if not (isinstance(key, str) and plain(key) in _OTHERS)]
    found = [_unknown(key) for key in unknown[:_MOST_DOUBTS]]
    if rest := unknown[_MOST_DOUBTS:]:
        found.append(ParameterError(str(rest[0]), f"{len(rest)} more keys are not known"))
    return found + [ParameterError(key, f"{key} has no effect: {why}") for key, why in reading.idle.items()]


def _unknown(key: object) -> ParameterError:
    name = key if isinstance(key, str) else values.brief(key)
    nearest = difflib.get_close_matches(plain(name[:100]), _KNOWN, n=1, cutoff=0.7)
    hint = f"; did you mean {_KNOWN[nearest[0]]}?" if nearest else ""
    return ParameterError(name, f"{values.brief(key)} is not a known key{hint}")
