"""An engine in a process of its own, with limits on time and memory. This is no sandbox."""

import multiprocessing
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from . import Foul, child


class Contestant:
    def __init__(
        self, folder: Path, seconds: float = 600, memory_mib: int = 4096, quiet: bool = True
    ) -> None:
        """`folder` holds `stepllm/`. `seconds` is for all of its replies together."""
        self.seconds, self.waited, self.memory_mib = seconds, 0.0, memory_mib
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=child.main, args=(folder.resolve(), theirs, quiet))
        self.process.start()
        theirs.close()

    def call(self, name: str, *arguments: Any, forward: Callable[..., None] | None = None) -> Any:
        """Call a method of `child.Agent`. On the way it may ask for forward calls."""
        self.send((name, arguments))
        while (reply := self.receive())[0] != "done":
            if forward is None or reply[0] != "forward":
                raise Foul("the engine called the referee's model outside `step`")
            forward(*reply[1])
        return reply[1]

    def send(self, message: Any) -> None:
        with suppress(OSError):  # if the process has ended, `receive` says so
            self.pipe.send(message)

    def receive(self) -> tuple[str, Any]:
        before, started = self.waited, time.monotonic()
        try:
            while True:
                ready = self.pipe.poll(0.1)
                self.waited = before + time.monotonic() - started
                if self.waited > self.seconds:
                    raise Foul(f"stopped at the time limit of {self.seconds:g} s")
                if ready:
                    break
                self.check_process()
            kind, value = self.pipe.recv()
        except (EOFError, OSError, psutil.Error):
            raise Foul("the engine's process ended before the scenario did") from None
        if kind == "failed":
            raise Foul(f"the engine raised an error:\n{value.rstrip()}")
        return kind, value

    def check_process(self) -> None:
        with suppress(psutil.Error):
            if psutil.Process(self.process.pid).memory_info().rss > self.memory_mib * 2**20:
                raise Foul(f"stopped at the memory limit of {self.memory_mib} MiB")

    def close(self) -> None:
        """Whatever the engine started ends with it."""
        with suppress(psutil.Error):
            for descendant in psutil.Process(self.process.pid).children(recursive=True):
                descendant.kill()
        self.process.kill()
        self.process.join()
        self.pipe.close()
