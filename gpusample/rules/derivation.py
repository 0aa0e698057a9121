"""What is worked out from settings is kept with them."""

from collections.abc import Callable
from typing import Any, TypeVar

_Derived = TypeVar("_Derived")


def derived(settings: Any, derive: Callable[[Any], _Derived]) -> _Derived:
    """`derive(settings)`, computed once. It is kept on the settings, so it never outlives them."""
    kept = settings._derived
    if derive not in kept:
        kept[derive] = derive(settings)
    result: _Derived = kept[derive]
    return result
