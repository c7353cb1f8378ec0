"""How ranks talk: by collectives, which all of them must call, and in the same order.

Gloo carries what is on the host and NCCL what is on a GPU. These are objects of our own, not
torch.distributed's one global group, so that a process can hold several engines.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from subprocess import Popen
from typing import Any

import torch
from torch import Tensor

from ..model.batch import indices

dist: Any = torch.distributed  # what it offers depends on how PyTorch was built

LOOPBACK = "127.0.0.1"
PATIENCE = timedelta(minutes=30)  # for a rank that is slow; one that dies is noticed at once
FOREVER = timedelta(days=3650)  # for the next message, since an engine may stand idle


def why_unavailable(platform: str = sys.platform) -> str | None:
    if platform == "win32":
        return "on Windows, PyTorch lacks parts that the ranks need to meet. WSL has them"
    if not (dist.is_available() and dist.is_gloo_available()):
        return "this PyTorch was built without torch.distributed and gloo"
    return None


class RankLost(RuntimeError):
    """A rank has raised or died, and the others cannot go on without it."""


class Group:
    def __init__(self, store: Any, rank: int, size: int, device: torch.device, local: bool) -> None:
        self.store, self.rank, self.size, self.device, self.local = store, rank, size, device, local
        self.gloo: Any = None
        self.nccl: Any = None
        self.children: list[Popen[bytes]] = []  # the ranks that this one started
        self.deaths: list[str] = []  # how they ended, earliest first
        self.all_reduce_calls = self.all_reduce_bytes = 0

    def connect(self) -> None:
        """Find the other ranks, who leave their addresses in the store."""
        store, rank, size = self.store, self.rank, self.size
        if self.local:
            store.set(f"started {rank}", "")
            while not store.check([f"started {other}" for other in range(size)]):
                self.check()
                time.sleep(0.02)
            options = dist.ProcessGroupGloo._Options()
            options._devices = [dist.ProcessGroupGloo.create_device(hostname=LOOPBACK)]
            options._timeout = timedelta(seconds=10)  # to connect: all are known to be running
            self.gloo = dist.ProcessGroupGloo(store, rank, size, options)
            self.gloo._set_default_timeout(PATIENCE)
        else:
            self.gloo = dist.ProcessGroupGloo(store, rank, size, PATIENCE)
        if self.device.type == "cuda":
            options = dist.ProcessGroupNCCL.Options()
            options._timeout = PATIENCE
            self.nccl = dist.ProcessGroupNCCL(dist.PrefixStore("nccl", store), rank, size, options)

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's x, which may be overwritten."""
        x = x.contiguous()
        self.all_reduce_calls += 1
        self.all_reduce_bytes += x.nbytes
        self._complete(self._carrier(x).allreduce, [x])
        return x

    def all_gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's x, in the order of the ranks."""
        pieces = [x.new_empty(x.shape) for _ in range(self.size)]
        if x.numel():
            self._complete(self._carrier(x).allgather, [pieces], [x.contiguous()])
        return pieces

    def all_gather_int(self, number: int) -> list[int]:
        return [int(piece) for piece in self.all_gather(indices([number]))]

    def send(self, message: Any) -> None:
        """From rank 0 to all others. As JSON, so that nothing from the network is unpickled."""
        data = torch.frombuffer(bytearray(json.dumps(message), "utf-8"), dtype=torch.uint8)
        self._complete(self.gloo.broadcast, indices([len(data)]), 0)
        self._complete(self.gloo.broadcast, data, 0)

    def receive(self) -> Any:
        length = indices([0])
        self._complete(self.gloo.broadcast, length, 0, FOREVER)
        data = bytearray(int(length))
        self._complete(self.gloo.broadcast, torch.frombuffer(data, dtype=torch.uint8), 0)
        return json.loads(data)

    def check(self) -> None:
        if self.deaths:
            raise RankLost(self._why_lost())

    def stop_children(self) -> None:
        for child in self.children:
            with child:  # closes its pipe, and waits for it
                child.kill()  # it holds nothing that needs saving

    def abort(self) -> None:
        """Gloo notices a broken connection. A GPU waits for a dead rank until told not to."""
        if self.nccl is not None:
            self.nccl.abort()

    def close(self) -> None:
        self.abort()
        self.store = self.gloo = self.nccl = None

    def _carrier(self, x: Tensor) -> Any:
        return self.gloo if x.is_cpu else self.nccl

    def _complete(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            collective(*arguments).wait()
        except RuntimeError as error:
            raise RankLost(self._why_lost()) from error

    def _why_lost(self) -> str:
        """A rank's last words, or else how it ended."""
        with suppress(RuntimeError):  # the store may have gone too
            if self.store.check(["error"]):
                return str(self.store.get("error"), "utf-8")
        if self.children and not self.deaths:
            time.sleep(2)  # a connection breaks a moment before its process has ended
        return self.deaths[0] if self.deaths else "a rank does not answer"
