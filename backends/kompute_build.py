"""Builds, caches and installs Kompute (`kp`), which has no wheels. This is `gpusample setup vulkan`."""

from .vulkan.kompute.build import STOCK_VERSION, VERSION, build_wheel, cache_dir, install

__all__ = ["STOCK_VERSION", "VERSION", "build_wheel", "cache_dir", "install"]
