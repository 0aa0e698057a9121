"""`patch`: a model whose own `generate` samples with gpusample."""

from __future__ import annotations

import inspect
import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from transformers import GenerationMixin

from ...backends.base import Device
from ...errors import ParameterError
from ...inputs import values
from ...params import SamplingParams
from .decoder import Decoder, banned_strings_in
from .job import Options, checked_graph
from .kept_graphs import forget_graphs
from .methods import other_method, set_in
from .translation import translate

_LOG = logging.getLogger("gpusample")
_AFTER_INPUTS = list(inspect.signature(GenerationMixin.generate).parameters)[2:]
_Model = TypeVar("_Model")


def _checked_extra(name: str, extra: object) -> SamplingParams | None:
    if not isinstance(extra, SamplingParams | None):
        raise values.refusal(name, "a SamplingParams", extra)
    return extra


def _refuse_graph(options: Options, reason: str) -> None:
    if options.graph:
        raise ParameterError("graph", f"graph=True cannot be honoured: {reason}")


@dataclass(eq=False)
class _Patched:
    """Stands in for `model.generate`. Unlike a closure, it follows its model into a copy."""

    model: Any
    replaced: Any  # a `generate` that was set on the model itself
    extra: SamplingParams | None
    options: Options

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or self._of_the_class()

    def _of_the_class(self) -> Any:
        own = getattr(type(self.model), "generate", None)
        # A wrapper, such as torch.compile's, finds its model's attributes on demand.
        return own.__get__(self.model) if own else self.model.__getattr__("generate")

    def __call__(self, *arguments: Any, gpusample: Any = None, graph: Any = None, **kwargs: Any) -> Any:
        own = _checked_extra("gpusample", gpusample)
        extra = own or self.extra
        options = self.options if graph is None else replace(self.options, graph=checked_graph(graph))
        named = dict(zip(_AFTER_INPUTS, arguments[1:], strict=False)) | kwargs
        settings = set_in(self.model.generation_config) | set_in(named.get("generation_config")) | named
        if settings.get("is_assistant"):  # its drafts are only guesses
            _refuse_graph(options, "an assistant drafts in transformers' own loop")
            return self.__wrapped__(*arguments, **kwargs)
        if other := other_method(settings):
            draws_nothing = other.name == "num_beams" and not settings.get("do_sample")
            if own or banned_strings_in(settings) or (extra and not draws_nothing):
                raise other
            _refuse_graph(options, str(other))
            _LOG.info("generate runs as transformers' own, because of %s", other.name)
            kwargs.pop("banned_strings", None)
            return self.__wrapped__(*arguments, **kwargs)
        reading = partial(translate, extra, list(named.get("logits_processor") or ()))
        return Decoder(options, settings, reading).call(self.__wrapped__, next(iter(arguments), None), named)


def patch(
    model: _Model,
    *,
    extra: SamplingParams | None = None,
    backend: str | Device | None = None,
    graph: bool | None = None,
) -> _Model:
    """From now on `model.generate` samples with gpusample, whoever calls it. Returns the model.

    `extra` has the settings for which transformers has no argument. A call may pass its own as `gpusample=`.
    """
    if not (hasattr(model, "generate") and getattr(model, "generation_config", None)):
        raise values.refusal("model", "a transformers model that can generate", type(model).__name__)
    options, current = Options.checked(backend, "auto", None, graph), vars(model).get("generate")
    replaced = current.replaced if isinstance(current, _Patched) else current
    vars(model)["generate"] = _Patched(model, replaced, _checked_extra("extra", extra), options)
    return model


def unpatch(model: Any) -> None:
    """Gives the model its own `generate` back, and frees the graphs that were kept for it."""
    forget_graphs(model)
    if isinstance(current := vars(model).get("generate"), _Patched):
        del vars(model)["generate"]
        if current.replaced:
            vars(model)["generate"] = current.replaced


def unpatched_generate(model: Any) -> Any:
    return model.generate.__wrapped__ if isinstance(model.generate, _Patched) else model.generate
