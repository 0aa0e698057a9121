"""`gpusample generate`."""

import argparse
import sys

from ..engine.dispatch import get_device
from ..vocabulary import Vocabulary
from . import options, prompting

add_arguments = prompting.add_arguments


def run(args: argparse.Namespace) -> int:
    prompting.check(args)
    config = options.read_config(args)
    banned_strings = prompting.banned_strings(args, config)
    device = get_device(args.backend)
    model, tokenizer = prompting.load(args)

    from transformers import TextStreamer

    from ..integrations.transformers import generate

    params = prompting.params_from(args, config, model, Vocabulary.from_tokenizer(tokenizer))
    prompting.heed_ignore_eos(config, model)
    inputs = prompting.encode(args, model, tokenizer)
    output = generate(
        model,
        params,
        backend=device,
        plan=args.plan,
        graph=None if model.device.type == "cuda" else False,  # only there is its absence worth a line
        vocab_size=min(len(tokenizer), model.config.get_text_config().vocab_size),
        max_new_tokens=args.max_tokens,
        banned_strings=banned_strings,
        tokenizer=tokenizer,
        streamer=TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
        **inputs,
    )
    count = output.shape[1] - inputs["input_ids"].shape[1]
    print(f"[{count} tokens, seed {params.seed}, sampled on {device.label} ({device.name})]", file=sys.stderr)
    return 0
