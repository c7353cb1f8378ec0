"""Measuring in a process of its own, where no earlier measurement has left threads or memory."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")


def thread_settings(threads: int) -> dict[str, str]:
    libraries = "OMP", "MKL", "OPENBLAS", "NUMBA"
    return {f"{library}_NUM_THREADS": str(threads) for library in libraries}


def in_fresh_process(threads: int, function: Callable[..., T], *args: Any) -> T:
    with (
        mock.patch.dict(os.environ, thread_settings(threads)),  # libraries read these at import
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(function, *args).result()
