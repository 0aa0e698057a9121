"""`gpusample explain`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..engine.dispatch import get_device
from ..errors import ParameterError
from ..explainer import explain
from ..explaining.explanation import require_matplotlib
from ..vocabulary import Vocabulary
from . import options, prompting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `generate`, so that one command line serves both."""
    prompting.add_arguments(parser)
    parser.set_defaults(max_tokens=1)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="saves the picture: .png, .svg, .pdf, ...")


def _check_plot(path: Path) -> None:
    require_matplotlib()
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ParameterError("plot", f"--plot must name a picture, such as step.png or step.svg, not {path}")
    if not path.parent.is_dir():
        raise ParameterError("plot", f"--plot: there is no folder {path.parent}")


def _check_one_step(args: argparse.Namespace, config: dict[str, Any] | None) -> None:
    if prompting.banned_strings(args, config):
        raise ParameterError(
            "banned_strings", "banned_strings act on later steps, and explain runs one; try --bad-words"
        )
    if name := next((name for name in ("logprobs", "logprob_token_ids") if name in args), None):
        raise ParameterError(name, f"explain shows probabilities, and does not take {name}")


def run(args: argparse.Namespace) -> int:
    prompting.check(args)
    config = options.read_config(args)
    _check_one_step(args, config)
    if args.plot:
        _check_plot(args.plot)
    if args.backend is not None:  # it cannot change the token, but generate would refuse a wrong one
        get_device(args.backend)
    model, tokenizer = prompting.load(args)

    import torch

    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    params = prompting.params_from(args, config, model, vocabulary)
    inputs = prompting.encode(args, model, tokenizer)
    with torch.inference_mode():
        logits = model(**inputs).logits[0, -1]
    size = min(len(tokenizer), len(logits))
    explanation = explain(logits, params, prompt=inputs["input_ids"][0], vocab_size=size)
    encoding = sys.stdout.encoding
    print(explanation.table(vocabulary).encode(encoding, "backslashreplace").decode(encoding))
    if args.plot:
        explanation.plot(vocabulary).savefig(args.plot)
    return 0
