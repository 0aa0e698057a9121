"""A file's banned strings, for a caller that can rewind. They are no parameter, so readers refuse them."""

from typing import Any

from ..vocabulary.texts import MAX_WORDS, checked_texts
from .keys import SETTINGS, setting_of
from .request import member


def is_quoted(line: str) -> bool:
    """SillyTavern's mark of a banned string."""
    return line.startswith('"') and line.endswith('"')


def take_banned_strings(document: dict[Any, Any]) -> list[str]:
    """Removes them from the document."""
    strings: list[str] = []
    for key, value in list(document.items()):
        if not (setting := setting_of(key)) or setting.what != SETTINGS["banned_strings"].what:
            continue
        if isinstance(value, list):
            strings += checked_texts(key, document.pop(key), MAX_WORDS)
        elif isinstance(value, str) and member(document, "send_banned_tokens") is not False:
            lines = value.splitlines()
            strings += checked_texts(key, [line[1:-1] for line in lines if is_quoted(line)], MAX_WORDS)
            document[key] = "\n".join(line for line in lines if not is_quoted(line))
    return strings
