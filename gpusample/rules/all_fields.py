"""A dataclass with every rule's fields. Type checkers read the generated stub beside this file."""

from dataclasses import make_dataclass

from .declared import CHECKS_ACROSS_FIELDS, FIELDS


def _check(self: object) -> None:
    for name, _, default, check in FIELDS.values():
        value = getattr(self, name)
        if value is not default:
            object.__setattr__(self, name, check(name, value))
    for check_across in CHECKS_ACROSS_FIELDS:
        check_across(self)


AllFields = make_dataclass(
    "AllFields",
    [(name, kind, default) for name, kind, default, _ in FIELDS.values()],
    namespace={"__post_init__": _check, "__module__": __name__},
    frozen=True,
    kw_only=True,
    repr=False,
)
