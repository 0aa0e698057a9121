"""llama.cpp's grammars, as masks.

Its matcher can take longer over a whole vocabulary than a small model takes for a token. So it is asked about
as few tokens as give the same draw.
"""

import ctypes
import re
import weakref
from typing import Any

import llama_cpp
import numpy as np
from llama_cpp.llama_grammar import LlamaGrammar

from ...errors import ParameterError
from ...params import SamplingParams
from ...rules.amendments.thinking import closing_of
from ...rules.exact import sanitize
from ...rules.recipe import recipe_of
from .tokens import Tokens

__all__ = ["Matcher"]

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_LITERALS_AND_COMMENTS = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*]|#[^\r\n]*', re.DOTALL)
# The score rules that change only tokens of the history, or those with a bias.
_LOCAL_RULES = {
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "dry_multiplier",
    "no_repeat_ngram_size",
    "logit_bias",
}


class Matcher:
    """One text's place in a grammar. A grammar that llama.cpp cannot read is refused as `name`."""

    def __init__(self, tokens: Tokens, grammar: LlamaGrammar, name: str = "grammar") -> None:
        if not isinstance(grammar, LlamaGrammar):
            raise ParameterError(name, f"{name} must be a LlamaGrammar, not {type(grammar).__name__}")
        text = grammar._grammar
        if re.search("[\0\ud800-\udfff]", text):
            raise ParameterError(name, f"{name} holds a NUL or half of a surrogate pair")
        self._native = llama_cpp.llama_sampler_init_grammar(
            tokens.handle, text.encode(), grammar._root.encode()
        )
        if not self._native:
            raise ParameterError(
                name,
                f"llama.cpp cannot read {name} as GBNF. It needs a root rule, and takes no undefined rule, "
                "left recursion or nesting past about 250 levels, as from a larger maxLength or maxItems",
            )
        weakref.finalize(self, llama_cpp.llama_sampler_free, self._native)
        self._tokens = tokens
        # Such as <think> or <[7]>, which match a token whatever its text begins with.
        self._names_tokens = "<" in _LITERALS_AND_COMMENTS.sub("", text)

    def accept(self, token: int) -> None:
        """Only for a token that the last mask allowed: llama.cpp aborts the process on any other."""
        llama_cpp.llama_sampler_accept(self._native, token)

    def mask(self, logits: Any, params: SamplingParams, history: Any, within: Any = None) -> Any:
        """The allowed tokens `within` a mask, less some that the first filter would drop anyway."""
        leading = self._leading_allowed(logits, params, history, within)
        mask = np.zeros(self._tokens.count, bool)
        if leading is not None:
            mask[leading] = True
        elif self._names_tokens:
            mask[self._allowed_among(np.arange(len(mask)))] = True
        else:
            for depth, (level, parents) in enumerate(self._tokens.prefix_tree):
                asked = level[mask[parents]] if depth else level
                if not len(asked):
                    break
                mask[self._allowed_among(asked)] = True
        return mask if within is None else mask & within

    def _leading_allowed(self, logits: Any, params: SamplingParams, history: Any, within: Any) -> Any:
        """Allowed tokens that are sure to include all that top-k keeps, or None if that is not sure."""
        recipe = recipe_of(params)
        count = 4 * recipe.first_count + 32
        if not recipe.first_count or count >= self._tokens.count or not recipe.scoring <= _LOCAL_RULES:
            return None
        # A token whose score may change, or that may be forced, is always asked about and never counted on.
        changing = np.zeros(self._tokens.count, bool)
        changing[self._tokens.ends] = True
        changing[list((params.forced_ids or {}).values())] = True
        if params.thinking_budget is not None:
            changing[list(closing_of(params))] = True
        if recipe.scoring:
            changing[history] = changing[list(params.logit_bias or ())] = True
        scores = sanitize(np.asarray(logits, np.float32)[: self._tokens.count])
        leading = scores >= np.partition(scores, -count)[-count]
        allowed = self._allowed_among(np.flatnonzero(leading | changing))
        allowed = allowed if within is None else allowed[within[allowed]]
        return allowed if np.count_nonzero(~changing[allowed]) >= recipe.first_count else None

    def _allowed_among(self, ids: Any) -> Any:
        candidates = np.zeros(len(ids), _CANDIDATE)
        candidates["id"] = ids
        first = ctypes.pointer(llama_cpp.llama_token_data.from_buffer(candidates.data))
        array = llama_cpp.llama_token_data_array(first, len(ids), -1, False)
        llama_cpp.llama_sampler_apply(self._native, ctypes.pointer(array))
        return ids[candidates["logit"] == 0]
