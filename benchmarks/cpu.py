"""The CPU backend beside llama.cpp's sampler chain and transformers' processors, on one core.

    python -m benchmarks.cpu

Needs llama-cpp-python, gguf, PyTorch and transformers.
"""

from __future__ import annotations

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import torch
import transformers

import gpusample as gs

from .beside_transformers import one_core, transformers_draw
from .engines.llama_cpp import write_random_model
from .inputs import history, logit_sets
from .rig import WrongTokensError
from .workloads import VOCABULARY

LISTED, HISTORY = 5000, 32_000
Draw = Callable[[], int]


def workloads(vocab: int) -> dict[str, gs.SamplingParams]:
    plain = gs.SamplingParams(seed=7)
    chat = plain.replace(temperature=0.7, top_k=50, top_p=0.9)
    ids = np.random.default_rng(0).integers(vocab, size=(LISTED, 2)).tolist()
    biased = np.random.default_rng(0).permutation(vocab)[:LISTED].tolist()
    return {
        "Greedy": plain.replace(temperature=0),
        "Chat: temperature 0.7, top-k 50, top-p 0.9": chat,
        "Min-p 0.05": plain.replace(min_p=0.05),
        "Top-p 0.9": plain.replace(top_p=0.9),
        "No filter": plain,
        "Typical-p 0.9": plain.replace(typical_p=0.9),
        f"Chat, {len(biased):,} biases": chat.replace(logit_bias=dict.fromkeys(biased, -1.0)),
        f"Chat, {LISTED:,} bad words of two tokens": chat.replace(bad_words_ids=ids),
        f"Chat, repetition penalty over {HISTORY:,} tokens": chat.replace(repetition_penalty=1.1),
    }


def _samplers(params: gs.SamplingParams, vocab: int) -> Iterator[Any]:
    """In llama.cpp's own order, where the temperature comes last and has few tokens left to scale."""
    if params.logit_bias:
        pairs = [llama_cpp.llama_logit_bias(*pair) for pair in params.logit_bias.items()]
        biases = (llama_cpp.llama_logit_bias * len(pairs))(*pairs)
        yield llama_cpp.llama_sampler_init_logit_bias(vocab, len(biases), biases)
    if params.repetition_penalty != 1:
        yield llama_cpp.llama_sampler_init_penalties(vocab, HISTORY, params.repetition_penalty, 0, 0)
    if params.top_k:
        yield llama_cpp.llama_sampler_init_top_k(params.top_k)
    if params.typical_p < 1:
        yield llama_cpp.llama_sampler_init_typical(params.typical_p, 1)
    if params.top_p < 1:
        yield llama_cpp.llama_sampler_init_top_p(params.top_p, 1)
    if params.min_p:
        yield llama_cpp.llama_sampler_init_min_p(params.min_p, 1)
    if params.temperature not in (0, 1):
        yield llama_cpp.llama_sampler_init_temp(params.temperature)
    yield (
        llama_cpp.llama_sampler_init_dist(7) if params.temperature else llama_cpp.llama_sampler_init_greedy()
    )


def _llama_cpp(stack: ExitStack, llama: Any, params: gs.SamplingParams, prompt: Any) -> Draw:
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    stack.callback(llama_cpp.llama_sampler_free, chain)
    for sampler in _samplers(params, llama.n_vocab()):
        llama_cpp.llama_sampler_chain_add(chain, sampler)
    for token in prompt.tolist():
        llama_cpp.llama_sampler_accept(chain, token)
    return lambda: int(llama_cpp.llama_sampler_sample(chain, llama.ctx, -1))


def _ours(stack: ExitStack, logits: Any, params: gs.SamplingParams, prompt: Any, plan: str) -> Draw:
    sampler = stack.enter_context(gs.Sampler(len(logits), backend="cpu", plan=plan))
    sequences = [sampler.add(params, prompt)]
    return lambda: sampler.step(logits, sequences).tolist()[0]


def _milliseconds(llama: Any, params: gs.SamplingParams, rows: Any, turns: int) -> dict[str, float]:
    """The mean over the rows of each one's least CPU time. All draw from llama.cpp's own buffer."""
    vocab = rows.shape[1]
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (vocab,))
    prompt = history(HISTORY if params.repetition_penalty != 1 else 2, vocab, 0)
    tensor, theirs = torch.from_numpy(logits)[None], transformers_draw(params, prompt)
    with ExitStack() as stack:
        draws: dict[str, Draw] = {
            "gpusample": _ours(stack, logits, params, prompt, "auto"),
            "reference": _ours(stack, logits, params, prompt, "sort"),
            "transformers": lambda: theirs(tensor)[0],
        }
        if not params.bad_words_ids:  # it has no such sampler
            draws["llama.cpp"] = _llama_cpp(stack, llama, params, prompt)
        least = {who: np.full(len(rows), math.inf) for who in draws}
        tokens: dict[str, list[int]] = {who: [] for who in draws}
        for _ in range(turns):
            for who, draw in draws.items():
                for index, row in enumerate(rows):
                    logits[:] = row
                    start = time.thread_time()
                    tokens[who].append(draw())
                    least[who][index] = min(least[who][index], time.thread_time() - start)
    for who in draws if params.temperature == 0 else ["gpusample"]:
        if tokens[who] != tokens["reference"]:
            raise WrongTokensError(f"{who} did not draw the reference's tokens")
    return {who: 1000 * float(seconds.mean()) for who, seconds in least.items()}


def table(vocab: int, rows: int, turns: int) -> Iterator[str]:
    columns = ("gpusample", "llama.cpp", "transformers", "reference")
    yield f"| ms for one row | {' | '.join(columns)} |"
    yield "|---" * (len(columns) + 1) + "|"
    logits = torch.cat(logit_sets(1, "float32", "real", vocab)[:rows]).cpu().numpy()
    with tempfile.TemporaryDirectory() as folder, one_core():
        # llama.cpp samples from a context's logits, so it needs a model. This one runs once.
        write_random_model(model := Path(folder, "random.gguf"), vocab, width=64, layers=1)
        with closing(llama_cpp.Llama(str(model), n_ctx=32, n_threads=1, verbose=False)) as llama:
            llama.eval([0])
            for name, params in workloads(vocab).items():
                times = _milliseconds(llama, params, logits, turns)
                cells = (f"{times[who]:.2f}" if who in times else "" for who in columns)
                yield f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--turns", type=int, choices=range(1, 100), metavar="N", default=5, help="default: 5")
    turns = parser.parse_args().turns
    print(*(f"{each.__name__} {each.__version__}" for each in (np, llama_cpp, transformers, torch)), sep=", ")
    for line in table(VOCABULARY, 64, turns):
        print(line, flush=True)


if __name__ == "__main__":
    main()
