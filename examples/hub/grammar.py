"""A JSON schema as a mask for each token."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance

import gpusample as gs

MAX_PATTERN_PROPERTIES = 64  # compiling takes time cubic in their number, and llguidance sets no limit

# Masks are mostly quick, but one can take seconds. A thread of their own keeps that out of the turns.
_masker = ThreadPoolExecutor(1)


class Grammar:
    """One choice's place in the schema. Leave `matcher` alone until `mask` is done."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self.matcher = matcher.deep_copy()
        self.mask = _masker.submit(self.matcher.compute_bitmask)

    def accept(self, token: int) -> bool:
        """Returns whether the text is complete."""
        self.matcher.consume_token(token)
        _check(self.matcher)
        if self.matcher.is_stopped():
            return True
        self.mask = _masker.submit(self.matcher.compute_bitmask)
        return False


def compile_schema(schema: dict[str, Any], pieces: llguidance.LLTokenizer) -> llguidance.LLMatcher:
    if _pattern_properties(schema) > MAX_PATTERN_PROPERTIES:
        raise _refusal(f"it may have at most {MAX_PATTERN_PROPERTIES} patternProperties")
    # With free whitespace, a small model can write nothing else until it runs out of tokens.
    layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    try:
        json.dumps(schema, allow_nan=False)  # llguidance would read NaN and infinity as null
        source = llguidance.LLMatcher.grammar_from_json_schema({"x-guidance": layout, **schema})
    except ValueError as error:
        raise _refusal(str(error)) from None
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(pieces, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # a schema that no text can start still compiles, and fails only here
    _check(matcher)
    return matcher


def _check(matcher: llguidance.LLMatcher) -> None:
    """A failed matcher raises nothing and allows the stop token, which would pass for a finished text."""
    if matcher.is_error():
        cause = matcher.get_error().removesuffix("\n<non-verbose/>")
        raise _refusal("no text can satisfy it" if cause == "NoExtensionBias" else cause)


def _refusal(cause: str) -> gs.ParameterError:
    return gs.ParameterError("response_format", f"response_format's schema: {cause}")


def _pattern_properties(node: object) -> int:
    if isinstance(node, dict):
        own = node.get("patternProperties")
        return (len(own) if isinstance(own, dict) else 0) + _pattern_properties([*node.values()])
    return sum(map(_pattern_properties, node)) if isinstance(node, list) else 0
