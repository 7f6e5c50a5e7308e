"""The CPU backend. Only `kernels` imports Numba, and only when the cache lacks some code."""
