"""The generated files."""

import hashlib
import json
import re
import subprocess
from pathlib import Path

from ..backends.kernels import MANIFEST, SHADERS, UNIFORM_FLOW, module_name
from ..layout.arguments import FEATURES
from ..rules.declared import FIELDS
from .rendering import KERNELS, render

STUB = Path(__file__).parents[1] / "rules" / "all_fields.pyi"


def _stub() -> str:
    lines = [
        "# Generated from the rules' fields by `python -m gpusample.codegen`. Do not edit.",
        "from collections.abc import Mapping, Sequence",
        "from dataclasses import dataclass",
        "from typing import Literal",
        "",
        "from .own_stages.programs import OwnStage",
        "",
        "@dataclass(frozen=True, kw_only=True)",
        "class AllFields:",
    ]
    for name, kind, default, _ in FIELDS.values():
        spelled = kind.__name__ if type(kind) is type else re.sub(r"(\w+\.)+", "", str(kind))
        lines.append(f"    {name}: {spelled} = {default!r}".replace("'", '"'))
    return "\n".join(lines) + "\n"


def sources() -> dict[Path, str]:
    """Every generated file that is text, but for the manifest."""
    files = {STUB: _stub()}
    for name in KERNELS:
        files |= {SHADERS / f"{name}.cu": render(name).cuda, SHADERS / f"{name}.comp": render(name).glsl}
    return files


def spirv_variants(name: str) -> list[str]:
    kernel = render(name)
    return kernel.variants + [
        f"{each} {UNIFORM_FLOW}" for each in kernel.variants if UNIFORM_FLOW in kernel.glsl
    ]


def manifest() -> str:
    """Each kernel's signature. A digest ties its SPIR-V, whose bytes vary with the compiler, to its GLSL."""
    lines = [f'"features": {json.dumps(FEATURES)}']
    for name in KERNELS:
        kernel = render(name)
        modules = [(SHADERS / module_name(name, variant)).read_bytes() for variant in spirv_variants(name)]
        signature = {
            "buffers": [buffer.name for buffer in kernel.buffers],
            "writes": kernel.writes,
            "optional": [buffer.name for buffer in kernel.buffers if buffer.optional],
            "tables": [buffer.name for buffer in kernel.buffers if buffer.table],
            "scalars": kernel.scalars,
            "variants": kernel.variants,
            "has_uniform_form": UNIFORM_FLOW in kernel.glsl,
            "digest": hashlib.sha256(b"".join([kernel.glsl.encode(), *modules])).hexdigest(),
        }
        lines.append(f'"{name}": {json.dumps(signature)}')
    return "{\n" + ",\n".join(lines) + "\n}\n"


def compile_glsl(source: str, variant: str, module: Path) -> None:
    defines = [f"-D{feature}={int(feature in variant.split())}" for feature in FEATURES]
    defines += [f"-D{UNIFORM_FLOW}"] * (UNIFORM_FLOW in variant.split())
    options = ["--stdin", "-S", "comp", "--target-env", "vulkan1.1", "-g0", *defines, "-o", str(module)]
    compiler = subprocess.run(["glslangValidator", *options], input=source, capture_output=True, text=True)
    if compiler.returncode:
        raise SystemExit(f"{module.name}: {compiler.stdout}{compiler.stderr}")


def write_all() -> None:
    files = sources()
    for stale in SHADERS.iterdir():
        stale.unlink()
    for path, text in files.items():
        path.write_text(text, newline="\n")
    for name in KERNELS:
        for variant in spirv_variants(name):
            compile_glsl(render(name).glsl, variant, SHADERS / module_name(name, variant))
    MANIFEST.write_text(manifest(), newline="\n")
