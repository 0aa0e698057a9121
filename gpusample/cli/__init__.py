"""The `gpusample` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from .. import __version__
from ..errors import GpuSampleError, ParameterError
from . import check, demo, explain, generate, info, sample, serve, setup

_COMMANDS = {
    "demo": (demo, "sample real logits on every device that works here"),
    "generate": (generate, "stream text from a transformers model"),
    "explain": (explain, "show what each rule does to a model's next token"),
    "serve": (serve, "serve a GGUF model with the OpenAI API, through llama-cpp-python"),
    "sample": (sample, "draw tokens from a .npy file of logits, and print JSON"),
    "info": (info, "list the devices, and what to do about the missing ones"),
    "check": (check, "test that a device gives the reference's answers"),
    "setup": (setup, "build and install what a backend needs"),
}
# As a shell reports them.
_BAD_INPUT, _INTERRUPTED, _CLOSED_PIPE = 2, 130, 141


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Otherwise argparse takes a value such as -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf|nan)", re.IGNORECASE)

    def error(self, message: str) -> NoReturn:
        self.exit(_BAD_INPUT, f"{self.prog}: {message} (see --help)\n")


def _parser() -> _Parser:
    parser = _Parser(prog="gpusample", description="Token sampling on CUDA, Vulkan and the CPU.")
    parser.add_argument("--version", action="version", version=f"gpusample {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary, allow_abbrev=False))
    return parser


@contextmanager
def _progress_on_stderr() -> Iterator[None]:
    """The library logs a long compile."""
    logger, handler = logging.getLogger("gpusample"), logging.StreamHandler()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _run(argv: Sequence[str] | None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return 0
    with _progress_on_stderr():
        status: int = _COMMANDS[args.command][0].run(args)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    try:
        try:
            return _run(argv)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        return _CLOSED_PIPE
    except (GpuSampleError, OSError) as error:
        print(f"gpusample: {error}", file=sys.stderr)
        return _BAD_INPUT if isinstance(error, ParameterError) else 1
