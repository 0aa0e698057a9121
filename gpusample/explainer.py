"""`explain`, for a row that has no sequence."""

from typing import Any

from .explaining.explanation import Explanation
from .inputs.matrices import read_floats
from .params import SamplingParams
from .sampler import Sampler


def explain(
    logits: Any,
    params: SamplingParams,
    *,
    prompt: Any = (),
    tokens: Any = (),
    mask: Any = None,
    unconditional: Any = None,
    vocab_size: int | None = None,
    vocab_start: int = 0,
) -> Explanation:
    """What each rule does to one row, after `prompt` and the accepted `tokens`. It runs on the CPU."""
    matrix = read_floats("logits", logits)
    if not matrix.shape or not matrix.width:
        raise matrix.refusal("must be [vocab] or [1, width], with at least one column")
    size = matrix.width if vocab_size is None else vocab_size
    with Sampler(size, vocab_start=vocab_start, backend="cpu") as sampler:
        return sampler.add(params, prompt, tokens=tokens).explain(
            logits, mask=mask, unconditional=unconditional
        )
