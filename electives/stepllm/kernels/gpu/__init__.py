"""Kernels for the GPU, in Triton: each is a program for one tile, and many copies run at once."""
