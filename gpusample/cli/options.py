"""The options that `sample` and `generate` share: the backend, a config file, and a flag per parameter."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..engine.runtime import PLANS
from ..errors import ParameterError
from ..params import SamplingParams, read_document
from ..presets import files
from ..presets.keys import plain, setting_of
from ..presets.ollama import Modelfile
from ..presets.request import GREEDY, bias_bans
from ..presets.source import meanings
from ..presets.sources import SOURCES, doubts
from ..presets.text import NEEDS_VOCABULARY, Text, Tokenize
from ..presets.topics import NEEDS_END_TOKENS, usual_marker
from ..rules.declared import FIELDS
from ..rules.own_stages.programs import OwnStage
from ..vocabulary import Vocabulary

# A preset is a whole sampler: what it leaves out is its program's default, not the model's.
_WHOLE = ("sillytavern", "webui", "koboldcpp", "lm-studio")
_OF_THE_MODEL = ("stop_token_ids", "bad_words_ids", "begin_suppress_ids", "forced_ids")
_MARKERS = ("thinking_start_ids", "thinking_end_ids")
_SHAPING_A_TEXT = frozenset(
    plain(key)
    for keys in (
        "grammar grammar_string json_schema response_format structured_outputs format tools",
        "stop stop_strings stop_sequence stopping_strings custom_stopping_strings",
        "max_tokens max_completion_tokens max_new_tokens max_length n_predict num_predict maxPredictedTokens",
    )
    for key in keys.split()
)
_IN_FLAGS = {
    NEEDS_VOCABULARY: "add --tokenizer FILE",
    files.PASS_SOURCE: "add --from PROGRAM",
    NEEDS_END_TOKENS: "add --stop-token-ids",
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
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="a preset, Modelfile, generation config or request"
    )
    parser.add_argument(
        "--from",
        dest="source",
        choices=files.NAMES,
        help="whose settings FILE holds (default: its keys decide)",
    )
    group = parser.add_argument_group("sampling", "The fields of SamplingParams. They override --config.")
    for name, field in FIELDS.items():
        group.add_argument(
            f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **_flag_keywords(field.type)
        )


def given_flags(args: argparse.Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in FIELDS if name in args}


def check_flags(args: argparse.Namespace) -> None:
    """Each value alone, before a model loads. A config or the model may supply what goes with it."""
    for name, value in given_flags(args).items():
        FIELDS[name].check(name, value)


def read_config(args: argparse.Namespace) -> dict[str, Any] | None:
    if args.config is None:
        if args.source:
            raise ParameterError("config", f"--from {args.source} needs --config FILE")
        return None
    return files.load(args.config, args.source)


def params_from(
    args: argparse.Namespace,
    config: dict[str, Any] | None,
    defaults: SamplingParams | None = None,
    tokenize: Tokenize | None = None,
    vocabulary: Vocabulary | None = None,
) -> SamplingParams:
    """The flags, over the config, over the defaults."""
    flags, text = given_flags(args), Text(vocabulary, tokenize)
    try:
        params = defaults or SamplingParams()
        if config is not None:
            with files.naming(args.config):
                params = _from_config(args, config, defaults, text)
        if flags.get("thinking_budget") is not None and (vocabulary is not None or tokenize):
            missing = (name for name in _MARKERS if name not in flags and not getattr(params, name))
            flags |= {name: usual_marker(text, name) for name in missing}
    except ParameterError as error:
        message = str(error)
        for argument, flag in _IN_FLAGS.items():
            message = message.removesuffix(argument) + flag if message.endswith(argument) else message
        raise ParameterError(error.name, message) from None
    return params.replace(**(GREEDY | flags if flags.get("temperature") == 0 else flags))


def _left_behind(unread: Sequence[str], flags: dict[str, Any]) -> Iterator[str]:
    """The config is read before the flags, so it cannot tune a sampler that only they turn on."""
    for key in unread:
        if (setting := setting_of(key)) and setting.what not in meanings(flags):
            on = (name for name in setting.needs if name in flags and flags[name] != FIELDS[name].default)
            if name := next(on, None):
                yield f"{key} is not applied: it tunes --{name.replace('_', '-')}, which the file leaves off"


def _from_config(
    args: argparse.Namespace, config: dict[str, Any], defaults: SamplingParams | None, text: Text
) -> SamplingParams:
    # The config may need these to say what it means.
    needed = {name: getattr(args, name) for name in ("stop_token_ids", *_MARKERS) if name in args}

    def defaults_for(source: str) -> SamplingParams:
        own = SamplingParams(**SOURCES[source].defaults) if source in SOURCES else SamplingParams()
        if defaults and (source in _WHOLE or isinstance(config, Modelfile)):
            own = own.replace(**{name: getattr(defaults, name) for name in (*_OF_THE_MODEL, *_MARKERS)})
            own = own.replace(logit_bias=bias_bans(defaults) or None)
        elif defaults:
            own = defaults
        return own.replace(**{name: ids for name, ids in needed.items() if not getattr(own, name)})

    source = args.source or (files.OWN if files.is_plainly_own(args.config, config) else None)
    reading = read_document(args.config, config, source, defaults_for, text)
    unapplied = [
        f"{key} is not applied: this command reads only the sampling settings"
        for key, value in reading.unknown.items()
        if value and "prompt" in args and plain(str(key)) in _SHAPING_A_TEXT
    ]
    for doubt in (*doubts(reading), *unapplied, *_left_behind(reading.unread, given_flags(args))):
        print(f"gpusample: warning: {args.config}: {doubt}", file=sys.stderr)
    params: SamplingParams = reading.params
    return params
