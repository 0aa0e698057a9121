"""Every argument that some kernel takes. A template declares its buffers, and gets the scalars it names."""

from enum import IntFlag, auto
from typing import NamedTuple

from ..inputs.matrices import FLOAT_TYPES


class BufferArgument(NamedTuple):
    """An array of 32-bit words. Kernels also see it as `<name>_pairs` and `<name>_quads`."""

    name: str
    movable: bool = False  # it may be replaced under a recorded graph
    optional: bool = False  # only CUDA has it
    table: bool = False  # on CUDA a short one travels in the launch, which spares an upload


INPUTS = ("logits", "unconditional", "mask", "tokens", "draft_probs", "parents")
# A step's handles come in this order.
BUFFERS = (
    *map(BufferArgument, INPUTS),
    BufferArgument("blocks", table=True),  # where each row's sequence begins in `state`
    BufferArgument("state", movable=True),
    BufferArgument("scratch"),
    BufferArgument("results"),
    BufferArgument("mirror", optional=True),  # the results' head, in host memory
    BufferArgument("expanded"),
)
SLOTS = {buffer.name: slot for slot, buffer in enumerate(BUFFERS)}

# Offsets and strides count elements.
SCALARS = (
    *("vocab", "vocab_start", "positions", "options", "blocks_at", "row_count", "copied_words"),
    *(f"{name}_{part}" for name in INPUTS for part in ("at", "stride")),
    "tokens_width",
    "turn",  # a launch's first position, and the only one that it takes of rows with a running value
    "min_match",
    # Results
    *("first_row", "status_at", "token_counts_at", "logprobs_at", "top_n", "id_n"),
    *("kept_counts_at", "entropy_at", "path_at", "expanded_stride", "kept_at"),
    # Scratch, within one row's share
    *("chunks", "chunk_shift", "most_singles", "scratch_stride"),
    *("nans_at", "raw_at", "matches_at", "sorted_at", "merged_at", "parts_at", "gathered_at"),
    "most_gathered",  # ranks
    "parts",  # of a pass that workgroups split
    "splits_done",  # by earlier launches
    "run_length",  # of a merge; for the draw, of a tile
)

ONE_TYPE = {dtype: f"ONLY_{dtype.upper()}" for dtype in FLOAT_TYPES}  # of logits
# What a variant of a kernel may be compiled with.
FEATURES = (
    "RULES",  # masks of words, allowed ids, biases, penalties, and what the search finds
    "RARE_RULES",  # guidance, rounding, bool masks, and penalties on drafts
    "DRAFT_PROBS",
    "MANY",  # more than a few candidates
    "RARE_STAGES",  # users' own, XTC with protected ids, and those with a running value
    "PATHS",  # a draw's place in the grid does not tell its history: trees, and scoring
    "GATHERED",  # a top-k too large for the candidates has its tokens gathered in scratch
    "WHOLE_ROWS",  # the rows that reach the general kernel will need long passes
    "RACE",
    "RAW_SUMS",  # for raw logprobs
    *ONE_TYPE.values(),
)


class Option(IntFlag):
    """The bits of the scalar `options`."""

    FLOAT16 = auto()
    BFLOAT16 = auto()
    MASK_WORDS = auto()
    MASK_BYTES = auto()
    WIDE_TOKENS = auto()  # int64
    DRAFT_PROBS = auto()
    RACE = auto()
    PACK_MAXIMA = auto()  # prepare also writes the best key of each of a chunk's four packs
    PUBLISH = auto()  # the kernel that draws writes the results itself
    APPEND = auto()
    TOTAL = auto()  # the survivors' total mass is wanted
    SUMMARY = auto()  # a later kernel needs the draw's summary
    LOGPROBS = auto()
    SCORES = auto()  # expand writes scores, not probabilities
    TWO_SHORTCUTS = auto()  # race takes its own rows, and bounded or chain all others
    BESIDE = auto()  # the launch runs beside the one before it
    SPLIT_FOLLOWS = auto()  # chain may leave a pass to long_pass
    CLEAR = auto()  # the two halves of a search
    SEARCH = auto()
    SURVEY_ONLY = auto()  # the two halves of raw logprobs
    SURVEYED = auto()
    UNLESS_STOPPED = auto()  # accept leaves a sequence alone that has stopped
    TREE = auto()
    WIDE_PARENTS = auto()  # int64
    SCORING = auto()  # the call gives each row's token
    DEPTHS = auto()  # a row's tokens are a run of MAX_DRAFT, and then how many of them precede its own
    ANY_TURN = auto()  # the tokens are settled, and amend only flags loops
