"""Native code. Control flow is plain Numba; vector code is staged (see `staging`).

Each kernel comes from a factory: a function of a few compile-time choices, such as a tensor type,
that returns a Python function of 64-bit integers. Numba compiles one whose parameters are `int`;
one whose parameters are `Value` is staged throughout. Shapes and addresses arrive at run time, and
nothing here checks a bound, allocates or raises.
"""

from collections.abc import Callable

Kernel = Callable[..., None]
