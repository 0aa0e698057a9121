"""Vulkan's C functions and structures, as PyPI's `vulkan` package declares them."""

import ctypes
import importlib.util
import os
import re
import sys
from functools import cache, cached_property, partial
from importlib.machinery import PathFinder
from operator import is_
from pathlib import Path
from typing import Any

from ...errors import BackendUnavailableError


def loader_places(platform: str) -> list[str]:
    if platform != "darwin":
        return ["vulkan-1.dll" if platform == "win32" else "libvulkan.so.1"]
    sdk = os.environ.get("VULKAN_SDK")
    folders = ["", *([f"{sdk}/lib/"] if sdk else []), "/usr/local/lib/", "/opt/homebrew/lib/"]
    return [f"{folder}libvulkan.1.dylib" for folder in folders]


@cache
def _type_constant(structure: str) -> str:
    return "STRUCTURE_TYPE_" + re.sub(r"(?<=[a-z0-9])(?=[A-Z0-9])", "_", structure).upper()


class Binding:
    """Loads at first use. Names lack their prefix: `vk.NOT_READY`, `vk.call("QueueSubmit", ...)`.

    Every call releases the GIL. One that fails raises RuntimeError, as in Kompute.
    """

    @cached_property
    def ffi(self) -> Any:
        """The declarations alone. Importing the package fails on macOS, or beside a user's vulkan.py."""
        spec = PathFinder.find_spec("_vulkancache", [str(Path(folder, "vulkan")) for folder in sys.path])
        try:
            if spec is None or spec.loader is None:
                raise ImportError("it is not installed")
            declarations = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(declarations)
            return declarations.ffi
        except ImportError as error:
            raise BackendUnavailableError(
                f'The `vulkan` package cannot be loaded ({error}); run `pip install "gpusample[vulkan]"`'
            ) from error

    @cached_property
    def lib(self) -> Any:
        """Opened by ctypes, since cffi would unload it at exit, under a driver's running threads."""
        failures = []
        for place in loader_places(sys.platform):
            try:
                return self.ffi.dlopen(self.ffi.cast("void *", ctypes.CDLL(place)._handle))
            except OSError as error:
                failures.append(error)
        raise BackendUnavailableError(
            f"The Vulkan loader is missing ({failures[0]}). On Debian or Ubuntu, `apt install libvulkan1`; "
            "on macOS, `brew install vulkan-loader molten-vk`; on Windows it comes with the GPU's driver."
        )

    def __getattr__(self, constant: str) -> int:
        if not constant.isupper():
            raise AttributeError(constant)
        value: int = getattr(self.lib, f"VK_{constant}")
        setattr(self, constant, value)  # the next use does not come here
        return value

    def function(self, name: str) -> Any:
        return getattr(self.lib, f"vk{name}")

    def call(self, name: str, *arguments: Any) -> None:
        self.check(self.function(name)(*arguments) or 0, f"vk{name}")

    def check(self, result: int, action: str) -> None:
        if result < 0:
            raise RuntimeError(f"{action} failed: {self.ffi.string(self.ffi.cast('VkResult', result))}")

    def get(self, name: str, result_type: str, *arguments: Any) -> Any:
        """What a function writes through its last argument."""
        result = self.ffi.new(f"{result_type} *")
        self.call(name, *arguments, result)
        return result[0]

    def get_all(self, name: str, element_type: str, *arguments: Any) -> Any:
        """Vulkan's two calls: one for the count, one for the elements."""
        count = self.ffi.new("uint32_t *")
        self.call(name, *arguments, count, self.ffi.NULL)
        elements = self.array(element_type, count[0])
        self.call(name, *arguments, count, elements)
        return self.ffi.new(f"{element_type}[]", list(elements[0 : count[0]]))

    def array(self, element_type: str, elements: Any) -> Any:
        """A pointer to these elements, or to so many zeros."""
        made = self.ffi.new(f"{element_type}[]", elements)
        return self._keeping(made + 0, (made, elements))

    def strings(self, texts: list[str]) -> Any:
        return self.array("char *", [self.array("char", text.encode()) for text in texts])

    def struct(self, name: str, /, **fields: Any) -> Any:
        """A pointer to a new structure. Fields that are not given are zero, but for `sType`."""
        if "sType" not in fields and self.ffi.typeof(f"Vk{name}").fields[0][0] == "sType":
            fields["sType"] = getattr(self, _type_constant(name))
        return self._keeping(self.ffi.new(f"Vk{name} *", fields), fields)

    def address(self, pointer: Any) -> int:
        return int(self.ffi.cast("uintptr_t", pointer))

    def text(self, characters: Any) -> str:
        return str(self.ffi.string(characters), errors="replace")

    def _keeping(self, pointer: Any, targets: Any) -> Any:
        """cffi frees what only C points to. A destructor that does nothing holds on to it."""
        return self.ffi.gc(pointer, partial(is_, targets))


vk = Binding()
