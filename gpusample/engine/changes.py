"""Changes of state that happen all together, or not at all.

A call first does everything that can fail, on memory that no sequence uses yet, and lists what that changes.
`commit` then applies the list from C. Python raises KeyboardInterrupt only between its own instructions, so
none can land inside.
"""

from collections import deque
from collections.abc import Callable
from itertools import starmap
from operator import call
from typing import Any


class Changes:
    __slots__ = ("_calls",)

    def __init__(self) -> None:
        self._calls: list[tuple[Any, ...]] = []

    def set(self, owner: object, **attributes: object) -> None:
        for name, value in attributes.items():
            self._calls.append((setattr, owner, name, value))

    def call(self, builtin: Callable[..., object], *arguments: object) -> None:
        """For a method of a list, set or dict that cannot fail."""
        self._calls.append((builtin, *arguments))

    def commit(self) -> None:
        deque(starmap(call, self._calls), maxlen=0)
