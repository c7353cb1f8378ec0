"""A follower's process. Rank 0 starts it, and writes its job to standard input."""

import os
import pickle
import sys
import threading

import torch

from .group import LOOPBACK, Group, RankLost, dist
from .workers import follow


def exit_with_parent() -> None:
    """The pipe closes when rank 0's process ends, however it ends."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    config, folder, port, rank, device, threads = pickle.load(sys.stdin.buffer)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    store = dist.TCPStore(LOOPBACK, port)
    store.set(f"started {rank}", "")
    try:
        follow(config, folder, Group(store, rank, config.tensor_parallel_size, device, local=True))
    except RankLost:
        sys.exit(1)  # not our fault, so no traceback


if __name__ == "__main__":
    main()
