"""The generated kernels in shaders/, and their launches."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

SHADERS = Path(__file__).parents[1] / "shaders"
MANIFEST = SHADERS / "manifest.json"
TABLE_WORDS = 64  # of a table that travels in a CUDA launch
# A second form of a Vulkan kernel, for drivers that keep a subgroup together only where the workgroup is.
UNIFORM_FLOW = "UNIFORM_FLOW"


class Signature(NamedTuple):
    buffers: list[str]
    writes: list[str]
    optional: list[str]  # Vulkan does not bind these
    tables: list[str]  # these take the handles of `Queue.table`
    scalars: list[str]
    variants: list[str]  # each lists the features that it is compiled with; the smallest comes first
    has_uniform_form: bool  # without one, all its collectives are the whole workgroup's already
    digest: str


class Kernel(NamedTuple):
    name: str
    workgroup_size: int
    variant: str = ""
    capacity: int = 1024  # ranks that fit in shared memory
    resident_groups: int = 1  # how many should fit on one multiprocessor, which bounds CUDA's registers

    def __str__(self) -> str:
        return f"{self.name} ({self.variant.lower() or 'plain'}, {self.workgroup_size} threads)"


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int, int]
    slots: tuple[int, ...]  # for each of the kernel's buffers, its place among a program's handles
    scalars: tuple[int, ...]
    beside: bool = False  # it shares no written word with the launch before it, so they may run together
    # A backend that waits for results may skip it until a kernel demands it. The launches after it
    # then run again.
    on_demand: bool = False

    @classmethod
    def of(
        cls, kernel: Kernel, grid: tuple[int, int, int], slots: Mapping[str, int], scalars: Mapping[str, int]
    ) -> Launch:
        """Picks the kernel's own arguments from those given. A scalar that is not given is 0."""
        takes = signature(kernel.name)
        words = tuple(int(scalars.get(name, 0)) for name in takes.scalars) or (0,)
        return cls(kernel, grid, tuple(slots[name] for name in takes.buffers), words)


@cache
def _manifest() -> Any:
    return json.loads(MANIFEST.read_bytes())


@cache
def signature(name: str) -> Signature:
    return Signature(**_manifest()[name])


def module_name(name: str, variant: str) -> str:
    return ".".join([name, *variant.lower().split(), "spv"])


def in_uniform_flow(kernel: Kernel) -> Kernel:
    if not signature(kernel.name).has_uniform_form:
        return kernel
    return kernel._replace(variant=f"{kernel.variant} {UNIFORM_FLOW}")


def spirv(kernel: Kernel) -> bytes:
    return (SHADERS / module_name(kernel.name, kernel.variant)).read_bytes()


def cuda_source(name: str) -> str:
    return (SHADERS / f"{name}.cu").read_text("utf-8")


def cuda_options(kernel: Kernel) -> tuple[str, ...]:
    sizes = {
        "WORKGROUP_SIZE": kernel.workgroup_size,
        "CAPACITY": kernel.capacity,
        "RESIDENT_GROUPS": kernel.resident_groups,
    }
    features = (
        f"-D{feature}={int(feature in kernel.variant.split())}" for feature in _manifest()["features"]
    )
    return ("-std=c++17", *(f"-D{name}={size}u" for name, size in sizes.items()), *features)
