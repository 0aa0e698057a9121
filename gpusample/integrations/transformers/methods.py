"""The settings with which transformers leaves the loops that gpusample has."""

from __future__ import annotations

from typing import Any

from ...errors import ParameterError

# What each setting asks for, and the value that switches it off.
_OTHER_METHODS: dict[str, tuple[str, object]] = {
    "num_beams": ("beam search", 1),
    "constraints": ("constrained beam search", None),
    "force_words_ids": ("constrained beam search", None),
    "assistant_early_exit": ("drafts from the model's first layers", None),
    "use_mtp": ("drafts from the model's own heads", False),
    "assistant_ensemble_weight": ("a mix with the assistant's distribution", None),
    "penalty_alpha": ("contrastive search", 0),
    "dola_layers": ("DoLa decoding", None),
    "custom_generate": ("another decoding loop", None),
    "token_healing": ("token healing", False),
}


def set_in(config: Any) -> dict[str, Any]:
    """The settings of a `GenerationConfig` that are not transformers' defaults."""
    if config is None:
        return {}
    blank = vars(type(config)()) | {"banned_strings": None}
    return {
        name: value
        for name, value in vars(config).items()
        if name in blank and value != blank[name] and not name.startswith(("_", "transformers_version"))
    }


def refusal(name: str, what: str, off: object) -> ParameterError:
    return ParameterError(name, f"{name} asks for {what}, which gpusample cannot honour; pass {name}={off}")


def other_method(settings: dict[str, Any]) -> ParameterError | None:
    """The refusal of the first such setting, if there is one."""
    for name, (what, off) in _OTHER_METHODS.items():
        value = settings.get(name)
        if value is not None and (off is None or value != off):
            return refusal(name, what, off)
    if settings.get("cache_implementation") == "paged":
        return refusal("cache_implementation", "the paged cache's own loop", None)
    return None
