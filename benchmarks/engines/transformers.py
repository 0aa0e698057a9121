"""Tokens a second of transformers' `generate`, with and without `patch`.

python -m benchmarks.engines.transformers
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from gpusample.integrations.transformers import patch
from gpusample.integrations.transformers.decode_graph import DecodeGraph
from gpusample.integrations.transformers.job import Job

from ..inputs import home

QWEN3_0_6B = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
Generate = Callable[..., Any]


def random_model(architecture: dict[str, Any]) -> Any:
    transformers = import_module("transformers")
    with torch.device(home()):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model("qwen3", **architecture),
            dtype=torch.bfloat16 if home() == "cuda" else torch.float32,
        )
    import_module("torch.backends.cuda").enable_cudnn_sdp(False)  # it plans anew for every length
    # With no end token, every run has the same length.
    chat = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, **chat)
    return model.eval()


def _step_without_a_sampler(graph: Any, job: Job) -> None:
    graph.logits, graph.result = graph._forward(job), SimpleNamespace(tokens=graph._tokens[:, 0])
    graph._positions += 1


def _without_a_sampler(model: Any) -> Generate:
    patch(model, graph=True)

    def generate(**arguments: Any) -> Any:
        with mock.patch.object(DecodeGraph, "_step", _step_without_a_sampler):
            return model.generate(**arguments)

    return generate


WAYS: dict[str, tuple[str, Callable[[Any], Generate]]] = {
    "stock": ("transformers", lambda model: model.generate),
    "eager": ("`patch`, with `graph=False`", lambda model: patch(model, graph=False).generate),
    "graph": ("`patch`", lambda model: patch(model, graph=True).generate),
    "limit": ("The same graph with no sampler", _without_a_sampler),
    "compiled": (
        'transformers with `cache_implementation="static"`, which compiles',
        lambda model: partial(model.generate, cache_implementation="static"),
    ),
}


def seconds(generate: Generate, rows: int, prompt_tokens: int, new_tokens: int) -> float:
    prompt = torch.arange(100, 100 + prompt_tokens, device=home()).repeat(rows, 1)
    start = time.perf_counter()
    output = generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=new_tokens)
    if output.cpu().shape != (rows, prompt_tokens + new_tokens):
        raise RuntimeError(f"the output has the shape {output.shape}")
    return time.perf_counter() - start


def table(model: Any, options: argparse.Namespace) -> Iterator[str]:
    yield "| | Rows | Tokens a second | Slowest and fastest turn | First call, s |"
    yield "|---|---|---|---|---|"
    for rows in options.rows:
        ways = [WAYS[name][1](copy.copy(model)) for name in options.ways]  # the copies share their weights
        # They take turns, since the host's speed drifts by more than some of them differ.
        turns = [
            [seconds(way, rows, options.prompt, options.tokens) for way in ways]
            for _ in range(1 + options.turns)
        ]
        for name, (first, *later) in zip(options.ways, zip(*turns, strict=True), strict=True):
            rates = [rows * options.tokens / each for each in later]
            spread = f"{min(rates):,.1f} to {max(rates):,.1f}"
            yield f"| {WAYS[name][0]} | {rows} | {statistics.median(rates):,.1f} | {spread} | {first:.1f} |"


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.engines.transformers", description=__doc__)
    ways = list(WAYS) if home() == "cuda" else ["stock", "eager"]
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=ways)
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--prompt", type=int, default=256, help="tokens (%(default)s)")
    parser.add_argument("--tokens", type=int, default=64, help="new ones (%(default)s)")
    parser.add_argument("--turns", type=int, default=3, help="after the first call (%(default)s)")
    return parser


if __name__ == "__main__":
    arguments = parser().parse_args()
    for line in table(random_model(QWEN3_0_6B), arguments):
        print(line, flush=True)
