"""The runtime that calls Vulkan itself, and so needs nothing built."""
