"""The CPU backend's shortcuts. They look closely at few tokens, and give the reference's bits."""

from .. import reference
from ..row import Row
from ..survivors import Survivors
from .race import winners

__all__ = ["survivors_of", "winners"]


def survivors_of(row: Row, token_only: bool = False) -> Survivors:
    """The reference's. With `token_only`, some that cannot win the plain draw may be missing."""
    return reference.survivors_of(row)
