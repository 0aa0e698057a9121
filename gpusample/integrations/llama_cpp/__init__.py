"""llama-cpp-python's `Llama`, with gpusample drawing the tokens."""

from .model import Llama

__all__ = ["Llama"]
