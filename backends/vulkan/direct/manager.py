"""The direct runtime's device."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress
from operator import gt
from typing import Any

from ...base import Gpu
from ..binding import vk
from ..manager import Dispatch, Manager, Source
from ..probe import PhysicalDevice
from ..promises import Promises
from .memory import Tensor
from .objects import LogicalDevice
from .pipeline import Cache, Pipeline
from .submission import Submission

_is_failure = partial(gt, 0)


class DirectManager(Manager):
    runtime = "direct"

    def __init__(self, device: Gpu, physical: PhysicalDevice) -> None:
        promises = Promises.of(physical)
        self._logical = LogicalDevice(physical, promises)
        super().__init__(device, physical, promises)

    def _allocate(self, words: int, kind: str) -> Tensor:
        return Tensor(self._logical, words, kind)

    def _compile(self, source: Source, cached: bytes) -> tuple[Any, bytes]:
        cache = Cache(self._logical, cached)
        return Pipeline(self._logical, source, cache), cache.data()

    def record(self, parts: list[list[Dispatch]], wanted: Iterable[int]) -> Callable[[], object]:
        submissions = [Submission(self._logical, commands) for commands in self._commands(parts)]

        def run() -> None:
            results = chain.from_iterable(compress([each.results() for each in submissions], wanted))
            if failure := next(filter(_is_failure, results), 0):
                vk.check(failure, "a submission")

        return run
