"""Renders the templates as CUDA and as GLSL.

`python -m gpusample.codegen` rewrites shaders/ from them; that needs glslangValidator.
"""

from __future__ import annotations

import hashlib
import json
import subprocess
from collections.abc import Iterable
from enum import EnumType
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from . import arguments, chains, limits, records
from .backends.base import Kernel
from .calls import Action
from .reference import exact, filters, noise
from .result import Status

TEMPLATES = Path(__file__).parent / "templates"
SHADERS = Path(__file__).parent / "shaders"
MANIFEST = SHADERS / "manifest.json"
KERNELS = tuple(sorted(path.stem for path in (TEMPLATES / "kernels").glob("*.jinja")))
CONSTANTS = tuple(name.upper() for name in Kernel._fields[1:])


def _float32(value: float) -> str:
    return np.format_float_scientific(np.float32(value), trim="0") + "f"


def _defines(pairs: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"#define {name} {value}" for name, value in pairs)


def _define_enum(prefix: str, enum: EnumType) -> str:
    members: dict[str, Any] = dict(enum.__members__)
    return _defines((f"{prefix}_{name}", f"{int(member)}u") for name, member in members.items())


@cache
def _environment(dialect: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters["float32"] = _float32
    for module in (arguments, chains, exact, filters, limits, noise, records):
        environment.globals[module.__name__.rpartition(".")[2]] = module
    environment.globals.update(
        Action=Action,
        Status=Status,
        buffers=arguments.BUFFERS,
        scalars=arguments.Scalars._fields,
        constants=CONSTANTS,
        define_enum=_define_enum,
        define_words=lambda module, *names: _defines((name, f"{getattr(module, name)}u") for name in names),
        define_floats=lambda module, *names: _defines(
            (name, _float32(getattr(module, name))) for name in names
        ),
    )
    environment.globals["kernel"] = vars(environment.get_template(f"dialects/{dialect}.jinja").module)[
        "kernel"
    ]
    return environment


@cache
def cuda_source(name: str) -> str:
    return _environment("cuda").get_template(f"kernels/{name}.jinja").render()


def cuda_options(kernel: Kernel) -> tuple[str, ...]:
    return ("-std=c++17", *(f"-D{name}={value}u" for name, value in zip(CONSTANTS, kernel[1:], strict=True)))


def glsl_source(name: str) -> str:
    return _environment("glsl").get_template(f"kernels/{name}.jinja").render()


def spirv(name: str) -> bytes:
    return (SHADERS / f"{name}.spv").read_bytes()


def numbered(source: str) -> str:
    return "\n".join(f"{number:4} {line}" for number, line in enumerate(source.splitlines(), 1))


def fingerprint(name: str) -> dict[str, str]:
    """Ties a SPIR-V module, whose bytes vary with the compiler, to the GLSL that it was compiled from."""
    contents = {"glsl": glsl_source(name).encode(), "spirv": spirv(name)}
    return {kind: hashlib.sha256(content).hexdigest() for kind, content in contents.items()}


def compile_glsl(source: str, module: Path) -> None:
    options = ["--stdin", "-S", "comp", "--target-env", "vulkan1.1", "-g0", "-o", str(module)]
    compiler = subprocess.run(["glslangValidator", *options], input=source, capture_output=True, text=True)
    if compiler.returncode:
        raise SystemExit(f"{numbered(source)}\n{module.stem}: {compiler.stdout}{compiler.stderr}")


def write_shaders() -> None:
    for name in KERNELS:
        source = glsl_source(name)
        (SHADERS / f"{name}.comp").write_text(source, newline="\n")
        compile_glsl(source, SHADERS / f"{name}.spv")
    MANIFEST.write_text(json.dumps({name: fingerprint(name) for name in KERNELS}, indent=2) + "\n")


if __name__ == "__main__":
    write_shaders()
