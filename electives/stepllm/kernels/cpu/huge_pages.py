"""Memory that is quick to stream through.

At each new 4 KiB page the CPU has to translate an address, and its prefetcher starts afresh. NumPy
asks Linux for 2 MiB pages, but only for large arrays, so we cut our arrays out of large ones.
"""

import math

import numpy as np
from numpy.typing import DTypeLike

from .jit import Array

SLAB_BYTES = 2**26  # what is never touched takes no memory
CACHE_LINE = 64


class Arena:
    def __init__(self) -> None:
        self._rest: Array = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An uninitialised array that starts on a cache line."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if len(self._rest) < size + CACHE_LINE:
            self._rest = np.empty(max(SLAB_BYTES, size + CACHE_LINE), np.uint8)
        start = -self._rest.ctypes.data % CACHE_LINE
        array, self._rest = self._rest[start : start + size], self._rest[start + size :]
        return array.view(dtype).reshape(shape)
