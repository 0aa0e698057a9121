"""One row's share of the scratch memory.

summary | each chunk's best key, and more | NaN flags | raw sums | matches | sorted rows | parts |
gathered ranks | path
"""

from enum import IntEnum, auto
from typing import NamedTuple

from ..limits import MAX_DRAFT, MAX_LOGPROBS
from .sizes import bitmap_words, round_up

PACK = 8  # adjacent tokens, the unit of loading
PREPARE_WORKGROUP = 128
LONG_PASS_WORKGROUP = 128
FEW_CANDIDATES = 256  # one subgroup filters up to this many
SEARCHED_AT_ONCE = 32  # places of a history, by one thread
MAXIMA_AT = 32  # each chunk's best key; then a race's bounds and masses, or the packs' best keys
MATCHES_HEAD = 4  # words between the matches' bitmap and their table
SURVEY_HEAD = 4  # words ahead of a survey's ranks
PART_WORDS = 12  # one workgroup's share of a split pass
GATHERED_AT_ONCE = 4  # ranks that a thread reads from scratch
MOST_SPLITS = 4  # of one row's passes
LONG_PASS = 2048  # packs; rather than read more, chain splits a pass, and general gathers a cut's tokens


class Summary(IntEnum):
    """What one kernel leaves for later ones. First, from the kernel that draws."""

    DEFERRED = 0  # the row is left to the general kernel, or to the next launch of chain
    ASKS = auto()  # of the long pass ahead of that launch
    SPLIT_STEPS = auto()  # those whose passes are stored as parts
    TOKEN = auto()
    STATUS = auto()
    PASSED = auto()  # it is the draft, and the row goes on
    HOLDS_STOPS = auto()
    WINNER_KEY = auto()  # 0 unless the token came from this row's logits, or was forced
    BEST = auto()
    SCALE = auto()
    TOTAL = auto()
    FIRST_ID = auto()
    FIRST_KEY = auto()
    LAST_ID = auto()
    LAST_KEY = auto()
    INVERSE_TOTAL = auto()  # with the next two, adaptive-p's attraction
    TARGET = auto()
    OFFSET = auto()
    # In a tree
    RUNNING_FIRST = auto()  # the running value after the token
    RUNNING_SECOND = auto()
    DEPTH = auto()
    PARENT = auto()  # its position; all bits if no walk leads here
    DRAFT = auto()  # the token that leads here
    # Of the token that the call gives
    GIVEN_TOKEN = auto()
    GIVEN_KEY = auto()  # 0 unless it is a survivor
    GIVEN_P = auto()
    GIVEN_Q = auto()
    # In block verification, the token and key with which the row may end here; the key is 0 if it may not
    ENDING_TOKEN = auto()
    ENDING_KEY = auto()
    # For the kept sets
    STEP = auto()  # the token's place among the row's results; all bits if it has none
    STEPS = auto()  # the number of those results


class Contents(NamedTuple):
    """What a call keeps in scratch."""

    chunk_shift: int  # log2 of the packs in a chunk
    most_singles: int
    race: bool
    pack_maxima: bool
    raw_sums: bool
    survey: bool
    most_matches: int
    sorted_ranks: int
    tree: bool
    splits: int  # passes that workgroups split
    parts: int  # of each
    most_gathered: int  # ranks


def lay_out(vocab_size: int, contents: Contents) -> dict[str, int]:
    """The scalars by which kernels find these contents."""
    chunks = round_up(-(-vocab_size // (PACK << contents.chunk_shift)), 16)
    matches = bitmap_words(vocab_size) + MATCHES_HEAD + (2 << contents.most_matches.bit_length())
    sizes = {
        "nans_at": -(-chunks // PREPARE_WORKGROUP),
        "raw_at": 2 * chunks * contents.raw_sums + (SURVEY_HEAD + 2 * MAX_LOGPROBS) * contents.survey,
        "matches_at": matches if contents.most_matches else 0,
        "sorted_at": 2 * contents.sorted_ranks,
        "merged_at": 2 * contents.sorted_ranks,
        "parts_at": contents.splits * contents.parts * PART_WORDS,
        "gathered_at": 2 * round_up(contents.most_gathered, GATHERED_AT_ONCE),
    }
    each = 5 if contents.pack_maxima else 3 if contents.race else 2 if contents.sorted_ranks else 1
    scalars = {"chunks": chunks, "chunk_shift": contents.chunk_shift, "most_singles": contents.most_singles}
    scalars |= {"parts": contents.parts, "most_gathered": contents.most_gathered}
    end = MAXIMA_AT + (chunks + contents.most_singles) * each
    for name, size in sizes.items():
        scalars[name], end = end, end + round_up(size, 4)
    return scalars | {"scratch_stride": round_up(end + MAX_DRAFT * contents.tree, 32)}
