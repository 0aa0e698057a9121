"""The language model: messages to tokens, tokens to logits, tokens to bytes."""

from typing import Any, cast

import jinja2
import llguidance
import llguidance.hf
import torch
import transformers

import gpusample as gs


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
        self.context_length: int = config.max_position_embeddings
        # Many models pad their logits past the tokenizer. Those columns must never be drawn.
        self.vocab_size: int = min(len(self.tokenizer), config.vocab_size)
        # Where the model's authors chose nothing, OpenAI's neutral defaults apply, not transformers' greedy.
        chosen = {
            "eos_token_id": self.tokenizer.eos_token_id,
            **self.network.generation_config.to_diff_dict(),
        }
        self.defaults = gs.SamplingParams.from_hf({**chosen, "do_sample": True}, defaults=gs.SamplingParams())
        self.pieces = llguidance.hf.from_tokenizer(self.tokenizer, eos_token=[*self.defaults.stop_token_ids])

    def tokenize(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise gs.ParameterError("messages", f"the model's template refuses messages: {error}") from None
        return self.tokenize(text)

    def spell(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character."""
        return self.pieces.decode_bytes([token])

    def grammar(self, schema: dict[str, Any]) -> llguidance.LLMatcher:
        # With free whitespace, a small model can write nothing else until it runs out of tokens.
        layout = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        source = llguidance.LLMatcher.grammar_from_json_schema({"x-guidance": layout, **schema})
        matcher = llguidance.LLMatcher(self.pieces, source, log_level=0)
        if matcher.is_error():
            raise gs.ParameterError("response_format", f"response_format's schema: {matcher.get_error()}")
        return matcher

    def read(self, tokens: list[int], cache: Any) -> tuple[torch.Tensor, Any]:
        """The logits after `tokens`, and the KV cache with them added. The first cache is None.

        Each sequence has its own cache and its own pass. A batched pass is faster, but its rounding
        depends on the other rows, and then so would a seed's text.
        """
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=self.network.device)
            output = self.network(ids, cache=cache, use_cache=True, logits_to_keep=1)
        return output.logits[0, -1], output.cache
