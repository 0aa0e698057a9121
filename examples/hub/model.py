"""The language model: messages to tokens, tokens to logits, tokens to bytes."""

from typing import Any, cast

import jinja2
import llguidance.hf
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import gpusample as gs

# In these, a token meets earlier ones only in plain attention over the KV cache, which `_attend` relies on.
BATCHED_TYPES = ("gemma3_text", "granite", "llama", "mistral", "olmo2", "qwen2", "qwen3", "smollm3")
MAX_CHARACTERS_PER_TOKEN = 16  # prose has about 4; this refuses a huge prompt without tokenizing it


def _attend(
    module: Any, query: Any, key: Any, value: Any, mask: Any, row_caches: Any = None, **options: Any
) -> Any:
    """Attention in which each row has its own KV cache, so that joining or leaving copies nothing."""
    if row_caches is None:
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    output = torch.zeros_like(query.transpose(1, 2))  # idle rows have no cache
    for row, cache in enumerate(row_caches):
        keys, values = cache.update(key[row, None], value[row, None], module.layer_idx)
        output[row] = sdpa_attention_forward(module, query[row, None], keys, values, None, **options)[0][0]
    return output, None


transformers.AttentionInterface.register("hub", _attend)
transformers.AttentionMaskInterface.register("hub", sdpa_mask)


class Model:
    def __init__(self, name: str, device: str) -> None:
        self.name = name
        self.tokenizer = cast(Any, transformers.AutoTokenizer.from_pretrained(name))
        if self.tokenizer.chat_template is None:
            raise ValueError(f"{name} has no chat template; choose an instruction-tuned model")
        dtype = "float32" if device == "cpu" else "auto"
        self.network: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        self.network.to(device)
        config = self.network.config.get_text_config()
        # LongRoPE scales all rows by the longest.
        self.batched = self.network.config.model_type in BATCHED_TYPES and "longrope" not in str(config)
        if self.batched:
            self.network.set_attn_implementation("hub")
        # A product's rounding depends on its shape. With one shape, a seed's text ignores other requests.
        self.rows_per_pass = 4 if device == "cpu" else 32
        for layer in self.network.modules():
            if device == "cpu" and isinstance(layer, torch.nn.Linear):
                layer.weight.data = layer.weight.data.T.contiguous().T  # column-major is faster for few rows

        self.context_length: int = config.max_position_embeddings
        # Many models pad their logits past the tokenizer. Those columns must never be drawn.
        self.vocab_size: int = min(len(self.tokenizer), config.vocab_size)
        # Where the model's authors chose nothing, OpenAI's neutral defaults apply, not transformers' greedy.
        chosen = {
            "eos_token_id": self.tokenizer.eos_token_id,
            **self.network.generation_config.to_diff_dict(),
        }
        self.defaults = gs.SamplingParams.from_hf({**chosen, "do_sample": True}, defaults=gs.SamplingParams())
        self.vocabulary = gs.Vocabulary.from_tokenizer(self.tokenizer)
        self.pieces = llguidance.hf.from_tokenizer(self.tokenizer, eos_token=[*self.defaults.stop_token_ids])

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise gs.ParameterError("messages", f"the model's template refuses messages: {error}") from None
        if len(text) > (limit := MAX_CHARACTERS_PER_TOKEN * self.context_length):
            raise gs.ParameterError("messages", f"messages may hold at most {limit} characters")
        return list(self.vocabulary.encode(text))

    def spell(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        return self.pieces.decode_bytes([token])

    @torch.inference_mode()
    def read(self, tokens: list[int], cache: Any) -> tuple[torch.Tensor, Any]:
        """One sequence: the logits after `tokens`, and its KV cache, None at first, with them added."""
        ids = torch.tensor([tokens], device=self.network.device)
        output = self.network(ids, cache=cache, use_cache=True, logits_to_keep=1)
        return output.logits[0, -1], output.cache

    @torch.inference_mode()
    def read_batch(self, tokens: list[int], caches: list[Any]) -> torch.Tensor:
        """One pass of up to `rows_per_pass` sequences: adds `tokens[i]` to `caches[i]`, and gives row i."""
        lengths, idle = [cache.get_seq_length() for cache in caches], [0] * (self.rows_per_pass - len(tokens))
        ids, positions = torch.tensor([tokens + idle, lengths + idle], device=self.network.device)[..., None]
        output = self.network(ids, position_ids=positions, use_cache=False, row_caches=caches)
        return cast(torch.Tensor, output.logits[: len(tokens), -1])
