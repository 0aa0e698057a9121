"""Which variant of each kernel, at which size, suits a device."""

from __future__ import annotations

from ..backends.base import Gpu
from ..backends.kernels import Kernel, signature
from ..layout.arguments import ONE_TYPE
from ..layout.needs import MOST_CANDIDATES
from ..layout.scratch import LONG_PASS_WORKGROUP, PACK, PREPARE_WORKGROUP

# The threads of a workgroup that takes a row, and its candidates.
_WIDE_ROW, _NARROW_ROW = (512, MOST_CANDIDATES), (256, 1024)
_LOOP_BOUND_VOCABULARY = 1 << 18  # above it, lavapipe's loop limit calls for the widest workgroup
_ONLY = set(ONE_TYPE.values())
SORTING = ("sort_tiles", "merge", "sorted")
SHORTCUTS = ("bounded", "race", "chain", "long_pass")
_OTHERS = (
    "general",
    "prepare",
    "logprobs",
    "expand",
    "search",
    "amend",
    "commit",
    "accept",
    "rewind",
    "recount",
    "lengths",
    *("branch", "impose", "weigh_block", "settle_block", "measure", "kept", "draft"),
)


def _suitable(name: str, features: set[str]) -> list[str]:
    """`features` are those of a call. Of them a kernel needs the ones that some variant of it has."""
    variants = {variant: set(variant.split()) for variant in signature(name).variants}
    wanted = features & set().union(*variants.values()) - _ONLY
    return [variant for variant, has in variants.items() if wanted <= has and has & _ONLY <= features]


class Variants:
    def __init__(self, device: Gpu, vocab_size: int) -> None:
        limits = device.limits
        roomy = limits.shared_bytes >= 32 << 10
        self.tile = 2048 if roomy else 1024  # ranks that one workgroup sorts
        self._widest = min(limits.workgroup, 1024)
        self._row = _WIDE_ROW if roomy and limits.workgroup >= _WIDE_ROW[0] else _NARROW_ROW
        if device.info.kind == "software" and vocab_size > _LOOP_BOUND_VOCABULARY and roomy:
            self._row = self._widest, 1024
        self.row_threads, self.most_candidates = self._row

    def smallest(self, name: str, features: set[str]) -> Kernel:
        """Code that a launch never runs still costs it branches, registers and room in the cache."""
        return self._sized(name, _suitable(name, features)[0])

    def has(self, name: str, features: set[str]) -> bool:
        return bool(_suitable(name, features))

    def every_kernel(self, plan: str) -> list[Kernel]:
        names = (*SHORTCUTS * (plan != "sort"), *_OTHERS, *SORTING * (plan != "select"))
        return [
            self._sized(name, variant) for name in names for variant in reversed(signature(name).variants)
        ]

    def _sized(self, name: str, variant: str) -> Kernel:
        if name == "prepare":
            # More groups hide the wait for a row's record, where the registers allow them.
            resident = 6 if "RULES" not in variant else 5 if "RACE" in variant else 7
            return Kernel(name, PREPARE_WORKGROUP, variant, resident_groups=resident)
        if name == "long_pass":
            return Kernel(name, LONG_PASS_WORKGROUP, variant, resident_groups=8)
        if name in ("sort_tiles", "merge"):
            return Kernel(name, self.tile // PACK, variant, self.tile, 8 if name == "merge" else 4)
        if name in ("expand", "commit", "lengths", "branch", "impose", "settle_block", "kept"):
            return Kernel(name, 128, variant)
        if name in ("search", "accept", "rewind", "recount", "draft"):
            return Kernel(name, self._widest, variant)
        threads, capacity = self._row
        # Two share a multiprocessor, where the registers allow it. `general` mostly waits beside another.
        shares = name in ("bounded", "general", "logprobs", "measure")
        return Kernel(name, threads, variant, capacity, 2 if shares else 1)
