"""A sampler's kernels, and the launches of calls that take no logits. Both GPU backends run them."""

from __future__ import annotations

from collections.abc import Mapping

from ..backends.base import Gpu
from ..backends.kernels import Launch
from ..inputs.calls import Action, Call, TokenRange
from ..layout.arguments import SLOTS, Option
from ..layout.results import Fields
from .variants import Variants


class Planner:
    """One sampler's choices of kernels."""

    def __init__(self, device: Gpu, vocabulary: TokenRange, plan: str) -> None:
        self.device, self.vocabulary, self.plan = device, vocabulary, plan
        self.limits, self.variants = device.limits, Variants(device, vocabulary.size)

    def per_sequence(
        self, name: str, rows: int, scalars: Mapping[str, int], slots: Mapping[str, int] = SLOTS
    ) -> list[Launch]:
        """A kernel that reads or changes histories, over any number of rows."""
        kernel, most = self.variants.smallest(name, set()), self.limits.groups
        common = {"vocab": self.vocabulary.size, "vocab_start": self.vocabulary.start, **scalars}
        launches = []
        for first in range(0, rows, most):
            at = {
                "blocks_at": first,
                "first_row": first,
                "tokens_at": common.get("tokens_at", 0) + first * common.get("tokens_stride", 0),
            }
            launches.append(Launch.of(kernel, (1, min(most, rows - first), 1), slots, common | at))
        return launches

    def on_histories(self, call: Call, rows: int, placements: Mapping[str, int]) -> list[Launch]:
        """For a call without logits."""
        if call.action == Action.DRAFT:
            fields = Fields.of(call, rows, self.vocabulary.size)
            return self.per_sequence("draft", rows, result_scalars(fields) | {"min_match": call.min_match})
        name = "accept" if call.action == Action.ACCEPT else "rewind"
        scalars = {"options": token_options(call), "tokens_width": call.inputs["tokens"].width, **placements}
        return self.per_sequence(name, rows, scalars)

    def append_results(self, call: Call, rows: int) -> list[Launch]:
        """Appends the tokens of a call that was drawn without appending them."""
        scalars = {
            "options": Option.UNLESS_STOPPED,
            "tokens_width": call.positions,
            "tokens_stride": call.positions,
        }
        return self.per_sequence("accept", rows, scalars, SLOTS | {"tokens": SLOTS["results"]})

    def lengths(self, rows: int) -> list[Launch]:
        kernel = self.variants.smallest("lengths", set())
        groups = min(-(-rows // kernel.workgroup_size), self.limits.groups)
        return [Launch.of(kernel, (groups, 1, 1), SLOTS, {"row_count": rows})]


def token_options(call: Call) -> int:
    wide = {"tokens": Option.WIDE_TOKENS, "parents": Option.WIDE_PARENTS}
    return sum(wide.get(name, 0) for name, matrix in call.inputs.items() if matrix.dtype == "int64")


def result_scalars(fields: Fields) -> dict[str, int]:
    return {
        "positions": fields.positions,
        "status_at": fields.status,
        "token_counts_at": fields.counts,
        "logprobs_at": fields.logprobs,
        "top_n": max(fields.top_n, 0),
        "id_n": fields.id_n,
        "kept_counts_at": fields.kept_counts,
        "entropy_at": fields.entropy,
        "path_at": fields.path,
        "expanded_stride": fields.width,
        "kept_at": fields.kept,
    }
