"""The followers that rank 0 starts on its own machine, and must never leave behind."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from .group import Group, RankLost


class Processes:
    """Empty under torchrun, which starts and stops the ranks itself."""

    def __init__(self) -> None:
        self.children: list[subprocess.Popen[bytes]] = []
        self.deaths: list[str] = []
        self.died = threading.Event()
        self.on_death: Callable[[], None] = lambda: None

    def start(self, rank: int, job: Any) -> None:
        """A fresh interpreter. Unlike multiprocessing, this never runs the user's script again."""
        root = Path(__file__).parents[__name__.count(".")]  # whatever this package is called
        search = filter(None, [str(root), os.environ.get("PYTHONPATH")])
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", str(__package__)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(search)},
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for rank 0 alone
        )
        self.children.append(child)
        threading.Thread(target=self._watch, args=(rank, child), daemon=True).start()
        assert child.stdin is not None
        with suppress(BrokenPipeError):  # the watcher reports that
            child.stdin.write(pickle.dumps(job))

    def wait_for(self, store: Any, keys: list[str]) -> None:
        while not store.check(keys):
            self.check()
            time.sleep(0.02)

    def check(self) -> None:
        if self.deaths:
            raise RankLost(f"a tensor-parallel worker is gone: {self.deaths[0]}")

    def cause(self, group: Group) -> str:
        """Why contact was lost: a follower's last words, or else how it ended."""
        with suppress(RuntimeError):  # the store may have gone too
            if group.store.check(["error"]):
                return str(group.store.get("error"), "utf-8")
        return self.deaths[0] if self.children and self.died.wait(2) else "a rank does not answer"

    def stop(self) -> None:
        for child in self.children:
            child.kill()  # it holds nothing that needs saving
            child.wait()
            assert child.stdin is not None
            child.stdin.close()

    @contextmanager
    def sharing_threads(self) -> Iterator[None]:
        """Ranks that compete for a core would keep each other waiting in every all-reduce."""
        threads = torch.get_num_threads()
        torch.set_num_threads(threads_each(len(self.children) + 1))
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def _watch(self, rank: int, child: subprocess.Popen[bytes]) -> None:
        """The rest are of no use without this one."""
        self.deaths.append(f"rank {rank} (pid {child.pid}) exited with status {child.wait()}")
        self.died.set()
        for other in self.children:
            other.kill()
        self.on_death()


def threads_each(ranks: int) -> int:
    return max(1, torch.get_num_threads() // ranks)
