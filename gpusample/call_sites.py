"""Gives every call that leads to a subgroup operation its own copy of the GLSL functions on the way.

NVIDIA's Vulkan driver 580 compiles each subgroup operation of a module into one subroutine. Where two calls
share it, the driver can take their results for the same value.
"""

from __future__ import annotations

import re

_DEFINITION = re.compile(r"^DEVICE \w+ (\w+)\((?:[^\n]*\}$|.*?^\}$)", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"\b(\w+)\(")
_OPERATIONS = frozenset({"subgroupAdd", "subgroupInclusiveAdd", "subgroupMax"})


def with_one_call_each(source: str) -> str:
    source = re.sub(r" *//.*", "", source)
    definitions: dict[str, str] = {}
    for match in _DEFINITION.finditer(source):  # a function is defined before it is called
        if any(name in _OPERATIONS or name in definitions for name in _CALL.findall(match[0])):
            definitions[match[1]] = match[0]
    copies: list[str] = []

    def copy(name: str) -> str:
        head, body = definitions[name].split("(", 1)
        body = _CALL.sub(lambda call: f"{copy(call[1])}(" if call[1] in definitions else call[0], body)
        copies.append(f"{head}_{len(copies)}({body}")
        return f"{name}_{len(copies) - 1}"

    if "run" not in definitions:
        return source
    entry = copy("run")
    return source.replace(definitions["run"], "\n".join([*copies, f"void run() {{ {entry}(); }}"]))
