"""The options that `sample` and `generate` share: the backend, a config file, and a flag per parameter."""

import argparse
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..engine.runtime import PLANS
from ..errors import ParameterError
from ..params import SamplingParams
from ..presets.text import Tokenize
from ..rules.declared import FIELDS
from ..rules.own_stages.programs import OwnStage
from ..vocabulary import Vocabulary

_PRESETS = {
    "hf": SamplingParams.from_hf,
    "openai": SamplingParams.from_openai,
    "llama-cpp": SamplingParams.from_llama_cpp,
    "ollama": SamplingParams.from_ollama,
}


def _members(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _ids(text: str) -> list[int]:
    return [int(member) for member in _members(text)]


def _words(text: str) -> list[list[int]]:
    return [[int(token) for token in word.split("+")] for word in _members(text)]


def _biases(text: str) -> dict[int, float]:
    return {int(token): float(bias) for token, bias in (pair.split("=") for pair in _members(text))}


def _biased_words(text: str) -> list[tuple[list[int], float]]:
    pairs = (pair.split("=") for pair in _members(text))
    return [([int(token) for token in word.split("+")], float(bias)) for word, bias in pairs]


def _forced(text: str) -> dict[int, int]:
    return {int(position): int(token) for position, token in (pair.split("=") for pair in _members(text))}


# How a value of each type is written, and what reads it.
_FORMS: dict[Any, tuple[str, Callable[[str], Any]]] = {
    float: ("NUMBER", float),
    int: ("INTEGER", int),
    Sequence[str]: ("NAME,...", _members),
    Sequence[int]: ("ID,...", _ids),
    Sequence[Sequence[int]]: ("ID+ID,...", _words),
    Mapping[int, float]: ("ID=BIAS,...", _biases),
    Mapping[int, int]: ("POSITION=ID,...", _forced),
    Sequence[tuple[Sequence[int], float]]: ("ID+ID=BIAS,...", _biased_words),
    Sequence[OwnStage]: ("JSON", json.loads),
}


def _flag_keywords(hint: Any) -> dict[str, Any]:
    if hint is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(hint) is Literal:
        return {"choices": get_args(hint)}
    optional = type(None) in get_args(hint)
    form, read = _FORMS[get_args(hint)[0] if optional else hint]

    def parse(text: str) -> Any:
        try:
            return None if optional and text.lower() == "none" else read(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"expected {form}, not {text!r}") from None

    return {"metavar": form, "type": parse}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", help="cuda, vulkan or cpu, with an optional :index (default: the best)")
    parser.add_argument("--plan", choices=PLANS, default="auto", help="changes only the time")
    parser.add_argument("--config", type=Path, metavar="FILE", help="sampling settings, as JSON")
    parser.add_argument(
        "--from", dest="source", choices=_PRESETS, help="whose settings FILE holds (default: gpusample's own)"
    )
    group = parser.add_argument_group("sampling", "The fields of SamplingParams. They override --config.")
    for name, field in FIELDS.items():
        group.add_argument(
            f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **_flag_keywords(field.type)
        )


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in FIELDS if name in args}


def read_config(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.config is None:
        if args.source:
            raise ParameterError("config", f"--from {args.source} needs --config FILE")
        return None
    try:
        config = json.loads(args.config.read_bytes())
    except OSError as error:
        raise ParameterError("config", f"cannot read {args.config}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ParameterError("config", f"{args.config} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ParameterError("config", f"{args.config} must hold one JSON object of settings")
    return config


def params_from(
    args: argparse.Namespace,
    config: dict[str, Any] | None,
    defaults: SamplingParams | None = None,
    tokenize: Tokenize | None = None,
    vocabulary: Vocabulary | None = None,
) -> SamplingParams:
    """The flags, over the config, over the defaults."""
    params = defaults or SamplingParams()
    try:
        if config is not None and args.source:
            params = _PRESETS[args.source](
                config, defaults=defaults, tokenize=tokenize, vocabulary=vocabulary
            )
        elif config is not None:
            params = SamplingParams.from_dict(params.to_dict() | config)
    except ParameterError as error:
        foreign = not args.source and error.name not in params.to_dict()
        hint = f"; for another program's settings add --from {'|'.join(_PRESETS)}" if foreign else ""
        raise ParameterError(error.name, f"{args.config}: {error}{hint}") from None
    return params.replace(**given_flags(args))
