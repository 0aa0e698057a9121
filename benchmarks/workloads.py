"""What is measured: the requests, and the cells of the grid."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from gpusample import SamplingParams, stage

VOCABULARY = 151_936
SPOT_VOCABULARIES = (32_000, 50_257, 262_144)
ROWS = (1, 8, 64, 256)
DTYPES = ("float32", "bfloat16")
MIXED_ROWS = 64


@dataclass(frozen=True)
class Workload:
    description: str
    params: tuple[SamplingParams, ...]  # rows take these in turn
    plan: str = "auto"
    history: int = 0
    masked: bool = False
    drafts: int = 0
    draft_probs: bool = False
    method: str = "token"
    tree: bool = False


_CHAT = SamplingParams(temperature=0.7, top_k=50, top_p=0.9)
_NUCLEUS = SamplingParams(temperature=0.7, top_p=0.95)
_FLAT = SamplingParams(temperature=1.5, top_p=0.95)
_MIN_P = SamplingParams(min_p=0.05)
_WIDE = SamplingParams(top_k=1000, top_p=0.95)
_PENALTIES = _CHAT.replace(
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    presence_penalty=0.1,
    penalize_prompt="all",
    logit_bias={token: 1.0 if token % 2 else -2.0 for token in range(100, 360, 13)},
)
_LLAMA_CPP = SamplingParams.from_llama_cpp({}).replace(
    dry_multiplier=0.8, dry_window=None, dry_breaker_ids=(18, 26, 42, 198), xtc_probability=0.5
)


def _top_a(survivors: Any) -> Any:
    return survivors.with_p_at_least(0.2 * survivors.best_p * survivors.best_p)


def _after_a_long_prompt(description: str, **settings: Any) -> Workload:
    return Workload(
        f"chat after 32,000 tokens, with {description}", (_CHAT.replace(**settings),), history=32_000
    )


_DRY: dict[str, Any] = {"dry_multiplier": 0.8, "dry_breaker_ids": (18, 26, 42, 198)}
_XTC: dict[str, Any] = {"xtc_probability": 0.5}
_RULES = {
    "sequence-bias": _after_a_long_prompt(
        "100 biased pairs", sequence_bias=[([token // 2, token], 0.5) for token in range(100, 200)]
    ),
    "begin-suppress": _after_a_long_prompt("2 tokens banned at first", begin_suppress_ids=[220, 257]),
    "forced": _after_a_long_prompt("3 forced tokens", forced_ids={0: 5, 1: 6, 2: 7}),
    "thinking": _after_a_long_prompt(
        "a thinking budget whose markers are searched for in all of them",
        thinking_budget=100,
        thinking_start_ids=[510, 511],
        thinking_end_ids=[509],
    ),
    "loops": _after_a_long_prompt("the loop flag, for periods up to 256", loop_max_period=256),
    "dry": _after_a_long_prompt("DRY over all of them", **_DRY),
    "long-breakers": _after_a_long_prompt(
        "DRY and 200 breakers of two tokens",
        dry_breaker_sequences=[(token, 25) for token in range(300, 500)],
        **_DRY,
    ),
    "xtc-protected": _after_a_long_prompt(
        "XTC at 0.5 and 3 protected ids", xtc_protected_ids=[2, 18, 198], **_XTC
    ),
    "mirostat": _after_a_long_prompt("Mirostat at 5", mirostat_tau=5),
    "adaptive-p": _after_a_long_prompt("adaptive-p at 0.3", adaptive_target=0.3),
    "own-stage": _after_a_long_prompt("top-a as a user's stage", stages=[stage(_top_a)()]),
    "raw-logprobs": _after_a_long_prompt("`logprobs=0`", logprobs=0),
    "chosen-logprobs": _after_a_long_prompt("the raw logprobs of 8 ids", logprob_token_ids=range(8)),
}
_UNBOUNDED = {
    "sigma": Workload("top-n-sigma 1 alone", (SamplingParams(top_n_sigma=1),)),
    "eta": Workload("eta 0.001 alone", (SamplingParams(eta_cutoff=1e-3),)),
    "epsilon": Workload("epsilon 0.0003 alone", (SamplingParams(epsilon_cutoff=3e-4),)),
    "dynatemp": Workload("chat, after a temperature of 0.7 ± 0.3", (_CHAT.replace(dynatemp_range=0.3),)),
    "xtc-first": Workload("XTC at 0.5, and then chat", (_CHAT.replace(order=["xtc"], **_XTC),)),
    "mirostat-alone": Workload("Mirostat at 5 alone", (SamplingParams(mirostat_tau=5),)),
    "own-alone": Workload("top-a alone, as a user's stage", (SamplingParams(stages=[stage(_top_a)()]),)),
    "typical": Workload("typical-p 0.9 alone", (SamplingParams(typical_p=0.9),)),
    "k5000": Workload("top-k 5000, top-p 0.95", (_WIDE.replace(top_k=5000),)),
}


def _among_chat(name: str) -> Workload:
    return Workload(f"one row of {name} among chat", (*_UNBOUNDED[name].params, *[_CHAT] * (MIXED_ROWS - 1)))


WORKLOADS = {
    "chat": Workload("T 0.7, top-k 50, top-p 0.9", (_CHAT,)),
    "nucleus": Workload("T 0.7, top-p 0.95", (_NUCLEUS,)),
    "flat": Workload("T 1.5, top-p 0.95", (_FLAT,)),
    "min-p": Workload("T 1, min-p 0.05", (_MIN_P,)),
    "wide": Workload("T 1, top-k 1000, top-p 0.95", (_WIDE,)),
    "plain": Workload("T 1", (SamplingParams(),)),
    "greedy": Workload("T 0", (SamplingParams(temperature=0),)),
    "sort": Workload('nucleus with `plan="sort"`, beside PyTorch\'s sort only', (_NUCLEUS,), plan="sort"),
    "mixed": Workload(
        "chat, nucleus, flat, min-p and wide in turn, row by row", (_CHAT, _NUCLEUS, _FLAT, _MIN_P, _WIDE)
    ),
    "penalties": Workload(
        "chat, three penalties over 2,048 tokens, 20 biases and a mask",
        (_PENALTIES,),
        history=2048,
        masked=True,
    ),
    "logprobs": Workload(
        "penalties, with 5 raw logprobs", (_PENALTIES.replace(logprobs=5),), history=2048, masked=True
    ),
    "llama.cpp": Workload(
        "llama.cpp's default chain, DRY over 4,096 tokens, XTC at 0.5", (_LLAMA_CPP,), history=4096
    ),
    **_UNBOUNDED,
    **{f"one-{name}": _among_chat(name) for name in _UNBOUNDED},
    "verify": Workload("`verify` of 4 drafts under chat", (_CHAT,), drafts=4),
    "verify-probs": Workload("verify, with `draft_probs`", (_CHAT,), drafts=4, draft_probs=True),
    "block": Workload(
        'verify-probs, with `method="block"`', (_CHAT,), drafts=4, draft_probs=True, method="block"
    ),
    "tree": Workload("`verify` of a binary tree of 16 drafts under chat", (_CHAT,), drafts=16, tree=True),
    "chat-select": Workload('chat with `plan="select"`', (_CHAT,), plan="select"),
    "k256-select": Workload("chat-select with top-k 256", (_CHAT.replace(top_k=256),), plan="select"),
    **_RULES,
}
RULES = tuple(_RULES)
MIXED = ("chat", "nucleus", "flat", "min-p", "wide")
BASIC = (*MIXED, "plain", "greedy", "sort")
FEATURES = ("penalties", "logprobs", "llama.cpp")
UNBOUNDED = tuple(_UNBOUNDED)  # they pass over the whole row
AMONG_CHAT = tuple(f"one-{name}" for name in UNBOUNDED)
VERIFY = ("verify", "verify-probs")
SPECULATION = ("block", "tree")  # no peer is timed
SCRATCH = ("chat-select", "k256-select")


class Cell(NamedTuple):
    workload: str
    rows: int
    dtype: str = "float32"
    inputs: str = "real"  # or "normal" or "equal"
    vocab: int = VOCABULARY

    @property
    def spec(self) -> Workload:
        return WORKLOADS[self.workload]

    @property
    def logit_rows(self) -> int:
        return self.rows * (self.spec.drafts + 1)

    @property
    def logit_bytes(self) -> int:
        return self.logit_rows * self.vocab * (4 if self.dtype == "float32" else 2)

    def baselines(self) -> list[Cell]:
        """Our own cells, by whose time this one's target is set."""
        if self.workload == "mixed":
            return [self._replace(workload=name) for name in MIXED]
        if self.workload in AMONG_CHAT:
            return [self._replace(workload="chat"), self._replace(workload=self.workload[4:], rows=1)]
        if self.workload in FEATURES + VERIFY + SPECULATION + RULES + UNBOUNDED:
            return [self._replace(workload="chat", rows=self.logit_rows, inputs="real")]
        return []

    def __str__(self) -> str:
        inputs = "" if self.inputs == "real" else f" {self.inputs}"
        vocab = "" if self.vocab == VOCABULARY else f" vocab {self.vocab}"
        return f"{self.workload} x{self.rows} {self.dtype}{inputs}{vocab}"


@cache
def row_params(workload: str, row: int) -> SamplingParams:
    choices = WORKLOADS[workload].params
    return choices[row % len(choices)].replace(seed=1000 + row)
