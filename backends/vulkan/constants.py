"""Writes a kernel's sizes into its SPIR-V, so that no driver has to specialise it.

MoltenVK before 1.3 leaves a constant that sizes an array at its default, and gives no error.
"""

from array import array
from collections.abc import Sequence

_SPEC_CONSTANT, _CONSTANT, _FUNCTION, _DECORATE = 50, 43, 54, 71
_SPEC_ID = 1
_HEADER_WORDS = 5


def frozen(module: bytes, values: Sequence[int]) -> bytes:
    """Makes each specialisation constant a plain one. `values` are in the order of their ids."""
    words, at = array("I", module), _HEADER_WORDS
    head, value_of = words[:at], {}
    while (opcode := words[at] & 0xFFFF) != _FUNCTION:
        instruction = words[at : at + (words[at] >> 16)]
        at += len(instruction)
        if opcode == _DECORATE and instruction[2] == _SPEC_ID:
            value_of[instruction[1]] = values[instruction[3]]
            continue
        if opcode == _SPEC_CONSTANT:
            instruction[0] += _CONSTANT - _SPEC_CONSTANT
            instruction[3] = value_of.get(instruction[2], instruction[3])
        head += instruction
    return (head + words[at:]).tobytes()
