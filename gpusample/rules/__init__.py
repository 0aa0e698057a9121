"""What each sampler means: its fields, their checks, its operands, and the NumPy that kernels must match."""
