"""Times `score` with kept sets under top-p, beside PyTorch's sort.

python -m benchmarks.score
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import torch

import gpusample as gs

from .inputs import home, logit_sets
from .rig import WrongTokensError, wall_time
from .workloads import VOCABULARY

TOP_P, TARGET = 0.95, 8
_SORTED_AT_ONCE = 512  # rows, since the sort takes several times their memory


def ours(logits: torch.Tensor, tokens: torch.Tensor) -> tuple[Any, Any]:
    scores = gs.score(logits, tokens, gs.SamplingParams(top_p=TOP_P), return_kept=True, backend=home())
    return scores.logprobs, scores.kept


def by_sorting(logits: torch.Tensor, tokens: torch.Tensor) -> tuple[Any, Any]:
    """Its kept sets stay as bools."""
    logprobs, masks = [], []
    for rows, own in zip(
        torch.split(logits, _SORTED_AT_ONCE), torch.split(tokens, _SORTED_AT_ONCE), strict=True
    ):
        probs, order = rows.float().softmax(-1).sort(descending=True)
        kept = torch.empty_like(order, dtype=torch.bool).scatter_(1, order, probs.cumsum(-1) - probs < TOP_P)
        logprobs.append(rows.float().masked_fill(~kept, -torch.inf).log_softmax(-1).gather(1, own[:, None]))
        masks.append(kept)
    return torch.cat(logprobs)[:, 0], masks


def line(positions: int, dtype: str, vocab: int) -> str:
    logits = logit_sets(positions, dtype, "real", vocab)[0]
    tokens = logits.argmax(-1)
    if not torch.allclose(ours(logits, tokens)[0], by_sorting(logits, tokens)[0], atol=0.05):  # near-ties
        raise WrongTokensError("the two give other logprobs")

    def milliseconds(way: Callable[..., tuple[Any, Any]]) -> float:
        return wall_time(lambda given: way(given, tokens)[0].sum().item(), [logits]) / 1e3

    own, peer = milliseconds(ours), milliseconds(by_sorting)
    verdict = "met" if peer >= TARGET * own else "missed"
    return f"| {dtype} | {positions:,} | {own:,.1f} | {peer:,.1f} | {peer / own:.1f} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.score", description=__doc__)
    parser.add_argument("--positions", type=int, default=4096, help="(%(default)s)")
    positions = parser.parse_args().positions
    print(
        f"| {gs.get_device(home()).name} | Positions | Wall ms | PyTorch's | Times faster | {TARGET} times |"
    )
    print("|---|---|---|---|---|---|")
    for dtype in ("float32", "bfloat16"):
        print(line(positions, dtype, VOCABULARY), flush=True)


if __name__ == "__main__":
    main()
