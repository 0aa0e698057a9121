"""Where a call's results go, and how they are read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from ..inputs.array_libraries import NUMPY, Library

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)


class Output:
    """A call's result words and its expanded rows, here on the host. CUDA has its own kind.

    Of `fields` a backend uses the numbers of `rows` and `words`, and the `head`: the words read first.
    """

    __slots__ = ("expanded", "fields", "library", "words")

    def __init__(self, fields: Any, library: Library, words: Any, expanded: Any) -> None:
        self.fields, self.library, self.words, self.expanded = fields, library, words, expanded

    def ready(self) -> bool:
        return True

    def head(self) -> memoryview:
        """A view, since making ints of a large batch's every word takes as long as its kernels."""
        return memoryview(self.words)[: self.fields.head]

    def on_host(self) -> Output:
        return Output(self.fields, NUMPY, self.words, self.expanded)

    def field(self, start: int, shape: tuple[int, ...], floats: bool = False) -> Any:
        view = np.ndarray(shape, _FLOAT32 if floats else _INT32, self.words, 4 * start)
        return self.library.from_numpy(view.copy())

    def columns(self, start: int, end: int, floats: bool = False) -> Any:
        """Of the expanded rows, which are int32 words."""
        return self.library.from_numpy(self.expanded[:, start:end].view(_FLOAT32 if floats else _INT32))


class Delivery(ABC):
    """Where one call's results go. `bind` and `collect` are called for each piece of rows."""

    __slots__ = ()

    @abstractmethod
    def bind(self, first_row: int, rows: int) -> tuple[Any, Any, Any]:
        """Handles for the results, their mirror on the host, and these rows' expansion."""

    @abstractmethod
    def collect(self, first_row: int, rows: int) -> None: ...

    @abstractmethod
    def output(self) -> Output: ...
