"""`gpusample serve`. The server's libraries are an extra, so they are imported only when it runs."""

import argparse
import contextlib
import difflib
import importlib.util
import ipaddress
import json
import socket
import sys
from pathlib import Path
from typing import Any

from ..engine.dispatch import get_device
from ..engine.runtime import PLANS
from ..errors import GpuSampleError, ParameterError
from ..inputs import values

__all__ = ["add_arguments", "run"]

_MODULES = ("llama_cpp", "fastapi", "pydantic_settings", "sse_starlette", "starlette_context", "uvicorn")
# By itself the server logs hundreds of lines, and lets a second client cut the first one's stream short.
_DEFAULTS: dict[str, Any] = {"verbose": False, "interrupt_requests": False}
_OWN_ARGUMENTS = {"model": "MODEL.gguf", "host": "--host", "port": "--port", "api_key": "--api-key"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.gguf")
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s, this machine only")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    parser.add_argument(
        "--api-key", metavar="KEY", help="what clients must send (default: $API_KEY, else none)"
    )
    parser.add_argument("--backend", help="where tokens are drawn: cuda, vulkan or cpu (default: the best)")
    parser.add_argument("--plan", choices=PLANS, default="auto", help="changes only the time")
    parser.add_argument(
        "--banned-strings",
        nargs="+",
        action="extend",
        default=[],
        metavar="TEXT",
        help="no reply holds one, in any letter case",
    )
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a setting of llama-cpp-python's server, such as n_ctx=8192 or n_gpu_layers=-1; may be repeated",
    )


def _setting(fields: dict[str, Any], text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    name = name.replace("-", "_")
    if not equals:
        raise values.refusal("--set", "NAME=VALUE", text)
    if name in _OWN_ARGUMENTS:
        raise ParameterError(name, f"--set cannot set {name}; give {_OWN_ARGUMENTS[name]}")
    if name not in fields:
        hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, fields, 1))
        raise ParameterError(name, f"llama-cpp-python's server has no setting {name!r}{hint}")
    if fields[name].annotation not in (str, str | None):
        with contextlib.suppress(ValueError):
            return name, json.loads(value)
    return name, value


def _settings(args: argparse.Namespace) -> Any:
    import pydantic
    from llama_cpp.server.settings import Settings

    given = dict(_setting(Settings.model_fields, text) for text in args.set)
    given |= {name: getattr(args, name) for name in _OWN_ARGUMENTS if getattr(args, name) is not None}
    try:
        settings = Settings(**_DEFAULTS | given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = name if name in given else f"the environment's {name.upper()}"
        raise ParameterError(name, f"{source} is not valid: {first['msg']}") from None
    if settings.api_key == "":
        raise ParameterError("api_key", "the API key is empty")
    return settings


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        raise GpuSampleError(f"cannot listen on {host} port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # else a token may wait for the next
    return listener


def _load(settings: Any, backend: str, plan: str, banned_strings: list[str]) -> Any:
    import uvicorn

    from ..integrations.llama_cpp.server import create_app

    try:
        app = create_app(settings, backend, plan, banned_strings)
    except GpuSampleError:
        raise
    except Exception as error:  # llama.cpp, the hub and the chat formats each have their own kinds
        cause = str(error).strip().partition("\n")[0]
        raise GpuSampleError(
            f"cannot load {settings.model}: {cause} (--set verbose=true says more)"
        ) from error
    keys = {"ssl_keyfile": settings.ssl_keyfile, "ssl_certfile": settings.ssl_certfile}
    return uvicorn.Server(uvicorn.Config(app, log_level="info" if settings.verbose else "warning", **keys))


def run(args: argparse.Namespace) -> int:
    values.integer("--port", args.port, 0, 65535)
    if not args.host:  # as from an unset variable; a socket would take it for every address
        raise values.refusal("--host", "a name or an address", args.host)
    if not all(map(importlib.util.find_spec, _MODULES)):
        raise GpuSampleError("serve needs llama-cpp-python and its server: install gpusample's serve extra")
    settings = _settings(args)
    if settings.hf_model_repo_id is None:
        _check_file(args.model)
    device = get_device(args.backend)
    with _listen(args.host, args.port) as listener:  # before the model, which may take minutes to load
        address, port = listener.getsockname()[:2]
        if settings.api_key is None and not ipaddress.ip_address(address).is_loopback:
            print(
                f"gpusample: warning: anyone who can reach {address} can use this server; set --api-key",
                file=sys.stderr,
            )
        server = _load(settings, device.label, args.plan, args.banned_strings)
        scheme = "https" if settings.ssl_certfile else "http"
        host = f"[{address}]" if ":" in address else address
        url = f"{scheme}://{host}:{port}/v1"
        print(f"Serving {args.model} at {url}, sampling on {device.label} ({device.name})", file=sys.stderr)
        server.run([listener])
    return 0


def _check_file(path: str) -> None:
    try:
        with Path(path).open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ParameterError("model", f"cannot read {path}: {error.strerror}") from None
    if magic != b"GGUF":
        raise ParameterError("model", f"{path} is not a GGUF file")
