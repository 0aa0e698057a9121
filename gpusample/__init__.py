"""Token sampling for language models on CUDA, Vulkan and the CPU, with the same answer on each."""

from pathlib import Path as _Path

# Where git makes no symbolic links, as on Windows, a clone has files in their place.
if _Path(__path__[0], "backends").is_file():
    __path__.append(str(_Path(__path__[0]).parent))

from .batch import Batch
from .engine.dispatch import devices, get_device
from .errors import (
    BackendUnavailableError,
    DeviceError,
    GpuSampleError,
    MemoryLimitError,
    NoTokenError,
    ParameterError,
)
from .explainer import explain
from .explaining.explanation import Explanation
from .params import SamplingParams
from .result import Result, Scores, Status, Verified
from .rules.stage_tracing import stage
from .sampler import Sampler
from .scorer import score
from .sequence import Sequence
from .stateless import filter_logits, probs, sample
from .vocabulary import Vocabulary

__version__ = "0.2.0"

__all__ = [
    "BackendUnavailableError",
    "Batch",
    "DeviceError",
    "Explanation",
    "GpuSampleError",
    "MemoryLimitError",
    "NoTokenError",
    "ParameterError",
    "Result",
    "Sampler",
    "SamplingParams",
    "Scores",
    "Sequence",
    "Status",
    "Verified",
    "Vocabulary",
    "devices",
    "explain",
    "filter_logits",
    "get_device",
    "probs",
    "sample",
    "score",
    "stage",
]
