"""`gpusample sample`."""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ..engine.dispatch import get_device
from ..errors import GpuSampleError, ParameterError
from ..params import SamplingParams
from ..result import Result, Status
from ..stateless import sample
from ..vocabulary import Vocabulary
from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logits", type=Path, metavar="LOGITS.npy", help="[vocab] or [rows, width]")
    parser.add_argument("--mask", type=Path, metavar="FILE.npy", help="allowed tokens: bool or int32 words")
    parser.add_argument("--unconditional", type=Path, metavar="FILE.npy", help="logits for --guidance-scale")
    parser.add_argument("--position", type=int, default=0, help="the step whose noise is used (default: 0)")
    parser.add_argument("--vocab-size", type=int, help="the columns that are tokens (default: all)")
    parser.add_argument("--vocab-start", type=int, default=0, help="the id of column 0 (default: 0)")
    parser.add_argument(
        "--tokenizer", type=Path, metavar="FILE", help="a tokenizer.json, for text in --config"
    )
    options.add_options(parser)


def _read_vocabulary(path: Path | None) -> Vocabulary | None:
    if path is None:
        return None
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise GpuSampleError("--tokenizer needs the tokenizers package: pip install tokenizers") from None
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # it raises no narrower kind
        raise ParameterError("tokenizer", f"cannot read {path} as a tokenizer.json: {error}") from None
    return Vocabulary.from_tokenizer(tokenizer)


def _read_array(name: str, path: Path | None) -> Any:
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise ParameterError(name, f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # NumPy evaluates the header, and a damaged one can raise anything
        cause = str(error).partition("\n")[0]
        raise ParameterError(name, f"{path} is not an array as numpy.save writes it: {cause}") from None


def _strict(logprobs: list[float]) -> list[float | None]:
    """JSON has no -inf."""
    return [logprob if math.isfinite(logprob) else None for logprob in logprobs]


def _report(result: Result, params: SamplingParams) -> dict[str, Any]:
    report: dict[str, Any] = {
        "tokens": result.tolist(strict=False),
        "status": [Status(flags).name for flags in result.status.tolist()],
    }
    if result.logprobs is not None:
        report["logprobs"] = _strict(result.logprobs.tolist())
        report["ranks"] = result.ranks.tolist()
        report["top_ids"] = result.top_ids.tolist()
        report["top_logprobs"] = [_strict(row) for row in result.top_logprobs.tolist()]
    if result.id_logprobs is not None:
        report["id_logprobs"] = [_strict(row) for row in result.id_logprobs.tolist()]
    neutral = SamplingParams().to_dict()
    report["params"] = {name: value for name, value in params.to_dict().items() if value != neutral[name]}
    return report


def run(args: argparse.Namespace) -> int:
    config = options.read_config(args)
    params = options.params_from(args, config, vocabulary=_read_vocabulary(args.tokenizer))
    arrays = {name: _read_array(name, getattr(args, name)) for name in ("logits", "mask", "unconditional")}
    device = get_device(args.backend)
    result = sample(
        **arrays,
        params=params,
        position=args.position,
        vocab_size=args.vocab_size,
        vocab_start=args.vocab_start,
        backend=device,
        plan=args.plan,
    )
    report = _report(result, params) | {"backend": device.label}
    print(json.dumps(report, allow_nan=False))
    if -1 in report["tokens"]:
        row = report["tokens"].index(-1)
        print(f"gpusample: row {row} drew no token: every token was masked, banned or NaN", file=sys.stderr)
        return 1
    return 0
