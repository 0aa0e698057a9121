"""What a draw means, in NumPy. The kernels must match it bit for bit."""
