"""The bytes that `ShardedSampler` exchanges, beside gathering the logits: `python -m benchmarks.distributed`.

They are counted, not timed, so it needs no GPU.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from gpusample import SamplingParams
from gpusample.integrations.distributed import ShardedSampler
from gpusample.parity import inputs

from .processes import on_ranks

VOCABULARY = 151_936
CHAT = SamplingParams(temperature=0.7, top_k=50, top_p=0.9)
WORKLOADS = {
    "Chat": CHAT,
    "Chat with penalties and DRY": CHAT.replace(
        repetition_penalty=1.1, frequency_penalty=0.2, dry_multiplier=0.8
    ),
    "Greedy": SamplingParams(temperature=0),
    "Temperature alone": SamplingParams(temperature=0.7),
    "Top-p alone": SamplingParams(temperature=0.7, top_p=0.9),
}
_STEPS = 4


class Traffic(NamedTuple):
    collectives: float  # the bytes of their outputs: what all ranks put in, padding included
    sockets: float  # the bytes that this process wrote, gloo's own included


def _written() -> int:
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def traffic_of(work: Callable[[], object], rows: int) -> Traffic:
    """For each row. The sockets would show a collective that this does not know of."""
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        before = _written()
        work()
        written = _written() - before
    return Traffic(
        sum(part.nbytes for call in gather.call_args_list for part in call.args[0]) / rows, written / rows
    )


def measure(names: list[str], dtype: str, rows: int) -> dict[str, Traffic]:
    """On one rank. The first step, which learns the shards' widths, is left out."""
    count = dist.get_world_size()
    whole = torch.from_numpy(inputs.peaked(1, _STEPS * rows, VOCABULARY)).to(getattr(torch, dtype))
    steps = whole.chunk(count, 1)[dist.get_rank()].contiguous().chunk(_STEPS)

    def gather() -> None:
        for shard in steps:
            dist.all_gather([torch.empty_like(shard) for _ in range(count)], shard)

    def sampled(params: SamplingParams) -> Traffic:
        with ShardedSampler(VOCABULARY, backend="cpu") as sampler:
            prompt = inputs.integers(2, 1000, VOCABULARY)
            sequences = [sampler.add(params.replace(seed=row), prompt) for row in range(rows)]
            sampler.step(steps[0], sequences)
            return traffic_of(lambda: [sampler.step(shard, sequences) for shard in steps], _STEPS * rows)

    return {"Gathering the logits": traffic_of(gather, _STEPS * rows)} | {
        name: sampled(WORKLOADS[name]) for name in names
    }


def _print_table(kind: str, columns: dict[str, list[Any]], total: Callable[[list[Traffic]], float]) -> None:
    print(f"\n| Bytes a row {kind} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    by_name = {
        name: [total([rank[name] for rank in ranks]) for ranks in columns.values()]
        for name in next(iter(columns.values()))[0]
    }
    by_name["Gathering / chat"] = [
        gathered / chat
        for gathered, chat in zip(by_name["Gathering the logits"], by_name["Chat"], strict=True)
    ]
    for name, figures in by_name.items():
        print(f"| {name} | {' | '.join(f'{figure:,.0f}' for figure in figures)} |")


def main() -> None:
    cells = [(2, "float32"), (2, "bfloat16"), (4, "bfloat16"), (8, "bfloat16")]
    columns = {
        f"{count} ranks, {dtype}": on_ranks(count, measure, list(WORKLOADS), dtype, 1)
        for count, dtype in cells
    }
    _print_table("at the collectives", columns, lambda ranks: ranks[0].collectives)
    _print_table("on all sockets", columns, lambda ranks: sum(rank.sockets for rank in ranks))


if __name__ == "__main__":
    main()
