"""How a program's reader is declared, and what happens around every one."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..errors import ParameterError
from ..rules.settings import Settings
from .keys import SETTINGS, Setting, setting_of
from .request import NEUTRAL, Request, mapping
from .text import Text


@dataclass(frozen=True, kw_only=True)
class Source:
    name: str  # as `source=` and `--from` take it
    program: str
    defaults: Mapping[str, Any]  # our fields, for what its settings leave out
    read: Callable[[Request], Settings]
    keys: str  # the program's own sampling keys that `read` takes; their other spellings come with them
    borrowed: str = ""  # other programs' keys that `read` takes too
    refused: str = ""  # its own that `read` does not take
    ignored: str = ""  # keys that the program itself is known to pass over
    others: str = ""  # its keys that are the caller's job
    marks: str = ""  # a JSON file is this program's only if it has one of these
    nests: str = ""  # keys that hold the settings, which `unwrap` takes out
    unwrap: Callable[[Any], Mapping[Any, Any]] = lambda settings: settings

    @cached_property
    def spellings(self) -> dict[str, str]:
        """For each row of the table that `read` takes, the key to recommend."""
        rows = ((setting_of(key), key) for key in reversed(f"{self.keys} {self.borrowed}".split()))
        return {setting.name: key for setting, key in rows if setting}


class Reading(NamedTuple):
    params: Any
    unknown: dict[Any, Any]  # what is in no row of the table
    idle: dict[str, str]  # keys that are on, and why their own program passes over them
    unread: tuple[str, ...] = ()  # keys that tune a sampler that is off, and left no trace in `params`


def read(source: Source, document: object, base: Settings, text: Text, *, unquote: bool = False) -> Reading:
    settings = mapping("settings", source.unwrap(document))
    if unquote:
        settings = {key: _unquoted(key, value) for key, value in settings.items()}
    request = Request(settings, base, text)
    ignored = source.ignored.split()
    for name in [name for name in request.settings if request.spelled[name] in ignored]:
        request.pass_over(name, f"{source.program} ignores it")
        del request.settings[name]
    try:
        params = source.read(request)
        for name in request.settings:
            if name not in source.spellings and name not in request.settled and request.is_on(name):
                _refuse_unless_idle(source, SETTINGS[name], params)
    except ParameterError as error:
        key = request.spelled.get(error.name, error.name)
        raise ParameterError(key, str(error).replace(error.name, key, 1)) from None
    return Reading(params, request.unknown, request.idle, _unread(request, params))


def meanings(fields: Iterable[str]) -> set[str]:
    return {setting.what for setting in map(setting_of, fields) if setting}


def _is_idle(setting: Setting, params: Settings) -> bool:
    return bool(setting.needs) and all(
        getattr(params, field) == getattr(NEUTRAL, field) for field in setting.needs
    )


def _unread(request: Request, params: Settings) -> tuple[str, ...]:
    taken = meanings(request.changes)
    return tuple(
        key
        for name, key in request.spelled.items()
        if request.is_on(name) and _is_idle(SETTINGS[name], params) and SETTINGS[name].what not in taken
    )


def _unquoted(key: object, value: object) -> object:
    """Files have numbers and switches as text: all of a Modelfile's, YAML's 1e-3, and what people quote."""
    if not (setting := setting_of(key)) or setting.text:
        return value
    return [_literal(each) for each in value] if isinstance(value, list) else _literal(value)


def _literal(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    if word in ("true", "false"):
        return word == "true"
    if re.fullmatch(r"[+-]?[0-9]{1,30}", word):
        return int(word)
    return float(word) if re.fullmatch(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?", word) else value


def _refuse_unless_idle(source: Source, setting: Setting, params: Settings) -> None:
    if _is_idle(setting, params):
        return
    keys = [key for name, key in source.spellings.items() if SETTINGS[name].what == setting.what]
    if keys and not setting.remedy:
        rest = f"the reader for {source.program} takes as {' or '.join(reversed(keys))}"
    else:
        rest = f"the reader for {source.program} cannot honour; {setting.remedy or 'leave it out'}"
    raise ParameterError(setting.name, f"{setting.name} asks for {setting.what}, which {rest}")
