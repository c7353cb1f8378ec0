"""PyTorch's threads do not survive `fork`. A child that uses them would wait for ever."""

import os
from functools import cache

import torch


@cache
def owner_of_the_threads() -> int:
    """The first process to ask. A forked child inherits the answer, and a spawned one does not."""
    return os.getpid()


def refuse_forked_process() -> None:
    if torch.get_num_threads() > 1 and owner_of_the_threads() != os.getpid():
        raise RuntimeError(
            "this process was forked from one that had used an LLM, so PyTorch would hang here: "
            'start it with multiprocessing.get_context("spawn")'
        )
