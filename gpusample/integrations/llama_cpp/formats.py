"""A chat's JSON format or tool choice, checked, and spelled so that llama-cpp-python acts on it.

By itself it passes over OpenAI's `json_schema` format and `tool_choice="required"`, takes any JSON for a
schema that it cannot convert, and lets a format or a tool displace a grammar.
"""

import json
from collections.abc import Mapping
from typing import Any

from llama_cpp.llama_grammar import LlamaGrammar

from ...errors import ParameterError
from ...inputs import values
from ...presets.request import mapping
from .grammar import Matcher
from .tokens import Tokens

__all__ = ["checked_formats", "schema_grammar"]

_MOST_REPEATS = 2000  # as in llama.cpp's grammars


def _refuse_long_repeats(members: dict[str, Any]) -> None:
    """The converter writes out every repeat, so a few digits could fill the memory."""
    for key in ("minLength", "maxLength", "minItems", "maxItems"):
        if isinstance(members.get(key), int) and members[key] > _MOST_REPEATS:
            raise ValueError(f"{key} is above {_MOST_REPEATS}")


def schema_grammar(tokens: Tokens, name: str, schema: object) -> LlamaGrammar:
    if not isinstance(schema, Mapping):
        raise ParameterError(
            name, f"{name} needs a JSON schema that is an object, not {values.brief(schema)}"
        )
    try:
        text = json.dumps(schema)
        json.loads(text, object_hook=_refuse_long_repeats)
        grammar = LlamaGrammar.from_json_schema(text, verbose=False)
    except Exception as error:  # the converter asserts, or fails wherever a schema surprises it
        raise ParameterError(name, f"the schema in {name} cannot be made a grammar: {error}") from None
    Matcher(tokens, grammar, name)
    return grammar


def checked_formats(tokens: Tokens, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The `response_format` and `tool_choice` to pass on, for the arguments of a chat completion."""
    response_format = _response_format(tokens, arguments.get("response_format"))
    tool_choice = _tool_choice(tokens, arguments)
    constraints = {
        "grammar": arguments.get("grammar"),
        "response_format": response_format,
        "tool_choice": isinstance(tool_choice, dict),
    }
    first, *others = [name for name, given in constraints.items() if given] or [""]
    if others:
        raise ParameterError(first, f"{first} and {others[0]} each set the reply's grammar; leave one out")
    return {"response_format": response_format, "tool_choice": tool_choice}


def _response_format(tokens: Tokens, given: object) -> dict[str, Any] | None:
    name = "response_format"
    if given is None:
        return None
    format_ = mapping(name, given)
    kind = values.choice(name, format_.get("type"), ("text", "json_object", "json_schema"))
    if kind == "text":
        return None
    schema = (mapping(name, format_.get("json_schema")) if kind == "json_schema" else format_).get("schema")
    if schema is None:
        return {"type": "json_object"}
    schema_grammar(tokens, name, schema)
    return {"type": "json_object", "schema": schema}


def _tool_choice(tokens: Tokens, arguments: Mapping[str, Any]) -> Any:
    choice, older = arguments.get("tool_choice"), arguments.get("function_call")
    if isinstance(older, dict):
        choice = {"type": "function", "function": older}
    functions = arguments.get("functions") or [tool["function"] for tool in arguments.get("tools") or ()]
    if choice is not None and not isinstance(choice, dict):
        values.choice("tool_choice", choice, ("none", "auto", "required"))
    if choice == "required":
        if len(functions) != 1:
            raise ParameterError(
                "tool_choice", 'tool_choice "required" needs exactly one tool here; else name the one to call'
            )
        choice = {"type": "function", "function": {"name": functions[0]["name"]}}
    if isinstance(choice, dict):
        name = choice["function"]["name"]
        function = next((each for each in functions if each["name"] == name), None)
        if function is None:
            raise ParameterError(
                "tool_choice", f"tool_choice names {values.brief(name)}, which is not in tools"
            )
        schema_grammar(tokens, "tools", function.get("parameters"))
    return choice
