"""Attention for one new token that does not copy the cache for each head of a group.

Given a mask, transformers 5.17 makes that copy, which can take longer than the rest of the pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .capture import CAPTURING

_UNGROUPED = SimpleNamespace(is_causal=False)  # in place of the attention's module


def _attend(
    sdpa: Callable[..., Any],
    thread: int,
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    *more: Any,
    **named: Any,
) -> Any:
    """A group's heads pass for one head's positions."""
    (rows, heads, length, size), groups = query.shape, key.shape[1]
    mask = more[0] if more else named.get("attention_mask")
    alike = mask is not None and mask.shape[1] == 1 and named.get("position_bias") is None  # for all heads
    if threading.get_ident() != thread or length != 1 or heads == groups or not alike:
        return sdpa(module, query, key, value, *more, **named)
    output, _ = sdpa(_UNGROUPED, query.reshape(rows, groups, -1, size), key, value, *more, **named)
    return output.transpose(1, 2).reshape(rows, 1, heads, -1), None


@contextmanager
def grouped_attention() -> Iterator[None]:
    with CAPTURING:
        overrides = ALL_ATTENTION_FUNCTIONS._local_mapping
        before = dict(overrides)
        try:
            overrides["sdpa"] = partial(_attend, ALL_ATTENTION_FUNCTIONS["sdpa"], threading.get_ident())
            yield
        finally:
            overrides.pop("sdpa", None)
            overrides.update(before)
