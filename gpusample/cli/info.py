"""`gpusample info`."""

import argparse
import platform

from .. import __version__
from ..backends.base import DeviceInfo
from ..engine.dispatch import devices, get_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def describe(info: DeviceInfo) -> str:
    if info.available:
        runtime = f"; {info.runtime} runtime" if info.runtime else ""
        return f"{info.label:9} {info.name} ({info.kind}; {info.driver}{runtime})"
    if info.name:
        return f"{info.label:9} {info.name} is unavailable: {info.reason}"
    return f"{info.backend:9} unavailable: {info.reason}"


def run(args: argparse.Namespace) -> int:
    print(f"gpusample {__version__}, Python {platform.python_version()}, {platform.system()}\n")
    for info in devices():
        print(describe(info))
    print(f"\nThe default is {get_device().label}. GPUSAMPLE_BACKEND or --backend picks another.")
    return 0
