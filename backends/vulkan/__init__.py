"""Vulkan, through Kompute or directly."""
