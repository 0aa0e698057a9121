"""Everything that one draw depends on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from .exact import Floats


@dataclass(frozen=True)
class Row:
    settings: Any
    operands: Mapping[str, Any]
    seed: int
    position: int
    history: Any  # int32: the prompt, then the accepted tokens
    prompt_length: int
    vocab_start: int
    logits: Floats
    unconditional: Floats | None = None
    mask: Any = None  # bool
    running: Any = None  # the running value after the last token, if one was noted

    def __getitem__(self, operand: str) -> Any:
        return self.operands[operand]

    def columns(self, tokens: Any) -> Any:
        """The columns of those `tokens` that lie in the vocabulary."""
        columns = np.asarray(tokens, np.int64) - self.vocab_start
        return columns[(columns >= 0) & (columns < len(self.logits))]
