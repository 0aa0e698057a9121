"""Files of settings: their three formats, and which program a file is from."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import GpuSampleError, ParameterError
from ..inputs import values
from ..rules.declared import FIELDS
from . import ollama
from .keys import plain
from .request import member
from .source import Source
from .sources import SOURCES

OWN = "gpusample"
NAMES = (OWN, *SOURCES)
PASS_SOURCE = "pass source="
MAX_FILE_BYTES = 16 << 20
MAX_YAML_BYTES = 64 << 10  # PyYAML is slow


def checked_path(path: object) -> Path:
    if (
        not isinstance(path, str | os.PathLike)
        or not isinstance(name := os.fspath(path), str)
        or "\0" in name
    ):
        raise values.refusal("path", "the path of a file", path)
    return Path(name)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ParameterError as error:
        raise ParameterError(error.name, f"{path}: {error}") from None


def _is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def load(path: Path, source: str | None) -> dict[Any, Any]:
    """YAML goes by the file's suffix, and a Modelfile by its instructions."""
    most = MAX_YAML_BYTES if _is_yaml(path) else MAX_FILE_BYTES
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise ParameterError("path", f"cannot read {path}: {error.strerror}") from None
    if len(data) > most:
        raise ParameterError("path", f"{path} is larger than the limit of {most} bytes")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise ParameterError("path", f"{path} is not text in UTF-8 or UTF-16: {error}") from None

    kind = "JSON"
    parse: Callable[[str], Any] = json.loads
    if _is_yaml(path):
        kind, parse = "YAML", _parse_yaml
    elif source in (None, "ollama") and ollama.is_modelfile(path.name, text):
        kind, parse = "as a Modelfile", ollama.Modelfile
    try:
        document = parse(text.replace("\r\n", "\n").replace("\r", "\n"))
    except (ValueError, RecursionError) as error:
        raise ParameterError("path", f"{path} is not valid {kind}: {error}") from None
    if not isinstance(document, dict):
        raise ParameterError("path", f"{path} must hold one {kind} object of settings")
    return document


def _parse_yaml(text: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise GpuSampleError("reading YAML needs PyYAML: install gpusample's yaml extra") from None
    try:
        # A few aliases can stand for more values than memory holds, and presets have none.
        for event in yaml.parse(text, yaml.SafeLoader):
            if isinstance(event, yaml.AliasEvent):
                raise ValueError(f"the alias *{event.anchor} is not supported; write its value out")
        return yaml.safe_load(text)
    except (
        yaml.YAMLError,
        LookupError,
        AttributeError,
    ) as error:  # a tag on the wrong value raises the others
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise ValueError(
            f"line {mark.line + 1}: {problem}" if mark else " ".join(str(error).split())
        ) from None


def is_plainly_own(path: Path, document: Mapping[Any, Any]) -> bool:
    """JSON with none but gpusample's fields."""
    return not _is_yaml(path) and all(key in FIELDS for key in document)


def candidates(path: Path, document: Mapping[Any, Any]) -> list[str]:
    """The programs that know most of the file's sampling keys, and then most of its other keys."""
    if _is_yaml(path):
        return ["webui"]
    if path.name.lower() == "generation_config.json":
        return ["hf"]
    keys = {plain(key) for key in document}

    def known(listed: str) -> int:
        return len(keys & set(map(plain, listed.split())))

    def score(source: Source) -> tuple[int, int, int]:
        nests = sum(isinstance(member(document, key), Mapping) for key in source.nests.split())
        if source.marks and not nests and not known(source.marks):
            return 0, 0, 0
        return nests, known(f"{source.keys} {source.refused}"), known(source.others)

    scores = {OWN: (0, len(keys) * is_plainly_own(path, document), 0)} | {
        name: score(each) for name, each in SOURCES.items()
    }
    best = max(scores.values())
    if not any(best):
        raise ParameterError("source", f"it has no key that says whose settings it holds; {PASS_SOURCE}")
    return [name for name in scores if scores[name] == best]
