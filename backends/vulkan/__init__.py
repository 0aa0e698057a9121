"""Vulkan, through Kompute."""
