"""A row's stages as the short list of steps that templates/lib/filters runs."""

from enum import IntEnum, IntFlag, auto

from .operands import active_stages
from .params import SamplingParams


class Op(IntEnum):
    MEASURE = 0
    DRAW = auto()
    FIRST = auto()
    TEMPERATURE = auto()
    DYNATEMP = auto()
    SIGMA = auto()
    TOP_K = auto()
    TOP_P = auto()
    MIN_P = auto()
    TYPICAL = auto()
    EPSILON = auto()
    ETA = auto()
    TOSS = auto()
    XTC = auto()
    XTC_DROP = auto()
    KEEP = auto()
    KEEP_TYPICAL = auto()
    SETTLE = auto()


class Step(IntFlag):
    """Bits beside a step's op: which totals to take after it, over what, and what follows."""

    COUNT = 1 << 8
    MASS = auto()
    DEPTH = auto()
    SPREAD = auto()
    ENDS = auto()
    NEAR = auto()  # only over the tokens within the proposed distance
    PROPOSED = auto()  # only down to the proposed end
    COMMIT = auto()  # the proposed end becomes the survivors'


LONGEST_CHAIN = 32
# What a lost toss skips.
XTC_STEPS = (Step.COUNT | Step.MASS, Op.XTC | Step.COUNT | Step.ENDS | Step.PROPOSED, Op.XTC_DROP)


# Nearly every request's stages fit this order, for which finish has code without a loop.
USUAL_ORDER = ("temperature", "top_k", "top_p", "min_p", "xtc", "temperature", "first")
LAST_STEP = int(Op.DRAW | Step.MASS)


def steps_of(stage: str, min_keep: int = 1) -> list[int]:
    def at_least_min_keep(op: int) -> list[int]:
        return [op, Op.KEEP | Step.COMMIT] if min_keep > 1 else [op | Step.COMMIT]

    steps: dict[str, list[int]] = {
        "first": [Op.FIRST | Step.COMMIT],
        "temperature": [Op.TEMPERATURE],
        "dynatemp": [Step.COUNT | Step.MASS | Step.DEPTH, Op.DYNATEMP | Step.COMMIT],
        "top_n_sigma": [Step.ENDS, Op.SETTLE | Step.COUNT | Step.SPREAD, Op.SIGMA | Step.COMMIT],
        "top_k": [Op.TOP_K | Step.COMMIT],
        "top_p": [Step.MASS, *at_least_min_keep(Op.TOP_P)],
        "min_p": at_least_min_keep(Op.MIN_P),
        "typical_p": [
            Step.MASS | Step.DEPTH,
            Op.TYPICAL,
            *[Op.KEEP_TYPICAL] * (min_keep > 1),
            Step.ENDS | Step.NEAR,
            Op.SETTLE,
        ],
        # These two can put their threshold above the best token, so they always need KEEP.
        "epsilon_cutoff": [Step.MASS, Op.EPSILON, Op.KEEP | Step.COMMIT],
        "eta_cutoff": [Step.MASS | Step.DEPTH, Op.ETA, Op.KEEP | Step.COMMIT],
        "xtc": [Op.TOSS, *XTC_STEPS],
    }
    return [int(step) for step in steps[stage]]


def chain_of(params: SamplingParams) -> list[int]:
    return [
        *(step for stage in active_stages(params) for step in steps_of(stage, params.min_keep)),
        LAST_STEP,
    ]


def usual_stages(params: SamplingParams) -> int:
    """A bit for each place in USUAL_ORDER that the stages take; 0 if they do not fit."""
    left, bits = list(active_stages(params)), 0
    for place, stage in enumerate(USUAL_ORDER):
        if left[:1] == [stage]:
            del left[0]
            bits |= 1 << place
    return 0 if left or params.min_keep > 1 else bits
