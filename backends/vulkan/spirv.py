"""Adds execution modes to a SPIR-V module, on devices that can promise them.

An execution mode cannot be a specialisation constant, so it is added when the module is loaded.
"""

from typing import NamedTuple

import numpy as np

_EXTENSION, _ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 10, 15, 16, 17
_HEADER_WORDS = 5
_PREAMBLE_WORDS = 256  # the entry point lies within these


class Mode(NamedTuple):
    extension: str  # Vulkan's
    spirv_extension: str
    operands: tuple[tuple[int, ...], ...]  # of each OpExecutionMode
    capabilities: tuple[int, ...] = ()
    feature: int = 0  # the VkStructureType that enables it, if one must


# SignedZeroInfNanPreserve and RoundingModeRTE, for float32.
FLOAT_CONTROLS = Mode(
    "VK_KHR_shader_float_controls", "SPV_KHR_float_controls", ((4461, 32), (4462, 32)), (4466, 4467)
)
# Lanes that a branch has parted run together again after it: always, or if all of them entered it.
MAXIMAL_RECONVERGENCE = Mode(
    "VK_KHR_shader_maximal_reconvergence", "SPV_KHR_maximal_reconvergence", ((6023,),), feature=1000434000
)
UNIFORM_CONTROL_FLOW = Mode(
    "VK_KHR_shader_subgroup_uniform_control_flow",
    "SPV_KHR_subgroup_uniform_control_flow",
    ((4421,),),
    feature=1000323000,
)


def _instruction(opcode: int, *operands: int) -> list[int]:
    return [(len(operands) + 1) << 16 | opcode, *operands]


def with_mode(module: bytes, mode: Mode) -> bytes:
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

    name = mode.spirv_extension.encode()
    declarations = [word for each in mode.capabilities for word in _instruction(_CAPABILITY, each)]
    modes = [word for each in mode.operands for word in _instruction(_EXECUTION_MODE, entry, *each)]
    head = [
        *words[:extensions_at],
        *declarations,
        *_instruction(_EXTENSION, *np.frombuffer(name + bytes(4 - len(name) % 4), "<u4").tolist()),
        *words[extensions_at:modes_at],
    ]
    return np.array([*head, *modes, *words[modes_at:]], "<u4").tobytes() + module[4 * _PREAMBLE_WORDS :]
