"""How the kernels are compiled, and kept on disk so that only the first run waits."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch
from numba.core import event
from numpy.typing import NDArray

Array = NDArray[Any]
F = TypeVar("F", bound=Callable[..., Any])

# Sums may be reordered, which SIMD needs. Infinities still count, which masks need.
OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy", "nogil": True}

# Numba notices when a kernel's own file changes, but not a file that it calls into, nor that this
# package was imported under another name. So both go into the name of the cache entry.
SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
VERSION = hashlib.sha256(__name__.encode() + SOURCES).hexdigest()[:8]


def kernel(function: F, parallel: bool = False) -> F:
    """A function that Python can call."""
    function.__qualname__ += f"_{VERSION}"
    return cast(F, numba.njit(function, cache=True, parallel=parallel, **OPTIONS))


def parallel_kernel(function: F) -> F:
    """A kernel that shares the turns of its `prange` loop among the threads."""
    return kernel(function, parallel=True)


def inner(function: F) -> F:
    """A part of a kernel. It cannot allocate, and in return its array views cost nothing."""
    return cast(F, numba.njit(function, _nrt=False, forceinline=True, **OPTIONS))


def use_torch_threads() -> int:
    """Let `torch.set_num_threads` govern the kernels too. Return how many threads they get."""
    wanted = torch.get_num_threads()
    threads = min(wanted, int(numba.config.NUMBA_NUM_THREADS))
    if numba.get_num_threads() != threads:
        numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # they share OpenMP, which Numba resets when it starts
        torch.set_num_threads(wanted)
    return threads


class CompileNotice(event.Listener):  # type: ignore[misc]
    said = False

    def on_start(self, _: object) -> None:
        if not self.said:
            self.said = True
            print("Compiling the CPU kernels. Later runs load them from disk.", file=sys.stderr)

    def on_end(self, _: object) -> None:
        pass


@contextmanager
def explain_the_wait() -> Iterator[None]:
    with event.install_listener("numba:compile", CompileNotice()):
        yield
