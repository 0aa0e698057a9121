"""Pins a SPIR-V module's float32 rounding and infinities, on devices that can promise them.

An execution mode cannot be a specialisation constant, so it is added when the module is loaded.
"""

import numpy as np

_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 10, 15, 16, 17
_CAPABILITIES = (4466, 4467)  # SignedZeroInfNanPreserve, RoundingModeRTE
_MODES = (4461, 4462)  # the same two
_HEADER_WORDS = 5
_PREAMBLE_WORDS = 256  # the entry point lies within these


def _instruction(opcode: int, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | opcode, *operands]


def with_float_controls(module: bytes) -> bytes:
    words: list[int] = np.frombuffer(module[: 4 * _PREAMBLE_WORDS], "<u4").tolist()

    def skip(at: int) -> int:
        return at + (words[at] >> 16)

    extensions_at = _HEADER_WORDS
    while words[extensions_at] & 0xFFFF == _CAPABILITY:
        extensions_at = skip(extensions_at)
    entry_at = extensions_at
    while words[entry_at] & 0xFFFF != _ENTRY_POINT:
        entry_at = skip(entry_at)
    modes_at, entry = skip(entry_at), words[entry_at + 2]

    name = np.frombuffer(b"SPV_KHR_float_controls\0\0", "<u4").tolist()
    declarations = [word for capability in _CAPABILITIES for word in _instruction(_CAPABILITY, capability)]
    modes = [word for mode in _MODES for word in _instruction(_EXECUTION_MODE, entry, mode, 32)]
    head = [
        *words[:extensions_at],
        *declarations,
        *_instruction(_EXTENSION, *name),
        *words[extensions_at:modes_at],
    ]
    return np.array([*head, *modes, *words[modes_at:]], "<u4").tobytes() + module[4 * _PREAMBLE_WORDS :]
