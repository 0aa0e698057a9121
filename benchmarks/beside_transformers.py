"""The CPU backend beside transformers' processors, and `generate` with either sampler."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from .inputs import Arguments, argument_sets, home
from .rig import step_wall_time, wall_time
from .workloads import Cell, row_params

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 16, 24
_ARCHITECTURE = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    threads, cores = torch.get_num_threads(), os.sched_getaffinity(0)
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(threads)


def _host_sets(cell: Cell) -> list[Arguments]:
    return [Arguments(arguments.logits.cpu()) for arguments in argument_sets(cell)[::8]]


def wall_ours_cpu(cell: Cell) -> float:
    sets = _host_sets(cell)
    with _one_core():
        return step_wall_time(cell, "cpu", sets)


def wall_transformers_cpu(cell: Cell) -> float:
    transformers, params = import_module("transformers"), cell.spec.params[0]
    stages = [transformers.TemperatureLogitsWarper(params.temperature)]
    stages += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k else []
    stages += [transformers.TopPLogitsWarper(params.top_p)]

    def draw(given: Arguments) -> object:
        scores = given.logits.float()
        for stage in stages:
            scores = stage(None, scores)
        return torch.multinomial(scores.softmax(-1), 1).tolist()

    sets = _host_sets(cell)
    with _one_core():
        return wall_time(draw, sets)


@cache
def load_model() -> tuple[Any, str]:
    """The model if it is already downloaded, else its architecture; and a label that says which."""
    transformers = import_module("transformers")
    try:
        model = transformers.LlamaForCausalLM.from_pretrained(MODEL, local_files_only=True)
        label = MODEL
    except OSError:
        with torch.device(home()):
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_ARCHITECTURE))
        label = "SmolLM2-135M's architecture with random weights"
    import_module("torch.backends.cuda").enable_cudnn_sdp(False)  # it plans anew for every length
    # With no end token, every run has the same length.
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    model.config.eos_token_id = None
    return model.to(home(), torch.bfloat16).eval(), label


def _tokens_per_second(generate: Callable[..., Any], rows: int) -> float:
    prompt = torch.arange(100, 100 + PROMPT_TOKENS, device=home()).repeat(rows, 1)
    start = time.perf_counter()
    output = generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=NEW_TOKENS)
    return float(output[:, PROMPT_TOKENS:].cpu().numel() / (time.perf_counter() - start))


def generate_ours(cell: Cell) -> float:
    generate = import_module("gpusample.integrations.transformers").generate
    return _tokens_per_second(partial(generate, load_model()[0], row_params(cell.workload, 0)), cell.rows)


def generate_transformers(cell: Cell) -> float:
    params = row_params(cell.workload, 0)
    settings = {"temperature": params.temperature, "top_k": params.top_k, "top_p": params.top_p}
    return _tokens_per_second(partial(load_model()[0].generate, do_sample=True, **settings), cell.rows)
