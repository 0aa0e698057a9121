"""The arguments that every kernel takes, and the layout of its scratch memory.

Signatures, bindings and constants in the templates all derive from this file.
"""

from enum import IntEnum, IntFlag, auto
from typing import NamedTuple


class BufferArgument(NamedTuple):
    """An array of 32-bit words. Kernels also see it four words at a time, as `<name>_quads`."""

    name: str
    written: bool = False
    movable: bool = False  # it may be replaced under a recorded graph
    optional: bool = False  # only CUDA has it


INPUTS = ("logits", "unconditional", "mask", "tokens", "draft_probs")
BUFFERS = (
    *map(BufferArgument, INPUTS),
    BufferArgument("blocks"),  # where each row's sequence begins in `state`
    BufferArgument("state", written=True, movable=True),
    BufferArgument("scratch", written=True),
    BufferArgument("results", written=True),
    BufferArgument("mirror", written=True, optional=True),  # the results' head, in host memory
    BufferArgument("expanded", written=True),
)


class Scalars(NamedTuple):
    """At most 32 words, which is what Vulkan promises for push constants. Offsets count elements."""

    vocab: int = 0
    vocab_start: int = 0
    positions: int = 1
    options: int = 0
    action: int = 0
    blocks_at: int = 0
    # Inputs
    logits_at: int = 0
    logits_stride: int = 0
    unconditional_at: int = 0
    unconditional_stride: int = 0
    mask_at: int = 0
    mask_stride: int = 0
    tokens_at: int = 0
    tokens_stride: int = 0
    tokens_width: int = 0
    draft_probs_at: int = 0
    draft_probs_stride: int = 0
    # Results
    first_row: int = 0
    status_at: int = 0
    counts_at: int = 0
    logprobs_at: int = 0
    top_n: int = 0
    # Scratch, within one row's share
    chunks: int = 0
    chunk_shift: int = 0  # log2 of the packs in a chunk
    most_loose: int = 0  # tallied tokens that may each be a chunk of their own
    scratch_stride: int = 0
    nans_at: int = 0
    raw_at: int = 0
    marks_at: int = 0
    sorted_at: int = 0
    merged_at: int = 0
    run_length: int = 0  # of a merge; for finish, of a tile


class Option(IntFlag):
    FLOAT16 = auto()  # these two bits are the index in FLOAT_TYPES
    BFLOAT16 = auto()
    RACE = auto()
    MASK_WORDS = auto()
    MASK_BYTES = auto()
    WIDE_TOKENS = auto()  # int64
    DRAFT_PROBS = auto()
    PUBLISH = auto()  # finish writes the results itself
    PUSH = auto()
    MEASURED = auto()  # the survivors' total mass is wanted
    SORTED = auto()
    SUMMARY = auto()  # a later kernel needs finish's summary
    LOGPROBS = auto()
    SCOUTED = auto()  # finish has a second workgroup for each row
    SCORES = auto()  # expand writes scores, not probabilities
    CLEAR = auto()
    SEARCH = auto()
    RESCORED = auto()  # some row is guided or rounded
    PACK_MAXIMA = auto()  # prepare also writes the best key of each of a chunk's four packs


class Summary(IntEnum):
    """What finish leaves for later kernels, at the start of a row's scratch."""

    TOKEN = 0
    STATUS = auto()
    PASSED = auto()  # it is the draft, and the row goes on
    HOLDING = auto()
    LOOSE = auto()
    WINNER_KEY = auto()  # 0 unless the token came from this row's logits
    BEST = auto()
    SCALE = auto()
    TOTAL = auto()
    FIRST_ID = auto()
    FIRST_KEY = auto()
    LAST_ID = auto()
    LAST_KEY = auto()


MAXIMA_AT = 32  # each chunk's best key; then a race's bounds and masses, or the packs' best keys
MARKS_HEAD = 4  # words between the marks' bitmap and their table
SCOUTED_HEAD = 4  # words ahead of a scout's ranks
PACK = 8  # adjacent tokens, the unit of loading
PREPARE_WORKGROUP = 128
MARK_PLACES = 32  # of a history, that one thread searches
