"""Tokens a second with and without prompt lookup, while a real model copies from its prompt.

python -m benchmarks.engines.prompt_lookup
"""

from __future__ import annotations

import copy
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from gpusample.integrations.transformers import patch

from ..inputs import home

MODEL, TOKENS, DRAFTS, TURNS = "HuggingFaceTB/SmolLM2-135M-Instruct", 96, 10, 4
TEXT = (
    "The ferry leaves the north pier at seven, and calls at three islands before it turns for home. "
    "Passengers with bicycles board first, by the ramp at the stern. In rough weather the second island "
    "is left out, and its post waits for the next calm morning. Tickets are sold on deck, for coins only,"
    " by a man who has made the crossing for thirty years and still carries a chart. The cafe opens once "
    "the harbour wall is out of sight, and closes when the soup runs out."
)


def table(model: Any, prompt: Any, tokens: int, turns: int) -> Iterator[str]:
    patched, lookup = patch(copy.copy(model)), {"prompt_lookup_num_tokens": DRAFTS}
    ways = {
        "transformers": (model, {}),
        "transformers, with its prompt lookup": (model, lookup),
        "`patch`": (patched, {}),
        "`patch`, with prompt lookup": (patched, lookup),
    }
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(1 + turns):  # they take turns, since the host's speed drifts
        for name, (way, more) in ways.items():
            start = time.perf_counter()
            written = way.generate(prompt, do_sample=False, max_new_tokens=tokens, **more).cpu()
            rates[name].append((written.shape[1] - prompt.shape[1]) / (time.perf_counter() - start))
    yield "| | Tokens a second, fastest turn | Slowest |"
    yield "|---|---|---|"
    for name, (_first, *later) in rates.items():
        yield f"| {name} | {max(later):,.1f} | {min(later):,.1f} |"


def main() -> None:
    transformers = import_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32").to(home())
    request = [{"role": "user", "content": f"Repeat this text word for word:\n\n{TEXT}"}]
    text = tokenizer.apply_chat_template(request, add_generation_prompt=True, tokenize=False) + "The ferry"
    for line in table(model, tokenizer(text, return_tensors="pt").input_ids.to(home()), TOKENS, TURNS):
        print(line)


if __name__ == "__main__":
    main()
