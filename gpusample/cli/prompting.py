"""The model, prompt and settings of `generate` and `explain`. PyTorch is slow to import, so that waits."""

import argparse
import importlib.util
import secrets
import sys
from typing import Any

from ..errors import GpuSampleError, ParameterError
from ..inputs import values
from ..params import SamplingParams
from ..presets import files
from ..presets.banned_strings import take_banned_strings
from ..presets.keys import SETTINGS, setting_of
from ..vocabulary import Vocabulary
from ..vocabulary.texts import MAX_BREAKERS, MAX_WORDS, checked_texts
from . import options

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT = "Explain how a rainbow forms."
# For what a model's generation config leaves out. Small models ramble at a temperature of 1.
_FALLBACK = SamplingParams(temperature=0.7, top_k=50, top_p=0.9)
# Where they act depends on the prompt's length, and transformers applies them itself.
_LEFT_TO_TRANSFORMERS = ("forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens")
_USUAL_BREAKERS = ("\n", ":", '"', "*")  # llama.cpp's


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", default=_PROMPT, help="default: %(default)r")
    parser.add_argument("--model", default=_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--max-tokens", type=int, default=64, metavar="N", help="default: %(default)s")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument(
        "--model-device", metavar="DEVICE", help="where PyTorch runs the model (default: cuda, else cpu)"
    )
    text = parser.add_argument_group("settings as text", "Each takes several, so put the prompt first.")
    many: dict[str, Any] = {"action": "extend", "metavar": "TEXT"}
    text.add_argument(
        "--banned-strings", nargs="+", **many, default=[], help="never written, in any letter case"
    )
    text.add_argument("--bad-words", nargs="+", **many, default=[], help="their usual tokens are banned")
    text.add_argument(
        "--dry-breakers", nargs="*", **many, help='where DRY ends a repeat (given bare: newline : " *)'
    )
    text.add_argument(
        "--thinking-markers", nargs=2, metavar=("START", "END"), help="default: <think> </think>"
    )
    options.add_options(parser)


def load(args: argparse.Namespace) -> tuple[Any, Any]:
    if not all(importlib.util.find_spec(module) for module in ("torch", "transformers")):
        raise GpuSampleError(
            f"{args.command} needs PyTorch and transformers: install gpusample's transformers extra"
        )
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, device = args.model, args.model_device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        # Most CPUs only emulate the half-precision types.
        model: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype="float32" if device == "cpu" else "auto"
        )
        return model.to(device), AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the hub, the file formats and PyTorch each have their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise GpuSampleError(f"cannot load {name} on {device}: {cause}") from error


def encode(args: argparse.Namespace, model: Any, tokenizer: Any) -> Any:
    if tokenizer.chat_template and not args.raw:
        messages = [{"role": "user", "content": args.prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(args.prompt, return_tensors="pt", return_token_type_ids=False)
    length = inputs["input_ids"].shape[1]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context and length + args.max_tokens > context:
        raise ParameterError(
            "max_tokens",
            f"a prompt of {length} tokens and --max-tokens {args.max_tokens} exceed the model's {context}",
        )
    return inputs.to(model.device)


def check(args: argparse.Namespace) -> None:
    values.integer("--max-tokens", args.max_tokens, 1)
    options.check_flags(args)
    checked_texts("--banned-strings", args.banned_strings, MAX_WORDS)
    checked_texts("--bad-words", args.bad_words, MAX_WORDS)
    checked_texts("--dry-breakers", args.dry_breakers or (), MAX_BREAKERS)
    checked_texts("--thinking-markers", args.thinking_markers or (), 2)
    if not args.prompt:
        raise ParameterError("prompt", "the prompt is empty")
    if any("\ud800" <= character <= "\udfff" for character in args.prompt):
        raise ParameterError("prompt", f"the prompt is not valid {sys.getfilesystemencoding()}")


def banned_strings(args: argparse.Namespace, config: dict[str, Any] | None) -> list[str]:
    """The flag's, and those that it takes out of the config."""
    with files.naming(args.config):
        return [*args.banned_strings, *take_banned_strings(config or {})]


def params_from(args: argparse.Namespace, config: Any, model: Any, vocabulary: Vocabulary) -> SamplingParams:
    """The model's settings, then the config's, then the flags'."""
    settings = model.generation_config.to_diff_dict() | {"do_sample": True}
    settings = {name: value for name, value in settings.items() if name not in _LEFT_TO_TRANSFORMERS}
    defaults = SamplingParams.from_hf(settings, defaults=_FALLBACK)
    if args.thinking_markers:
        markers = (vocabulary.encode(marker, within=True) for marker in args.thinking_markers)
        args.thinking_start_ids, args.thinking_end_ids = markers
    try:
        params = options.params_from(args, config, defaults, vocabulary=vocabulary)
    except ParameterError as error:
        if error.name != "thinking_budget" or "markers" not in str(error):
            raise
        message = "a thinking budget needs the model's markers, and it has no token <think> or </think>"
        raise ParameterError(error.name, f"{message}; add --thinking-markers START END") from None
    if params.logprobs is not None or params.logprob_token_ids:
        name = "logprob_token_ids" if params.logprobs is None else "logprobs"
        raise ParameterError(name, f"this command prints no logprobs; leave {name} out")
    changes: dict[str, Any] = {
        "bad_words_ids": (*params.bad_words_ids, *vocabulary.bad_words(args.bad_words))
    }
    if args.dry_breakers is not None:
        changes |= vocabulary.dry_breakers(args.dry_breakers or _USUAL_BREAKERS)
    if params.seed is None:
        changes["seed"] = secrets.randbits(32)  # picked here, so that it can be printed
    return params.replace(**changes)


def heed_ignore_eos(config: dict[str, Any] | None, model: Any) -> None:
    if SETTINGS["ignore_eos"] in map(setting_of, config or ()):
        model.generation_config.eos_token_id = None  # the stop tokens that the reader left end the text
