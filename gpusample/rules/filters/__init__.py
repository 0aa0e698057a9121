"""The filters. Each is a module here with a `FILTER`, and a template of that name in templates/filters/."""

import importlib
import pkgutil

from ..stages import Filter

MODULES = {
    found.name: importlib.import_module(f"{__name__}.{found.name}")
    for found in pkgutil.iter_modules(__path__)
}
# In their default order.
FILTERS: dict[str, Filter] = {
    name: MODULES[name].FILTER for name in sorted(MODULES, key=lambda name: MODULES[name].FILTER.place)
}
