"""Each peer's routes from logits to tokens. All are timed, and the fastest counts.

A route pays for the temperature, softmax or copy that it needs, and leaves its input as it was.
`python -m benchmarks.peers VOCAB WORKLOAD ROWS...` compiles vLLM's kernels into Triton's disk cache.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from gpusample import SamplingParams

from .inputs import Arguments, home
from .workloads import BASIC, DTYPES, VERIFY, Cell

Route = Callable[[Arguments], Any]
MODULES = {"FlashInfer": "flashinfer", "vLLM": "vllm", "PyTorch": "torch"}
_module = cache(import_module)  # for use inside a route, so that a version without it loses only that route


def installed() -> list[str]:
    return [peer for peer, module in MODULES.items() if find_spec(module)]


def routes(peer: str, cell: Cell) -> dict[str, Route]:
    """By name; empty where the peer has no such workload."""
    params = cell.spec.params[0]
    if cell.workload in VERIFY:
        return _flashinfer_verify(params) if peer == "FlashInfer" else {}
    if cell.workload not in BASIC or (cell.workload == "sort" and peer != "PyTorch"):
        return {}
    return {"FlashInfer": _flashinfer, "vLLM": _vllm, "PyTorch": _pytorch}[peer](params, cell.rows)


def _scaler(temperature: float) -> Callable[[torch.Tensor], torch.Tensor]:
    """Makes a fresh float32 `logits / temperature`, in one kernel from either dtype."""
    promoting = torch.full((1,), temperature, device=home())
    return lambda logits: logits / (temperature if logits.dtype == torch.float32 else promoting)


def _flashinfer(params: SamplingParams, rows: int) -> dict[str, Route]:
    sampling = import_module("flashinfer.sampling")
    temperature, k, p = params.temperature, params.top_k, params.top_p
    seed = {"seed": 1, "offset": 0}
    if temperature == 0:
        return {}
    scale = _scaler(temperature)

    def probs(given: Arguments) -> Any:
        return sampling.softmax(given.logits, temperature)

    if params.min_p:
        return {"min_p": lambda given: sampling.min_p_sampling_from_probs(probs(given), params.min_p, **seed)}
    if not k and p < 1:
        return {"top_p": lambda given: sampling.top_p_sampling_from_probs(probs(given), p, **seed)}
    if not k:
        return {"from_logits": lambda given: sampling.sampling_from_logits(given.logits, **seed)}

    def standard(given: Arguments) -> Any:
        logits = given.logits if temperature == 1 else scale(given.logits)
        return sampling.top_k_top_p_sampling_from_logits(logits, k, p, **seed)

    def cake(given: Arguments) -> Any:
        draw = _module("flashinfer.cake_sampling")
        return draw.top_k_top_p_sampling_from_probs(probs(given), k, p, philox_seed=1, philox_offset=0)

    def top_k_first(given: Arguments) -> Any:
        """Only the k best pay for the temperature."""
        topk = _module("flashinfer.topk")
        values, ids = topk.top_k(given.logits, k)
        picks = sampling.top_p_sampling_from_probs(scale(values).softmax(-1), p, **seed)
        return ids.gather(1, picks[:, None].long())

    return {"top_k_top_p": standard, "softmax + cake": cake, "top_k + top_p": top_k_first}


def _flashinfer_verify(params: SamplingParams) -> dict[str, Route]:
    sampling = import_module("flashinfer.sampling")

    def verify(given: Arguments) -> Any:
        probs = sampling.softmax(given.logits.flatten(0, 1), params.temperature)
        probs = sampling.top_p_renorm_probs(sampling.top_k_renorm_probs(probs, params.top_k), params.top_p)
        target = probs.view(given.logits.shape)
        return sampling.chain_speculative_sampling(given.draft_probs, given.drafts, target, seed=1, offset=0)[
            0
        ]

    return {"chain_speculative": verify}


def _vllm(params: SamplingParams, rows: int) -> dict[str, Route]:
    if params.temperature == 0:
        argmax = import_module("vllm.v1.worker.gpu.sample.greedy_argmax").greedy_argmax
        return {"greedy_argmax": lambda given: argmax(given.logits)}
    gumbel = import_module("vllm.v1.worker.gpu.sample.gumbel").gumbel_sample
    apply_min_p = import_module("vllm.v1.worker.gpu.sample.min_p").apply_min_p
    apply_filters = import_module("vllm.v1.sample.ops.topk_topp_triton").apply_top_k_top_p_triton

    def each(value: float, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.full((rows,), value, dtype=dtype, device=home())

    index = torch.arange(rows, dtype=torch.int32, device=home())
    ones, seeds, positions = each(1), index.long() + 1000, each(0, torch.int64)
    k = each(params.top_k, torch.int32) if params.top_k else None
    p, min_p, scale = each(params.top_p), each(params.min_p), _scaler(params.temperature)

    def draw(logits: torch.Tensor) -> Any:
        return gumbel(logits, index, ones, seeds, positions, False, False)

    # The filters mask in place, so they need a copy even at a temperature of 1.
    def with_min_p(given: Arguments) -> Any:
        logits = scale(given.logits)
        apply_min_p(logits, index, min_p)
        return draw(logits)

    def with_filters(given: Arguments) -> Any:
        return draw(apply_filters(scale(given.logits), k, p, has_topp_only_rows=k is None))

    if params.min_p:
        return {"min_p + gumbel": with_min_p}
    if params.top_p < 1:
        return {"top_k_top_p + gumbel": with_filters}
    return {"gumbel": lambda given: draw(given.logits)}


def _pytorch(params: SamplingParams, rows: int) -> dict[str, Route]:
    if params.temperature == 0:
        return {"argmax": lambda given: given.logits.argmax(-1)}
    scale = _scaler(params.temperature)

    def softmax(logits: torch.Tensor) -> torch.Tensor:
        return (logits if params.temperature == 1 else scale(logits)).softmax(-1, dtype=torch.float32)

    def draw(probs: torch.Tensor) -> torch.Tensor:
        return probs.div_(torch.empty_like(probs).exponential_()).argmax(-1, keepdim=True)

    def nucleus(ranked: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        values, ids = ranked
        probs = softmax(values)
        return ids.gather(1, draw(probs.masked_fill_(probs.cumsum(-1) - probs >= params.top_p, 0)))

    def with_min_p(given: Arguments) -> torch.Tensor:
        probs = softmax(given.logits)
        return draw(probs.masked_fill_(probs < params.min_p * probs.amax(-1, keepdim=True), 0))

    if params.top_k:
        return {"topk": lambda given: nucleus(given.logits.topk(params.top_k))}
    if params.top_p < 1:
        return {"sort": lambda given: nucleus(given.logits.sort(descending=True))}
    return {"softmax": with_min_p if params.min_p else lambda given: draw(softmax(given.logits))}


def _compile_vllm(vocab: int, workload: str, batch_sizes: list[int]) -> None:
    for rows in batch_sizes:
        for dtype in DTYPES:
            logits = torch.randn(rows, vocab, dtype=getattr(torch, dtype), device=home())
            for route in routes("vLLM", Cell(workload, rows)).values():
                route(Arguments(logits)).tolist()


if __name__ == "__main__":
    _compile_vllm(int(sys.argv[1]), sys.argv[2], [int(rows) for rows in sys.argv[3:]])
