"""What runs a graph: the NumPy reference, and the CPU backend."""
