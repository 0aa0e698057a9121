"""Downloads Kompute's source, compiles it with our edits, and caches the wheel."""

import hashlib
import importlib.metadata
import json
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ....errors import BackendUnavailableError
from ..pipeline_cache import cache_root
from .edits import apply_edits

STOCK_VERSION = "0.9.0"
VERSION = f"{STOCK_VERSION}+gpusample.2"

Progress = Callable[[str], None]

_SOURCE_SHA256 = "98e583dc6e9731ff6d7a3e3317817e4d93f7b2945929619e29a56325db279949"
_RECIPE = [
    Path(__file__).with_name(name) for name in ("CMakeLists.txt", "edits.py", "operations.hpp", "support.hpp")
]
_PYPROJECT = """\
[build-system]
requires = ["scikit-build-core>=0.10", "pybind11>=3,<4"]
build-backend = "scikit_build_core.build"

[project]
name = "kp"
version = "{version}"
description = "Kompute, as built by gpusample"
dependencies = ["numpy"]

[tool.scikit-build]
wheel.license-files = ["kp/LICENSE"]
wheel.packages = []
"""

# What the output of a failed step says, and what is missing then.
_MISSING = {
    "No module named pip": "pip is missing. Run `python -m ensurepip`",
    "CMAKE_CXX_COMPILER": "a C++ compiler is missing. On Debian or Ubuntu, `apt install g++`",
    "Could NOT find Python": "Python's headers are missing. On Debian or Ubuntu, `apt install python3-dev`",
    "Could NOT find Vulkan": (
        "the Vulkan headers and loader are missing. On Debian or Ubuntu, `apt install libvulkan-dev`; "
        "elsewhere, install the Vulkan SDK"
    ),
    'provided by "fmt"': "the fmt library is missing. On Debian or Ubuntu, `apt install libfmt-dev`",
}
_PROGRESS_SECONDS = 15
_LOG_TAIL_LINES = 25


def _print(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def cache_dir() -> Path:
    """Where the source and the wheels are kept."""
    return cache_root() / "kompute"


def build_wheel(*, stock: bool = False, progress: Progress = _print) -> Path:
    """Returns a wheel of `kp` for this Python, and builds it unless it is cached.

    `stock` leaves out our edits. Raises `BackendUnavailableError` if the build fails.
    """
    version = STOCK_VERSION if stock else VERSION
    folder = cache_dir() / f"{version}-{_build_digest(stock)}"
    if not any(folder.glob("*.whl")):
        folder.mkdir(parents=True, exist_ok=True)
        # Beside the cache, so that the finished wheel enters it in one rename.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            project = _write_project(Path(scratch), version, progress)
            if not stock:
                apply_edits(project / "kp")
            step = f"Compiling Kompute {version} (a minute or two, once)"
            _pip(step, ["wheel", "--no-deps", "--wheel-dir", scratch, str(project)], progress)
            (wheel,) = Path(scratch).glob("*.whl")
            wheel.replace(folder / wheel.name)
    return next(folder.glob("*.whl"))


def install(*, stock: bool = False, target: Path | None = None, progress: Progress = _print) -> Path:
    """Installs `kp` for this Python, or into the folder `target`, and returns its wheel."""
    wheel = build_wheel(stock=stock, progress=progress)
    if target is None and _installed_from(wheel):
        progress("Kompute is up to date.")
        return wheel
    where = ["--force-reinstall"] if target is None else ["--upgrade", "--target", str(target)]
    _pip(f"Installing {wheel.name}", ["install", "--no-deps", "--no-index", *where, str(wheel)], progress)
    return wheel


def _build_digest(stock: bool) -> str:
    """Tells apart everything that makes one wheel unfit in place of another."""
    interpreter = f"{sysconfig.get_config_var('EXT_SUFFIX')} {sysconfig.get_platform()}"
    files = _RECIPE[:1] if stock else _RECIPE
    recipe = b"".join(path.read_bytes() for path in files)
    return hashlib.sha256(interpreter.encode() + _PYPROJECT.encode() + recipe).hexdigest()[:12]


def _installed_from(wheel: Path) -> bool:
    for installed in importlib.metadata.distributions(name="kp"):
        origin = json.loads(installed.read_text("direct_url.json") or "{}")
        return bool(origin.get("url") == wheel.as_uri())
    return False


def _write_project(scratch: Path, version: str, progress: Progress) -> Path:
    """Lays out Kompute's source and our recipe as a project that pip can build."""
    project = scratch / "project"
    with tarfile.open(_fetch_source(scratch, progress)) as archive:
        # Debian 12's Python 3.11 has no `filter` argument; the hash vouches for the archive.
        archive.extraction_filter = lambda member, _: member
        archive.extractall(project)
    (project / f"kp-{STOCK_VERSION}").rename(project / "kp")
    for path in _RECIPE:
        shutil.copy(path, project)
    (project / "pyproject.toml").write_text(_PYPROJECT.format(version=version))
    return project


def _fetch_source(scratch: Path, progress: Progress) -> Path:
    """Downloads through pip, so that the user's index, proxy and certificates apply."""
    archive = cache_dir() / f"kp-{STOCK_VERSION}.tar.gz"
    if archive.exists() and hashlib.sha256(archive.read_bytes()).hexdigest() == _SOURCE_SHA256:
        return archive
    pin = scratch / "requirements.txt"
    pin.write_text(f"kp=={STOCK_VERSION} --hash=sha256:{_SOURCE_SHA256}\n")
    arguments = ["download", "--no-deps", "--no-binary", "kp", "--dest", str(scratch), "-r", str(pin)]
    _pip("Downloading Kompute's source", arguments, progress)
    return (scratch / archive.name).replace(archive)


def _pip(step: str, arguments: list[str], progress: Progress) -> None:
    progress(f"{step} ...")
    started = time.monotonic()
    command = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-input", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as pip:
        while True:
            try:
                output, _ = pip.communicate(timeout=_PROGRESS_SECONDS)
                break
            except subprocess.TimeoutExpired:
                progress(f"  {time.monotonic() - started:.0f} s")
    if pip.returncode:
        raise BackendUnavailableError(_explain(step, output))


def _explain(step: str, output: str) -> str:
    log = cache_dir() / "failure.log"
    log.write_text(output, "utf-8")
    for symptom, cause in _MISSING.items():
        if symptom in output:
            return f"Cannot build Kompute: {cause}. Then run `gpusample setup vulkan` again. Log: {log}"
    tail = "\n".join(output.splitlines()[-_LOG_TAIL_LINES:])
    return f"This step failed: {step}. The full log is {log}; it ends:\n{tail}"
