"""The worker's sampler beside vLLM's own, each called as the runner calls it. Needs CUDA and vLLM.

python -m benchmarks.engines.vllm
"""

from __future__ import annotations

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
import vllm
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.states import RequestState

from gpusample.integrations.vllm.drafts import DraftVerifier
from gpusample.integrations.vllm.sampler import VllmSampler

from ..inputs import history, home, logit_sets
from ..workloads import VOCABULARY

ROWS = (1, 32, 256)
PROMPT = 1000
GPU_TARGET, WALL_TARGET = 3, 2
_CHAT = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
_CONFIG = SimpleNamespace(reasoning_config=None, model_config=SimpleNamespace(logprobs_mode="raw_logprobs"))
_QUEUED_CALLS = 10
_HOLD_CYCLES = 40_000_000  # about 20 ms


class Workload(NamedTuple):
    fields: dict[str, Any]
    drafts: int = 0
    turnover: bool = False  # one request leaves and one joins at every step


WORKLOADS = {
    "greedy": Workload({"temperature": 0}),
    "plain": Workload({}),
    "chat": Workload(_CHAT),
    "nucleus": Workload({"temperature": 0.7, "top_p": 0.9}),
    "chat, penalties": Workload({**_CHAT, "repetition_penalty": 1.1, "frequency_penalty": 0.2}),
    "chat, 5 logprobs": Workload({**_CHAT, "logprobs": 5}),
    "chat, 3 drafts": Workload(_CHAT, drafts=3),
    "chat, one joins": Workload(_CHAT, turnover=True),
}


class Steps:
    """The runner's part: request state, an input batch, and the calls to one of the two samplers."""

    def __init__(self, workload: Workload, rows: int, ours: bool) -> None:
        device, drafts = torch.empty(0, device=home()).device, workload.drafts
        self._workload, self._ours = workload, ours
        self._states = states = RequestState(
            rows, 2 * PROMPT, rows * (drafts + 1), drafts, VOCABULARY, device
        )
        self.sampler = (
            VllmSampler(_CONFIG, states) if ours else Sampler(_CONFIG, rows, VOCABULARY, device, states)
        )
        self._draw = self.sampler
        if drafts:
            self._draw = (DraftVerifier if ours else RejectionSampler)(
                self.sampler, _drafting(drafts), device
            )
        self._params = vllm.SamplingParams(**workload.fields)
        self._prompts = {str(row): history(PROMPT, VOCABULARY, row).tolist() for row in range(rows)}
        self._join(list(self._prompts))
        sets = logit_sets(rows * (drafts + 1), "bfloat16", "real", VOCABULARY)
        self._inputs = itertools.cycle([(logits, _batch(logits, rows)) for logits in sets])

    def __call__(self) -> Any:
        if self._workload.turnover:
            self._states.remove_request("0")
            self._join(["0"])
        return self._draw(*next(self._inputs))

    def _join(self, names: list[str]) -> None:
        if self._ours:
            self.sampler.arriving = {name: self._prompts[name] for name in names}
        for name in names:
            self._states.add_request(name, PROMPT, self._prompts[name], 0, PROMPT)
            self.sampler.add_request(self._states.req_id_to_index[name], self._params)
        self._states.apply_staged_writes()
        self.sampler.apply_staged_writes()


def _drafting(count: int) -> Any:
    return SimpleNamespace(
        num_speculative_tokens=count,
        enable_adaptive_verification=False,
        rejection_sample_method="standard",
        fly_entropy_threshold=0.0,
        fly_entropy_top_k=1,
    )


def _batch(logits: torch.Tensor, rows: int) -> Any:
    """A decoding step, whose drafts are the best tokens."""
    tokens, device = len(logits), logits.device
    each, order = tokens // rows, torch.arange(tokens, device=device)
    batch = InputBatch.make_dummy(rows, tokens, InputBuffers(rows, tokens, device))
    batch.seq_lens.add_(PROMPT)
    batch.positions.copy_(PROMPT + order % each)
    batch.input_ids[1:] = logits[:-1].argmax(1)
    return dataclasses.replace(
        batch,
        expanded_idx_mapping=order // each,
        expanded_local_pos=(order % each).int(),
        logits_indices=order,
        cu_num_logits=batch.cu_num_logits * each,
        cu_num_logits_np=batch.cu_num_logits_np * each,
        num_draft_tokens=tokens - rows,
    )


def gpu_time(step: Callable[[], Any]) -> float:
    """µs a call, with all launches queued behind a busy kernel so that the host's time is left out."""
    times = []
    cuda: Any = torch.cuda
    for _ in range(7):
        start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
        cuda._sleep(_HOLD_CYCLES)
        start.record()
        for _ in range(_QUEUED_CALLS):
            step()
        end.record()
        queued_in_time = not start.query()
        end.synchronize()
        if queued_in_time:
            times.append(start.elapsed_time(end) * 1000 / _QUEUED_CALLS)
    return statistics.median(times) if times else float("nan")


def wall_time(step: Callable[[], Any]) -> float:
    """µs from the call until its results are complete on the device."""
    times = []
    for _ in range(60):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def check(workload: Workload, theirs: Any, ours: Any, rows: int) -> None:
    """Both first steps must give every row a token from its first logits that the settings allow."""
    logits = logit_sets(rows * (workload.drafts + 1), "bfloat16", "real", VOCABULARY)[0][
        :: workload.drafts + 1
    ]
    greedy = workload.fields.get("temperature") == 0
    allowed = 1 if greedy else workload.fields.get("top_k", VOCABULARY)
    for output in (theirs, ours):
        ahead = (logits > logits.gather(1, output.sampled_token_ids[:, :1])).sum(1)
        slack = PROMPT if "repetition_penalty" in workload.fields else 0  # penalised tokens fall behind
        assert ahead.max() < allowed + slack
        assert output.num_sampled.min() >= 1


@torch.inference_mode()
def main() -> None:
    np.random.seed(0)  # noqa: NPY002 (vLLM takes its seeds from there)
    print(f"{torch.cuda.get_device_name()}, vLLM {vllm.__version__}, bfloat16, vocabulary {VOCABULARY:,}; µs")
    print("| Workload | Rows | vLLM, GPU | gpusample, GPU | Ratio | vLLM, wall | gpusample, wall | Ratio |")
    print("|---|---|---|---|---|---|---|---|")
    missed = []
    for (name, workload), rows in itertools.product(WORKLOADS.items(), ROWS):
        pair = Steps(workload, rows, ours=False), Steps(workload, rows, ours=True)
        check(workload, pair[0](), pair[1](), rows)
        cells = [name, str(rows)]
        for kind, measure, target in (("GPU", gpu_time, GPU_TARGET), ("wall", wall_time, WALL_TARGET)):
            theirs, ours = map(measure, pair)
            cells += [f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}"]
            if not theirs / ours >= target:
                missed.append(f"{name} at {rows} ({kind})")
        print("|", " | ".join(cells), "|", flush=True)
        pair[1].sampler.drawer.close()
    print(f"vLLM's top-k and top-p: {'FlashInfer' if pair[0].sampler.use_flashinfer else 'Triton'}")
    print(f"Below {GPU_TARGET} times on the GPU or {WALL_TARGET} on the wall: {'; '.join(missed) or 'none'}")


if __name__ == "__main__":
    main()
