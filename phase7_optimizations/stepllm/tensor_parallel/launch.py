"""Bringing the ranks together. They meet at a store, which is a small key-value server."""

import os
import pickle
import socket
import sys
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen
from threading import Thread

import torch

from ..common.device import CPU, pick_device
from ..engine_config import EngineConfig
from ..model.model_config import read_config
from .group import LOOPBACK, Group, dist, why_unavailable
from .split import check_split
from .workers import Leader, follow, threads_each


def start_ranks(config: EngineConfig, folder: Path) -> Leader:
    check_split(read_config(folder), config.tensor_parallel_size)
    if reason := why_unavailable():
        raise ValueError(f"tensor_parallel_size must be 1 here: {reason}")
    if "LOCAL_RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        raise ValueError("torchrun is not supported: this engine starts its own ranks")
    size = config.tensor_parallel_size
    devices = [device_of(config, rank) for rank in range(size)]
    # A free port. We open it ourselves, because the store would listen on every interface.
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    group = Group(store, 0, size, devices[0])
    try:
        for rank in range(1, size):
            spawn(group, rank, partial(join_here, config, folder, port, rank, threads_each(size)))
    except BaseException:
        group.stop_children()
        raise
    return Leader(config, folder, group)


def spawn(group: Group, rank: int, job: partial[None]) -> None:
    """A fresh interpreter. Unlike multiprocessing, this never runs the user's script again."""
    command = [sys.executable, "-P", "-c", f"import pickle; pickle.loads({pickle.dumps(job)!r})()"]
    root = Path(__file__).parents[__name__.count(".")]  # whatever this package is called
    search = os.pathsep.join(filter(None, [str(root), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": search}
    child = Popen(command, env=env, stdin=PIPE, start_new_session=True)  # Ctrl-C is not for it
    group.children.append(child)
    Thread(target=watch, args=(group, rank, child), daemon=True).start()


def watch(group: Group, rank: int, child: Popen[bytes]) -> None:
    group.deaths.append(f"rank {rank} (pid {child.pid}) exited with status {child.wait()}")
    group.stop_children()  # the rest are of no use without this one
    group.abort()


def join_here(config: EngineConfig, folder: Path, port: int, rank: int, threads: int) -> None:
    """The job of a process from `start_ranks`."""
    Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    store, device = dist.TCPStore(LOOPBACK, port), device_of(config, rank)
    follow(config, folder, Group(store, rank, config.tensor_parallel_size, device))


def exit_with_parent() -> None:
    """Nothing is written to the pipe, but it closes when rank 0's process ends, however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def device_of(config: EngineConfig, rank: int) -> torch.device:
    """Ranks share the CPU, but each needs a GPU of its own: they count up from `device`."""
    first = pick_device(config.device)
    if first == CPU:
        return CPU
    if (index := first.index + rank) >= torch.cuda.device_count():
        raise ValueError(
            f"tensor_parallel_size={config.tensor_parallel_size} needs cuda:{index}, but PyTorch "
            f"sees {torch.cuda.device_count()} GPUs; device='cpu' runs the ranks on the CPU"
        )
    return pick_device(f"cuda:{index}")
