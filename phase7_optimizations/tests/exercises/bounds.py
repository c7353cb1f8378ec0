"""Kernels check no bounds, so a slip in one may do harm only now and then. Here it always fails."""

from unittest.mock import patch

import numpy as np
import torch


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
