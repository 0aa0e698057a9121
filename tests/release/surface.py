"""Describes the public surface as plain data, so that a release's can be stored and compared."""

import argparse
import importlib
import inspect

from gpusample import cli

_DUNDERS = ("__init__", "__enter__", "__exit__")


def parameters_of(function):
    """[name, kind, repr of the default or None] for each parameter."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def resolve(path):
    """The object at `module:attribute.attribute`."""
    module, _, attributes = path.partition(":")
    found = importlib.import_module(module)
    for name in filter(None, attributes.split(".")):
        found = getattr(found, name)
    return found


def members_of(kind):
    """The public names that gpusample itself gives a class."""
    own = [vars(base) for base in kind.__mro__ if base.__module__.startswith("gpusample")]
    return sorted({name for names in own for name in names if name in _DUNDERS or not name.startswith("_")})


def flags_by_command():
    """For each command, what each of its flags and positional arguments takes."""
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    return {
        command: {
            flag: {
                "nargs": action.nargs,
                "default": repr(action.default),
                "required": action.required,
                "choices": action.choices and list(action.choices),
            }
            for action in parser._actions
            for flag in action.option_strings or [action.dest]
        }
        for command, parser in commands.choices.items()
    }
