"""Speculative decoding: distilgpt2 drafts, gpt2 checks, and `Sampler.verify` decides.

python examples/speculative.py "The history of the printing press" --seed 7
"""

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import gpusample as gs


class CachedModel:
    """A model and the KV cache of one text, which may be taken back as well as extended."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache = DynamicCache()
        self.cached: list[int] = []

    @torch.inference_mode()
    def logits(self, text: list[int], count: int = 1) -> torch.Tensor:
        """The logits after each of the text's last `count` tokens, [count, vocab]."""
        kept = min(len(self.cached), len(text) - count)
        while self.cached[:kept] != text[:kept]:
            kept -= 1
        if kept < len(self.cached):
            self.cache.crop(kept - len(self.cached))
        self.cached = list(text)
        new = torch.tensor([text[kept:]], device=self.model.device)
        logits: torch.Tensor = self.model(new, self.cache).logits[0, -count:]
        return logits


@dataclass
class Job:
    target: Any
    drafter: Any
    prompt: list[int]
    params: gs.SamplingParams
    length: int
    draft_length: int
    backend: str | None

    def sampler(self) -> gs.Sampler:
        return gs.Sampler(self.target.config.vocab_size, backend=self.backend)

    def finished(self, tokens: list[int]) -> bool:
        return len(tokens) >= self.length or (bool(tokens) and tokens[-1] in self.params.stop_token_ids)


@dataclass
class Outcome:
    tokens: list[int]
    passes: int = 0  # of the target model
    drafted: int = 0
    accepted: int = 0


def decode_plainly(job: Job) -> list[int]:
    target = CachedModel(job.target)
    tokens: list[int] = []
    with job.sampler() as sampler:
        sequence = sampler.add(job.params, job.prompt)
        while not job.finished(tokens):
            tokens += sampler.step(target.logits(job.prompt + tokens), [sequence]).tolist()
    return tokens


def decode_speculatively(job: Job, with_probs: bool) -> Outcome:
    target, drafter = CachedModel(job.target), CachedModel(job.drafter)
    outcome = Outcome([])
    with job.sampler() as sampler, job.sampler() as draft_sampler:
        # With one seed, both draw with the same noise at each position, and so agree more often.
        sequence = sampler.add(job.params, job.prompt)
        draft_sequence = draft_sampler.add(job.params, job.prompt)
        while not job.finished(outcome.tokens):
            text = job.prompt + outcome.tokens
            drafts: list[int] = []
            probs = []
            while len(drafts) < job.draft_length and not job.finished(outcome.tokens + drafts):
                result = draft_sampler.step(
                    drafter.logits(text + drafts), [draft_sequence], return_probs=with_probs
                )
                drafts += result.tolist()
                probs.append(result.probs)

            logits = target.logits(text + drafts, len(drafts) + 1)
            draft_probs = torch.stack(probs, dim=1) if with_probs else None
            (kept,) = sampler.verify(logits[None], [sequence], [drafts], draft_probs=draft_probs).tolist()

            # The drafter's history becomes the target's again.
            draft_sampler.rewind([draft_sequence], [len(drafts)])
            draft_sampler.accept([draft_sequence], [kept])

            outcome.tokens += kept
            outcome.passes += 1
            outcome.drafted += len(drafts)
            outcome.accepted += sum(token == draft for token, draft in zip(kept, drafts, strict=False))
    del outcome.tokens[job.length :]
    return outcome


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Speculative decoding of gpt2, drafted by distilgpt2.")
    parser.add_argument("prompt", nargs="?", default="The history of the printing press begins")
    parser.add_argument("--tokens", type=int, default=128, help="how many to write (default: %(default)s)")
    parser.add_argument("--drafts", type=int, default=4, help="drafts per pass (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--backend", help="cuda, vulkan or cpu")
    args = parser.parse_args()
    if not args.prompt or args.tokens < 1 or not 1 <= args.drafts <= 64:
        parser.error("give a prompt, --tokens of at least 1, and --drafts from 1 to 64")
    return args


def load(name: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name)
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def main() -> None:
    args = parse_arguments()
    tokenizer: Any = AutoTokenizer.from_pretrained("openai-community/gpt2")
    prompt = tokenizer.encode(args.prompt)
    if len(prompt) + args.tokens > tokenizer.model_max_length:
        raise SystemExit(f"the prompt and --tokens exceed gpt2's {tokenizer.model_max_length} positions")
    params = gs.SamplingParams(
        temperature=0.8,
        top_p=0.95,
        min_p=0.02,
        repetition_penalty=1.1,
        stop_token_ids=[tokenizer.eos_token_id],
        seed=args.seed,
    )
    target, drafter = load("openai-community/gpt2"), load("distilbert/distilgpt2")
    job = Job(target, drafter, prompt, params, args.tokens, args.drafts, args.backend)

    plain = decode_plainly(job)
    print(f"Plain decoding: {len(plain)} tokens\n  {tokenizer.decode(plain)!r}")
    for title, with_probs in (("Without draft_probs", False), ("With draft_probs", True)):
        outcome = decode_speculatively(job, with_probs)
        print(
            f"\n{title}: accepted {outcome.accepted} of {outcome.drafted} drafts "
            f"({outcome.accepted / outcome.drafted:.0%}), "
            f"{len(outcome.tokens) / outcome.passes:.2f} tokens per pass of gpt2"
        )
        print(f"  equals plain decoding: {'yes' if outcome.tokens == plain else 'no'}")
        print(f"  {tokenizer.decode(outcome.tokens)!r}")


if __name__ == "__main__":
    main()
