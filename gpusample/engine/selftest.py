"""The tests that a device must pass before it is used: of its arithmetic, and of real draws.

The draws take only the kernels of a chat's first token, since each kernel costs about a second to compile.
"""

from typing import Any

import numpy as np

from ..backends.base import Gpu
from ..backends.kernels import Kernel, Launch
from ..errors import BackendUnavailableError, DeviceError
from ..inputs.calls import TokenRange, draw_call
from ..inputs.matrices import read_floats
from ..layout.arguments import ONE_TYPE
from ..rules import exact, noise
from ..rules.exact import F
from ..rules.settings import Settings
from .base import Engine
from .gpu import GpuEngine
from .host import HostEngine
from .ledger import NO_HISTORY, Entry, Group, Ledger
from .variants import Variants

_THREADS = 256
# Zeros, subnormals, the smallest and largest floats, 1e30, infinities and NaN, as float32 and float16.
_EDGES = (
    0, 1, 0x3FF, 0x7BFF, 0x7C00, 0x7E00, 0x7FFFFF, 0x800000, 0x3F7FFFFF, 0x7149F2CA, 0x7F7FFFFF, 0x7F800000,
    0x7FFFFFFF,
)  # fmt: skip
KERNEL = Kernel("selftest", _THREADS)
_VOCABULARY = TokenRange(20_011, 0)  # a chunk for every thread of a row's workgroup, and a ragged end
_ROWS = 4
_DRAWING = ("bounded", "general", "prepare")


def _inputs() -> tuple[Any, Any]:
    low, high, _, _ = (words.astype(np.uint32) for words in noise.philox((np.arange(_THREADS), 0, 0, 0), 0))
    edges = np.array([*_EDGES, *(bits | 0x80000000 for bits in _EDGES)], np.uint32)
    count = len(edges)
    high[:count] = low[count : 2 * count] = edges
    high[2 * count : 3 * count] = low[2 * count : 3 * count] = edges
    high[-32:] >>= np.arange(32, dtype=np.uint32)  # the tail of the noise
    return low, high


def _answers(low: Any, high: Any) -> dict[str, Any]:
    bits = high.astype(np.uint64) << np.uint64(32) | low
    u, score = noise.uniform(bits), exact.sanitize(high.view(F))
    weight = exact.exp(u * F(-40))
    addends = (high >> 12).astype(np.uint64) << np.uint64(32) | low
    return {
        "Philox": noise.philox((low, high, 1, 2), bits)[0],
        "Gumbel noise": noise.gumbel(bits),
        "exp": weight,
        "integer mass": exact.fixed(weight),
        "reciprocal": exact.reciprocal(u),
        "square root": exact.sqrt(u),
        "overflow and underflow": exact.saturate(score * exact.sanitize(low.view(F))),
        "float16": exact.sanitize(low.astype(np.uint16).view(np.float16).astype(F)),
        "infinities": np.where(np.isnan(high.view(F)), F(0), score),
        "workgroup scan": (np.cumsum(addends) - addends) >> np.uint64(32),
        "workgroup maximum": np.full(_THREADS, low[high >> 28 == (high >> 28).max()].max()),
    }


def _wrong_arithmetic(device: Gpu) -> str | None:
    low, high = _inputs()
    with np.errstate(all="ignore"):
        answers = _answers(low, high)
    queue = device.queue()
    given, results = queue.allocate(2 * _THREADS), queue.allocate(len(answers) * _THREADS)
    queue.write(given, 0, np.append(low, high))
    launch = Launch.of(KERNEL, (1, 1, 1), {"questions": 0, "answers": 1}, {})
    queue.load([launch])([given.handle, results.handle])
    computed = queue.read(results, 0, results.words).reshape(-1, _THREADS)
    for (name, expected), words in zip(answers.items(), computed, strict=True):
        if not np.array_equal(
            expected.view(np.uint32) if expected.dtype == F else expected.astype(np.uint32), words
        ):
            return name
    return None


def _logits() -> Any:
    """Evenly spread, so that any survivor may win. The last row has more ties than `bounded` takes."""
    scattered = np.arange(_ROWS * _VOCABULARY.size, dtype=np.uint32) * np.uint32(noise.MULTIPLIERS[0])
    logits = (scattered >> 8).astype(F).reshape(_ROWS, -1) * F(2.0**-18)
    logits[-1] = np.floor(logits[-1])
    return logits


def _drawn(engine: Engine, logits: Any) -> list[int]:
    """The rows' tokens and statuses."""
    chat = Settings(temperature=0.7, top_k=50, top_p=0.9)
    entries = [Entry(chat, seed, NO_HISTORY, 0) for seed in range(len(logits))]
    engine.ledger.entries.update(entries)
    call = draw_call(read_floats("logits", logits), len(logits), _VOCABULARY.size, None, None)
    return engine.draw(call, Group(entries)).head().tolist()


def _wrong_draws(device: Gpu) -> str | None:
    # Lavapipe does most of its compiling when a kernel first runs, which `general` seldom has to.
    logits = _logits()[: _ROWS - (device.info.kind == "software")]
    drawn, expected = (
        _drawn(kind(device, _VOCABULARY, plan, Ledger()), logits)
        for kind, plan in ((GpuEngine, "auto"), (HostEngine, "sort"))
    )
    return None if drawn == expected else f"drawing tokens (its results are {drawn}, not {expected})"


def prove(device: Gpu) -> None:
    """Raises `BackendUnavailableError` unless the device's answers have the reference's bits."""
    variants = Variants(device, _VOCABULARY.size)
    try:
        device.compile([*(variants.smallest(name, {ONE_TYPE["float32"]}) for name in _DRAWING), KERNEL])
        wrong = _wrong_arithmetic(device) or _wrong_draws(device)
    except DeviceError as error:
        raise BackendUnavailableError(
            f"{device.label} ({device.name}) cannot run its self-test: {error}"
        ) from error
    if wrong:
        raise BackendUnavailableError(
            f"{device.label} ({device.name}) failed its known-answer test at {wrong}, so its tokens "
            "would differ from other devices'; update its driver, or use another backend"
        )
