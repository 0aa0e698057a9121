"""`gpusample explain`."""

import argparse
import math
import sys
from pathlib import Path
from typing import Any

from ..engine.dispatch import get_device
from ..errors import ParameterError
from ..explainer import explain
from ..explaining.explanation import require_matplotlib
from ..params import SamplingParams
from ..vocabulary import Vocabulary
from . import options, prompting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `generate`, so that one command line serves both."""
    prompting.add_arguments(parser)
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


def _first_step(
    model: Any, params: SamplingParams, inputs: Any, max_tokens: int
) -> tuple[Any, SamplingParams]:
    """The logits and parameters from which `generate` draws its first token."""
    import torch

    from ..integrations.transformers.calls import prepared_job

    job = prepared_job(model, params, max_new_tokens=max_tokens, **inputs)
    params = job.params[0]
    last_row = {name: value for name, value in job.model_kwargs.items() if name == "logits_to_keep"}
    with torch.inference_mode():
        logits = model(**inputs, **last_row).logits[0, -1].float()
        scores = job.processors(inputs["input_ids"], logits[None].clone())[0]
    changed = (~scores.isclose(logits, rtol=0, atol=0, equal_nan=True)).nonzero()[:, 0].tolist()
    if set(changed) <= set(job.config.begin_suppress_tokens or ()) and (scores[changed] == -math.inf).all():
        # As a parameter the ban does the same, and the table can name it.
        return logits, params.replace(begin_suppress_ids=(*params.begin_suppress_ids, *changed))
    names = ", ".join(type(each).__name__ for each in job.processors)
    print(f"gpusample: the logits are those after the model's generation config: {names}", file=sys.stderr)
    return scores, params


def run(args: argparse.Namespace) -> int:
    prompting.check(args)
    config = options.read_config(args)
    _check_one_step(args, config)
    if args.plot:
        _check_plot(args.plot)
    if args.backend is not None:  # it cannot change the token, but generate would refuse a wrong one
        get_device(args.backend)
    model, tokenizer = prompting.load(args)
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    params = prompting.params_from(args, config, model, vocabulary)
    prompting.heed_ignore_eos(config, model)
    inputs = prompting.encode(args, model, tokenizer)
    logits, params = _first_step(model, params, inputs, args.max_tokens)
    size = min(len(tokenizer), len(logits))
    explanation = explain(logits, params, prompt=inputs["input_ids"][0], vocab_size=size)
    encoding = sys.stdout.encoding
    print(explanation.table(vocabulary).encode(encoding, "backslashreplace").decode(encoding))
    if args.plot:
        explanation.plot(vocabulary).savefig(args.plot)
    return 0
