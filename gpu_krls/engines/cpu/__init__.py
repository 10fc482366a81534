"""The CPU engine: Numba-compiled loops, one model per core at a time."""
