"""A kernel's template, as its signature and its source in each dialect."""

from __future__ import annotations

import re
from collections.abc import Iterable
from enum import EnumType
from functools import cache
from typing import Any, NamedTuple

import jinja2
import numpy as np

from .. import limits
from ..backends.kernels import SHADERS, TABLE_WORDS
from ..layout import arguments, lists, records, scratch, steps
from ..layout.arguments import BUFFERS, ONE_TYPE, SCALARS, BufferArgument
from ..layout.results import Status
from ..rules import block, exact, filters, noise, stages, survivors
from ..rules.own_stages import evaluation, programs
from .pruning import names_in, reachable

TEMPLATES = SHADERS.with_name("templates")
KERNELS = tuple(sorted(path.stem for path in (TEMPLATES / "kernels").glob("*.jinja")))


class Rendered(NamedTuple):
    buffers: list[BufferArgument]
    writes: list[str]
    scalars: list[str]
    variants: list[str]
    cuda: str
    glsl: str


def _float32(value: float) -> str:
    return np.format_float_scientific(np.float32(value), trim="0") + "f"


def _defines(pairs: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"#define {name} {value}" for name, value in pairs)


def _define_enum(prefix: str, enum: EnumType) -> str:
    members: dict[str, Any] = dict(enum.__members__)
    return _defines((f"{prefix}_{name}", f"{int(member)}u") for name, member in members.items())


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["float32"] = _float32
    for module in (
        arguments,
        block,
        evaluation,
        exact,
        limits,
        lists,
        noise,
        programs,
        records,
        stages,
        steps,
        survivors,
    ):
        environment.globals[module.__name__.rpartition(".")[2]] = module
    environment.globals.update(
        Status=Status,
        TABLE_WORDS=TABLE_WORDS,
        scratch_layout=scratch,
        filters=filters.MODULES,
        for_each_type=lambda *variants: [
            f"{only} {each}".strip() for each in variants for only in ONE_TYPE.values()
        ],
        define_enum=_define_enum,
        define_words=lambda module, *names: _defines((name, f"{getattr(module, name)}u") for name in names),
        define_floats=lambda module, *names: _defines(
            (name, _float32(getattr(module, name))) for name in names
        ),
    )
    return environment


def _buffers(name: str, declared: dict[str, Any], used: set[str]) -> list[BufferArgument]:
    known = {buffer.name: buffer for buffer in BUFFERS}
    names = [*declared["reads"], *declared["writes"]]
    touched = {re.sub(r"_(pairs|quads)$", "", each) for each in used} & {*known, *names}
    if touched != set(names):
        raise ValueError(f"{name} declares the buffers {sorted(names)}, but uses {sorted(touched)}")
    direct = declared.get("bound_directly", ())
    return [known[each] if each in known and each not in direct else BufferArgument(each) for each in names]


@cache
def render(name: str) -> Rendered:
    module = _environment().get_template(f"kernels/{name}.jinja").module
    declared, definitions = vars(module), reachable(str(module))
    used = names_in("\n".join(each.code for each in definitions))
    buffers, scalars = _buffers(name, declared, used), [each for each in SCALARS if each in used]
    rest = (each for each in definitions if not each.code.startswith(("#define", "SHARED")))
    body = "\n\n".join(each.comment + each.code for each in rest)
    parts = {
        "name": name,
        "buffers": buffers,
        "scalars": scalars,
        "writes": declared["writes"],
        "coherent": declared.get("coherent", ()),
        "defines": [each.code for each in definitions if each.code.startswith("#define")],
        "shared": {each.name: each.code[7:] for each in definitions if each.code.startswith("SHARED ")},
        # A loop stays rolled unless it says UNROLL. Code that runs once is bound by its size.
        "body": re.sub(r"^( +)(for|while) \(", r"\1ROLLED \2 (", body, flags=re.MULTILINE),
    }
    cuda, glsl = (
        _environment().get_template(f"dialects/{each}.jinja").render(parts) + "\n"
        for each in ("cuda", "glsl")
    )
    return Rendered(buffers, declared["writes"], scalars, declared.get("variants", [""]), cuda, glsl)
