"""Kernels for the CPU: Python loops that Numba compiles for the machine they run on."""
