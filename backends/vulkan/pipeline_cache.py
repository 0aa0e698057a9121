"""Compiled pipelines on disk. Whatever goes wrong with one, it is only compiled again."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = 32


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpusample"


class CachedPipeline:
    """One file for each `name`, so that a new driver or kernel replaces the old one's.

    Drivers trust these bytes, and may crash on damaged ones. So a file begins with a digest of its data and
    of `origin`, which is all that the data was made from.
    """

    def __init__(self, name: str, origin: bytes) -> None:
        self._name, self._origin = hashlib.sha256(name.encode()).hexdigest()[:32], origin

    def read(self) -> bytes:
        """The driver's data, or none."""
        try:
            stored = self._path().read_bytes()
        except (OSError, RuntimeError):  # the latter, for a user with no home
            return b""
        data = stored[_DIGEST_BYTES:]
        return data if stored[:_DIGEST_BYTES] == self._digest(data) else b""

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            path = self._path()
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
                whole = Path(scratch, self._name)
                whole.write_bytes(self._digest(data) + data)
                whole.replace(path)

    def _path(self) -> Path:
        return cache_root() / "pipelines" / self._name

    def _digest(self, data: bytes) -> bytes:
        return hashlib.sha256(self._origin + data).digest()
