"""The three ways in which programs order their samplers, and which of those orders gpusample can follow."""

import re
from collections.abc import Iterable, Sequence

from ..inputs import values
from ..rules.filters import FILTERS
from .keys import PENALTIES, plain
from .request import Request
from .topics import dry_is_on

# A step is a filter's name, or the field that turns on a rule of the scores or the draw.
_DRY = "dry_multiplier"
LLAMA_CPP = ("top_n_sigma", "top_k", "typical_p", "top_p", "min_p", "xtc", "temperature")
WEBUI = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", _DRY, "temperature", "top_n_sigma"),
    *("top_k", "top_p", "typical_p", "epsilon_cutoff", "eta_cutoff", "min_p"),
    *("adaptive_target", "mirostat_tau", "xtc"),
)
DRAWS = ("adaptive_target", "mirostat_tau")
_KOBOLD = (
    ("top_k",),
    (),  # top-a
    ("top_p", "min_p"),
    (),  # tail-free
    ("typical_p",),
    ("temperature", "top_n_sigma"),
    PENALTIES,
)
KOBOLD_NUMBERS = (6, 0, 1, 3, 4, 2, 5)

# Each of llama.cpp's samplers by its letter: its names, and its steps.
_SAMPLERS = {
    "e": ("penalties", PENALTIES),
    "d": ("dry", (_DRY,)),
    "s": ("top_n_sigma", ("top_n_sigma",)),
    "k": ("top_k", ("top_k",)),
    "y": ("typ_p typical_p typical typ", ("typical_p",)),
    "p": ("top_p nucleus", ("top_p",)),
    "m": ("min_p", ("min_p",)),
    "x": ("xtc", ("xtc",)),
    "t": ("temperature temp", ("temperature",)),
    "i": ("infill", ("infill",)),
    "a": ("adaptive_p", ("adaptive_target",)),
}
_LETTERS = {plain(name): letter for letter, (names, _) in _SAMPLERS.items() for name in names.split()}
SWITCHABLE = (*PENALTIES, _DRY, *LLAMA_CPP, "adaptive_target")
_PRIORITIES = {plain(step): step for step in WEBUI} | {
    "dry": _DRY,
    "mirostat": "mirostat_tau",
    "adaptivep": "adaptive_target",
}


def fields_of(steps: Iterable[str]) -> list[str]:
    """The fields that turn these steps on."""
    others = {"temperature": ("temperature", "dynatemp_range"), "xtc": ("xtc_probability",)}
    return [field for step in steps for field in others.get(step, (step,))]


def active(request: Request, steps: Iterable[str]) -> list[str]:
    def is_on(step: str) -> bool:
        if step == _DRY:
            return dry_is_on(request)
        if step in PENALTIES and request["penalty_window"] == 0:
            return False
        return any(map(request.is_set, fields_of([step])))

    return [step for step in steps if is_on(step)]


def _names(name: str, value: object) -> list[str]:
    names = re.split(r"[;,\n]", value) if isinstance(value, str) else values.items(name, value, "names")
    if not all(isinstance(each, str) for each in names):
        raise values.refusal(name, "a list of sampler names", value)
    return [plain(each) for each in names]


def from_samplers(request: Request) -> list[str]:
    """llama.cpp's names, or a string of their letters. It passes over those that it does not know."""
    value = request.settings["samplers"]
    names = _names("samplers", value.replace(" ", ";") if isinstance(value, str) else value)
    letters = [_LETTERS[name] for name in names if name in _LETTERS]
    # "temp" and "typ" are names too, but alone they are read as letters, as the server reads them.
    if isinstance(value, str) and (not letters or set(value) <= set(_SAMPLERS)):
        letters = [letter for letter in value if letter in _SAMPLERS]
    if "i" in letters:
        raise request.refuse("samplers", "the infill sampler")
    return [step for letter in letters for step in _SAMPLERS[letter][1]]


def from_priority(request: Request) -> list[str]:
    """text-generation-webui's names. What they leave out runs first."""
    name = "sampler_priority"
    names = _names(name, request.settings[name]) if request.is_on(name) else []
    dynamic = request.is_set("dynatemp_range") and "dynamictemperature" in names
    known = _PRIORITIES | {"dynamictemperature": "temperature"} if dynamic else _PRIORITIES
    listed = [known[each] for each in names if each in known and not (dynamic and each == "temperature")]
    steps = [*(step for step in WEBUI if step not in listed), *dict.fromkeys(listed)]
    if request.flag("temperature_last"):
        steps.append(steps.pop(steps.index("temperature")))
    return steps


def from_numbers(numbers: object = KOBOLD_NUMBERS) -> list[str]:
    """Kobold's."""
    name = "sampler_order"
    checked = (values.integer(name, each, 0, 6) for each in values.items(name, numbers, "numbers"))
    return [step for number in checked for step in _KOBOLD[number]]


def follow(request: Request, name: str, steps: Sequence[str]) -> tuple[str, ...]:
    """The `order` for these steps. gpusample runs the repetition penalty first, and the filters last."""
    on = [step for step in active(request, steps) if step not in DRAWS]
    filters = [step for step in on if step in FILTERS]
    if len(set(on)) < len(on):
        raise request.refuse(name, "a sampler to run twice")
    if on[len(on) - len(filters) :] != filters:
        raise request.refuse(name, "penalties or DRY after a filter or the temperature")
    # The others commute with each other, but not with the one that divides.
    if "repetition_penalty" in on[1:]:
        raise request.refuse(name, "DRY or another penalty before the repetition penalty")
    return tuple(dict.fromkeys(step for step in steps if step in FILTERS))  # an idle one may be there twice


def read_samplers(request: Request, default: tuple[str, ...]) -> tuple[str, ...]:
    """Switches off what llama.cpp's `samplers` leaves out, and returns the order."""
    if "samplers" not in request.settings:
        return default
    steps = from_samplers(request)
    left_out = fields_of(step for step in SWITCHABLE if step not in steps)
    request.switch_off(left_out, "samplers leaves it out")
    return follow(request, "samplers", steps)
