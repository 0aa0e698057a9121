"""The known-answer test that a device must pass before it is used."""

from typing import Any

import numpy as np

from ..backends.base import Gpu
from ..backends.kernels import Kernel, Launch
from ..errors import BackendUnavailableError, DeviceError
from ..rules import exact, noise
from ..rules.exact import F

_THREADS = 256
# Zeros, subnormals, the smallest and largest floats, 1e30, infinities and NaN, as float32 and float16.
_EDGES = (
    0, 1, 0x3FF, 0x7BFF, 0x7C00, 0x7E00, 0x7FFFFF, 0x800000, 0x3F7FFFFF, 0x7149F2CA, 0x7F7FFFFF, 0x7F800000,
    0x7FFFFFFF,
)  # fmt: skip
KERNEL = Kernel("selftest", _THREADS)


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


def prove(device: Gpu) -> None:
    """Raises `BackendUnavailableError` unless the device's arithmetic has the reference's bits."""
    low, high = _inputs()
    with np.errstate(all="ignore"):
        answers = _answers(low, high)
    try:
        queue = device.queue()
        given, results = queue.allocate(2 * _THREADS), queue.allocate(len(answers) * _THREADS)
        queue.write(given, 0, np.append(low, high))
        launch = Launch.of(KERNEL, (1, 1, 1), {"questions": 0, "answers": 1}, {})
        queue.load([launch])([given.handle, results.handle])
        computed = queue.read(results, 0, results.words).reshape(-1, _THREADS)
    except DeviceError as error:
        raise BackendUnavailableError(
            f"{device.label} ({device.name}) cannot run its self-test: {error}"
        ) from error
    for (name, expected), words in zip(answers.items(), computed, strict=True):
        if not np.array_equal(
            expected.view(np.uint32) if expected.dtype == F else expected.astype(np.uint32), words
        ):
            raise BackendUnavailableError(
                f"{device.label} ({device.name}) failed its known-answer test at {name}, so its tokens "
                "would differ from other devices'; update its driver, or use another backend"
            )
