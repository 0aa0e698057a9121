"""CUDA, through CuPy."""
