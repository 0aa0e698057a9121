"""Parameters that release 0.1.0 pickled name this module."""

from .inputs.values import LogitBias

__all__ = ["LogitBias"]
