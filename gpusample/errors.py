"""The exceptions that gpusample raises."""

from typing import Any


class GpuSampleError(Exception):
    """The base of every error of this library."""


class ParameterError(GpuSampleError, ValueError):
    """An argument was refused before any state changed. `name` says which."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, str(self))


class BackendUnavailableError(GpuSampleError):
    """The backend that was asked for cannot run here."""


class NoTokenError(GpuSampleError):
    """Some `rows` drew no token. `tokens` holds what every row drew."""

    def __init__(self, message: str, rows: list[int], tokens: list[Any]) -> None:
        super().__init__(message)
        self.rows = rows
        self.tokens = tokens

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rows, self.tokens)


class DeviceError(GpuSampleError):
    """The device or its driver failed."""


class MemoryLimitError(GpuSampleError):
    """The work does not fit in the memory allowed. Every sequence is intact."""
