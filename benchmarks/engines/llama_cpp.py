"""Tokens a second through llama-cpp-python's `Llama`, and through ours.

    python -m benchmarks.engines.llama_cpp [MODEL.gguf]

Without a model it makes one, with random weights and a vocabulary as large as Qwen's.
"""

from __future__ import annotations

import argparse
import json
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
from llama_cpp.llama_grammar import LlamaGrammar

import gpusample as gs
from gpusample.integrations.llama_cpp import Llama

_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n"
)
_PROMPT = b"<|im_start|>user\nDescribe some cities of Europe.<|im_end|>\n<|im_start|>assistant\n"
_CITY = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 24}, "is_capital": {"type": "boolean"}},
    "required": ["name", "is_capital"],
}
# Too long to end within a run.
_CITIES = LlamaGrammar.from_json_schema(json.dumps({"type": "array", "items": _CITY, "minItems": 200}))
# Arguments of `generate`. Its defaults are top-k 40, top-p 0.95, min-p 0.05 and temperature 0.8.
WORKLOADS: dict[str, dict[str, Any]] = {
    "greedy": {"temp": 0},
    "defaults": {},
    "top-p 0.9 alone": {"top_k": 0, "top_p": 0.9, "min_p": 0},
    "JSON schema, defaults": {"grammar": _CITIES},
    "JSON schema, top-p 0.9 alone": {"grammar": _CITIES, "top_k": 0, "top_p": 0.9, "min_p": 0},
}


def _write_vocabulary(writer: gguf.GGUFWriter, size: int, random: np.random.Generator) -> None:
    """Byte-level BPE. A later token is an earlier one and a character, so they share prefixes."""
    tokens = dict.fromkeys(gguf.vocab.bytes_to_unicode().values(), "")
    letters = string.ascii_lowercase * 8 + string.digits + '",:.{}[]'
    stems = ["Ġ"] * 26 + list(string.ascii_letters + '"{')  # Ġ stands for a space
    while len(tokens) < size - 2:
        stem, letter = stems[random.integers(len(stems))], letters[random.integers(len(letters))]
        if stem + letter not in tokens:
            tokens[stem + letter] = f"{stem} {letter}"
            stems.append(stem + letter)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "<|im_start|>", "<|im_end|>"])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.CONTROL] * 2)
    writer.add_token_merges([merge for merge in tokens.values() if merge])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)
    writer.add_chat_template(_CHAT_TEMPLATE)


def write_random_model(path: Path, vocab_size: int = 151_936, width: int = 512, layers: int = 8) -> None:
    """A Llama in float16, whose logits have a standard deviation of about 3."""
    random, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    _write_vocabulary(writer, vocab_size, random)
    writer.add_context_length(32_768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(3 * width)
    writer.add_block_count(layers)
    writer.add_head_count(width // 64)
    writer.add_layer_norm_rms_eps(1e-5)

    def add_matrix(name: str, rows: int, columns: int, gain: float = 1) -> None:
        matrix = random.standard_normal((rows, columns), np.float32) * (gain / columns**0.5)
        writer.add_tensor(f"{name}.weight", matrix.astype(np.float16))

    add_matrix("token_embd", vocab_size, width, width**0.5)
    add_matrix("output", vocab_size, width, 3)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(width, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            add_matrix(f"blk.{layer}.{name}", width, width)
        for name in ("ffn_gate", "ffn_up"):
            add_matrix(f"blk.{layer}.{name}", 3 * width, width)
        add_matrix(f"blk.{layer}.ffn_down", width, 3 * width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _run(
    llama: Any, arguments: dict[str, Any], count: int, clock: Callable[[], float]
) -> tuple[float, float]:
    """Seconds a token: in all, and inside `sample`. The first waits for the prompt, and is left out."""
    sampling = []

    def timed_sample(**arguments: Any) -> int:
        start = clock()
        token: int = type(llama).sample(llama, **arguments)
        sampling.append(clock() - start)
        return token

    vars(llama)["sample"] = timed_sample
    llama.reset()
    llama.set_seed(7)
    stream = llama.generate(llama.tokenize(_PROMPT, special=True), **arguments)  # goes on past an end token
    next(stream)
    start = clock()
    for _ in range(count):
        next(stream)
    return (clock() - start) / count, sum(sampling[1:]) / count


def _print_table(model: Path, args: argparse.Namespace) -> None:
    threads = {"n_threads": args.threads, "n_threads_batch": args.threads}
    options = {"n_ctx": args.tokens + 128, "n_gpu_layers": args.gpu_layers, "verbose": False, **threads}
    device = gs.get_device(args.backend)
    llamas = llama_cpp.Llama(str(model), **options), Llama(str(model), backend=device, **options)
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(
        f"{model.name}, {llamas[0].n_vocab():,} tokens in its vocabulary; llama-cpp-python "
        f"{llama_cpp.__version__}, n_threads={args.threads}; gpusample on {device.label} ({device.name}).\n"
        f"{'CPU' if args.cpu_time else 'Wall'} time, "
        f"the best of {args.runs} alternating runs of {args.tokens} tokens.\n\n"
        "| Settings | Tokens a second: stock | gpusample | ms in `sample`: stock | gpusample |\n"
        "|---|---|---|---|---|"
    )
    for name, arguments in WORKLOADS.items():
        runs = [[_run(llama, arguments, args.tokens, clock) for llama in llamas] for _ in range(args.runs)]
        whole, sampling = np.min(runs, axis=0).T
        cells = [*(f"{1 / each:.1f}" for each in whole), *(f"{1000 * each:.2f}" for each in sampling)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    for llama in llamas:
        llama.close()


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", type=Path, metavar="MODEL.gguf")
    parser.add_argument("--backend", help="where gpusample draws (default: the best)")
    parser.add_argument("--gpu-layers", type=int, default=-1, help="of the model (default: all that can be)")
    parser.add_argument("--threads", type=_count, default=1, help="of the model (default: %(default)s)")
    parser.add_argument("--tokens", type=_count, default=64, help="in a run (default: %(default)s)")
    parser.add_argument("--runs", type=_count, default=5, help="default: %(default)s")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, one thread and no GPU")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or Path(folder, "random.gguf")
        if args.model is None:
            write_random_model(model)
        _print_table(model, args)


if __name__ == "__main__":
    main()
