"""Kernels check no bounds, so a slip in one may do harm only now and then. Here it always fails."""

from types import FunctionType
from unittest.mock import patch

import numba
import numpy as np
import torch


def checked(kernel, **replacements):
    """A copy of a Numba function that raises IndexError, and may see other global names."""
    if not hasattr(kernel, "py_func"):  # with NUMBA_DISABLE_JIT=1, Python does the checking
        return kernel
    plain = kernel.py_func
    copy = FunctionType(plain.__code__, plain.__globals__ | replacements, None, plain.__defaults__)
    return numba.jit(copy, **kernel.targetoptions | {"boundscheck": True})


def launch(kernel, grid, *args):
    """Run a Triton kernel. Under the interpreter, it may touch only the tensors it is given."""
    from triton.runtime.interpreter import InterpreterBuilder

    spans = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in args if torch.is_tensor(t)]

    def guard(name, mask_position):
        access = getattr(InterpreterBuilder, name)

        def guarded(builder, pointers, *rest, **options):
            addresses, mask = np.broadcast_arrays(pointers.data, rest[mask_position].data)
            inside = np.any([(low <= addresses) & (addresses < high) for low, high in spans], 0)
            assert (inside | (mask == 0)).all(), "a load or store lies outside the tensors"
            return access(builder, pointers, *rest, **options)

        return patch.object(InterpreterBuilder, name, guarded)

    with guard("create_masked_load", 0), guard("create_masked_store", 1):
        kernel[grid](*args)
