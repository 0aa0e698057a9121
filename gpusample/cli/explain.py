"""`gpusample explain`."""

import argparse
import secrets
import sys
from functools import partial
from pathlib import Path

from ..errors import ParameterError
from ..explaining.explanation import require_matplotlib
from ..params import SamplingParams
from ..sampler import Sampler
from . import generate, options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generate.add_arguments(parser)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="saves the picture: .png, .svg, .pdf, ...")


def _check_plot(path: Path) -> None:
    require_matplotlib()
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ParameterError("plot", f"--plot must name a picture, such as step.png or step.svg, not {path}")
    if not path.parent.is_dir():
        raise ParameterError("plot", f"--plot: there is no folder {path.parent}")


def run(args: argparse.Namespace) -> int:
    generate._check(args)
    if args.plot:
        _check_plot(args.plot)
    config = options.read_config(args)
    model, tokenizer = generate._load(args.model, args.model_device)

    import torch

    settings = model.generation_config.to_diff_dict() | {"do_sample": True}
    defaults = SamplingParams.from_hf(settings, defaults=generate._FALLBACK)
    params = options.params_from(args, config, defaults, partial(tokenizer.encode, add_special_tokens=False))
    if params.seed is None:
        params = params.replace(seed=secrets.randbits(32))
    inputs = generate._encode(args, model, tokenizer)
    with torch.inference_mode():
        logits = model(**inputs).logits[0, -1]
    with Sampler(min(len(tokenizer), len(logits)), backend="cpu") as sampler:
        explanation = sampler.add(params, inputs["input_ids"][0]).explain(logits)
    encoding = sys.stdout.encoding
    print(explanation.table(tokenizer).encode(encoding, "backslashreplace").decode(encoding))
    if args.plot:
        explanation.plot(tokenizer).savefig(args.plot)
    return 0
