"""transformers' `generate`, with gpusample drawing the tokens."""

from .calls import generate
from .patching import patch, unpatch

__all__ = ["generate", "patch", "unpatch"]
