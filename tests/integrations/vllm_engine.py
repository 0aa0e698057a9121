"""A real vLLM engine in this process, around a model whose logits a test can know."""

import json
import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from vllm import LLM, ModelRegistry
from vllm.config import ReasoningConfig
from vllm.model_executor.layers.attention import Attention

import gpusample as gs

OURS = "gpusample.integrations.vllm.Worker"
STOCK = "vllm.v1.worker.gpu_worker.Worker"
VOCAB, END, THINK, END_THINK = 512, 2, 3, 4
SLOTS, CHUNK, DRAFTS, WIDTH = 4, 16, 3, 32

# The row is the last token. Only the first 24 ids are likely, so text repeats, and drafts are often right.
LOGITS = np.random.default_rng(0).normal(0, 1.5, (VOCAB, VOCAB)).astype(np.float32)
LOGITS[:, 5:24] += 7
LOGITS[:, :5] -= 20


class Bigram(torch.nn.Module):
    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        # Never called. It gives the scheduler a KV cache to manage.
        self.attention = Attention(
            1, WIDTH, 1.0, cache_config=vllm_config.cache_config, prefix="layers.0.attn"
        )
        self.table = torch.tensor(LOGITS, device=vllm_config.device_config.device)

    def embed_input_ids(self, input_ids):
        return input_ids[:, None].expand(-1, WIDTH).float()

    def forward(self, input_ids, positions, intermediate_tensors=None, inputs_embeds=None):
        return self.embed_input_ids(input_ids)

    def compute_logits(self, hidden_states):
        return self.table[hidden_states[:, 0].long().clamp(0, VOCAB - 1)]

    def load_weights(self, weights):
        return set()


ModelRegistry.register_model("Bigram", Bigram)


@cache
def _model_folder():
    kept = TemporaryDirectory()
    folder = Path(kept.name)
    config = {"architectures": ["Bigram"], "model_type": "llama", "vocab_size": VOCAB, "eos_token_id": END}
    config |= {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(
        models.WordLevel({"<end>" if token == END else f"t{token}": token for token in range(VOCAB)}, "t0")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    return kept


def arguments(worker=OURS, **options):
    """For `LLM` or `EngineArgs`."""
    return {
        "model": _model_folder().name,
        "worker_cls": worker,
        "reasoning_config": ReasoningConfig(
            reasoning_start_str=f"t{THINK}", reasoning_end_str=f"t{END_THINK}"
        ),
        "load_format": "dummy",
        "dtype": "float32",
        "enforce_eager": True,
        "max_model_len": 128,
        "max_num_seqs": SLOTS,
        "max_num_batched_tokens": CHUNK,
        "max_logprobs": -1,
        "kv_cache_memory_bytes": 1 << 20,
        "gpu_memory_utilization": 0.05,
        **options,
    }


@cache  # for good: an engine that is collected takes the process groups of all others
def engine(worker=OURS, drafts=False, **options):
    if drafts:
        lookup = {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
        options["speculative_config"] = {"method": "ngram_gpu", "num_speculative_tokens": DRAFTS, **lookup}
        options["logits_processors"] = ["gpusample.integrations.vllm:RequestCheck"]
    return LLM(**arguments(worker, **options))


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def generate(llm, requests):
    """Takes pairs of a prompt and vLLM's parameters."""
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    replies = llm.generate(prompts, [params for _, params in requests], use_tqdm=False)
    return [reply.outputs[0] for reply in replies]


def tokens_of(llm, requests):
    return [list(reply.token_ids) for reply in generate(llm, requests)]


def decode_alone(prompt, params, count):
    """What gpusample's reference draws for one request, with no engine."""
    with gs.Sampler(VOCAB, backend="cpu") as sampler:
        sequence, last = sampler.add(params, prompt), prompt[-1]
        for _ in range(count):
            (last,) = sampler.step(LOGITS[last], [sequence]).tolist()
        return sequence.tokens
