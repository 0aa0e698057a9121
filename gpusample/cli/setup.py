"""`gpusample setup vulkan`."""

import argparse

from ..backends import kompute_build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("backend", choices=["vulkan"], help="vulkan builds Kompute, which is optional")


def run(args: argparse.Namespace) -> int:
    kompute_build.install()
    return 0
