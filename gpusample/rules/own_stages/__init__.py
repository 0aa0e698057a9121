"""Users' own stages: a function is traced into a program, which the reference and the kernels run as data."""
