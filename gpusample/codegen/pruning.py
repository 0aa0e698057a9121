"""Cuts a kernel's text down to what its `run` reaches, so that it needs no argument that it does not use."""

import re
from typing import NamedTuple

_DEFINED = re.compile(r"#define (\w+)|struct (\w+)|DEVICE \w+ (\w+)\(|SHARED \w+ (\w+)|uint (\w+) =")


class Definition(NamedTuple):
    name: str
    comment: str  # the lines right above it
    code: str


def names_in(code: str) -> set[str]:
    return set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", re.sub(r"//.*", "", code)))


def _definitions(text: str) -> list[Definition]:
    found: list[Definition] = []
    comment, lines = "", iter(text.splitlines())
    for line in lines:
        if not line.strip() or line.startswith("//"):
            comment = f"{comment}{line}\n" if line.strip() else ""
            continue
        match = _DEFINED.match(line)
        if not match:
            raise ValueError(f"a template has this outside any definition: {line}")
        code = line
        while code.count("{") > code.count("}"):
            code += "\n" + next(lines)
        found.append(Definition(match[match.lastindex or 0], comment, code))
        comment = ""
    return found


def reachable(text: str) -> list[Definition]:
    """In the text's order. Overloads stay together."""
    definitions, wanted, fresh = _definitions(text), {"run"}, {"run"}
    while fresh:
        fresh = set().union(*(names_in(each.code) for each in definitions if each.name in fresh)) - wanted
        wanted |= fresh
    return [each for each in definitions if each.name in wanted]
