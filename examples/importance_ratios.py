"""Rolls a model out with top-p, and takes gradients of its tokens' logprobs within their kept sets.

Over the whole vocabulary they would be too low, and the importance ratios below 1 before any update.

python examples/importance_ratios.py
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import gpusample as gs

NAME, PROMPT, ROWS, LENGTH = "distilbert/distilgpt2", "The best way to learn a language is", 4, 16
PARAMS = gs.SamplingParams(temperature=0.8, top_p=0.9, logprobs=0, logprobs_mode="processed")


@torch.no_grad()
def roll_out(model: Any, prompt: torch.Tensor) -> list[torch.Tensor]:
    """The tokens, their logprobs and their kept sets, each [rows, length, ...]."""
    steps, cache, unseen = [], DynamicCache(), prompt
    with gs.Sampler(model.config.vocab_size) as sampler:
        sequences = [sampler.add(PARAMS.replace(seed=row), ids) for row, ids in enumerate(prompt)]
        for _ in range(LENGTH):
            step = sampler.step(model(unseen, cache).logits[:, -1], sequences, return_kept=True)
            steps.append((step.tokens.long(), step.logprobs, step.kept))
            unseen = step.tokens.long()[:, None]
    return [torch.stack(field, dim=1) for field in zip(*steps, strict=True)]


def logprobs_of(logits: torch.Tensor, tokens: torch.Tensor, kept: torch.Tensor | None = None) -> torch.Tensor:
    """Differentiable. Column c is kept if bit c % 32 of word c // 32 is set."""
    scaled = logits.float() / PARAMS.temperature
    if kept is not None:
        bits = kept[..., None] >> torch.arange(32, device=kept.device) & 1
        scaled = scaled.masked_fill(bits.flatten(-2)[..., : logits.shape[-1]] == 0, -torch.inf)
    return scaled.log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


def main() -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(NAME)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer: Any = AutoTokenizer.from_pretrained(NAME)
    prompt = torch.tensor([tokenizer.encode(PROMPT)] * ROWS, device=model.device)
    tokens, old_logprobs, kept = roll_out(model, prompt)

    logits = model(torch.cat([prompt, tokens[:, :-1]], dim=1)).logits[:, -LENGTH:]
    ratios = (logprobs_of(logits, tokens, kept) - old_logprobs).exp()
    unmasked = (logprobs_of(logits, tokens) - old_logprobs).exp()
    for title, values in (("within the kept sets", ratios), ("over the vocabulary", unmasked)):
        print(f"ratios {title}: {values.min().item():.4f} to {values.max().item():.4f}")

    rewards = torch.tensor([len(set(row)) for row in tokens.tolist()], device=model.device).float()
    loss: Any = -(ratios * (rewards - rewards.mean())[:, None]).mean()
    loss.backward()
    print(f"gradient norm: {model.lm_head.weight.grad.norm().item():.4f}")

    scores = gs.score(logits, tokens, PARAMS, prompt=prompt)  # with no gradient, from the trainer's logits
    print(
        f"mean entropy: {scores.entropy.mean().item():.2f}, among {scores.kept_counts.median().item()} tokens"
    )


if __name__ == "__main__":
    main()
