"""Run some tests on an engine, in a process with limits on time and memory. This is no sandbox."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from ..phases import FILE_TIME, write_files
from . import child

LATER_PHASES = "numba", "fastapi", "openai"  # worth importing ahead only if that is done once
IMPORT_SECONDS = 600  # for loading the libraries, which is not counted against the student
WAIT_FACTOR = (
    4  # the limit is on CPU time, which a busy machine does not inflate; this is for hangs
)


@dataclass(frozen=True)
class Failure:
    """Tests are named as they are given to the runner: "test_file.py::test_name"."""

    text: str
    test: str = ""  # where it happened, if that is known
    collected: list[str] = field(default_factory=list)  # all of the run's tests, once one started
    at_limit: bool = False

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Runner:
    scratch: Path
    seed: int = 0
    memory_mib: int = 4096
    time_scale: float = 1
    fork: bool = sys.platform == "linux"  # macOS has fork, but its system libraries forbid it
    may_skip: bool = False  # never for a student, whose code could ask for the skip
    show_private: bool = False  # explain a private test's failure like any other

    def run(
        self,
        files: Mapping[str, bytes],
        tests: Sequence[str],
        cpu_seconds: float,
        hidden: Sequence[str] = (),
        interpreted: bool = False,
    ) -> str | None:
        """Return None if every one of the tests passed, and otherwise the first thing wrong."""
        failure = self.attempt(files, tests, cpu_seconds, hidden, interpreted)
        return failure.text if failure else None

    def attempt(
        self,
        files: Mapping[str, bytes],
        tests: Sequence[str],
        cpu_seconds: float,
        hidden: Sequence[str] = (),
        interpreted: bool = False,
    ) -> Failure | None:
        """Like `run`, and says where it went wrong."""
        folder, result = self.scratch.resolve() / "work", self.scratch.resolve() / "result.json"
        self._lay_out(folder, files)
        result.unlink(missing_ok=True)  # the child makes it, empty, once it has its libraries
        tests = [f"tests/{test}" for test in tests]
        options = self.may_skip, interpreted, self.show_private
        arguments = folder, tests, list(hidden), self.seed, result, *options
        cpu_seconds *= self.time_scale
        process: BaseProcess
        # Triton chooses its interpreter when it is imported, which a forked process has behind it.
        if self.fork and not interpreted:
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([f"{__package__}.warm", *LATER_PHASES, child.__name__])
            process = context.Process(target=child.main, args=arguments)
        else:
            process = multiprocessing.get_context("spawn").Process(
                target=child.main, args=arguments
            )
        process.start()
        overrun = self._watch(process, cpu_seconds, result)
        if not result.exists():  # no code of the student's has run yet
            raise OSError(f"could not load the libraries ({overrun or process.exitcode})")
        report: dict[str, Any] = {"passed": {}, "failure": "", "test": "", "done": False}
        with suppress(ValueError):
            report = json.loads(result.read_text(encoding="utf-8"))
        if not (text := overrun or _first_wrong(report, tests, process.exitcode)):
            return None
        test, *collected = (_short(name, tests) for name in [report["test"], *report["passed"]])
        if test and not report["done"]:
            text += f" (in tests/{test})"
        collected = list(dict.fromkeys(collected)) if test in collected else []
        return Failure(text, test, collected, at_limit=bool(overrun))

    def _lay_out(self, folder: Path, files: Mapping[str, bytes]) -> None:
        """Numba finds compiled kernels by path, file time and content, so keep the first two.

        Nothing else survives from the run before.
        """
        kernels = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in folder.rglob("__pycache__/*.nb[ic]")
        }
        if folder.exists():
            # Out of the way first, since a test may have left something that cannot be removed.
            with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as old:
                folder.rename(Path(old, "work"))
        write_files(folder, {**kernels, **files})
        for name in files:
            os.utime(folder / name, (FILE_TIME, FILE_TIME))

    def _wait_for_imports(self, process: BaseProcess, result: Path) -> float:
        """The CPU seconds that they took: next to none after a fork, and many without one."""
        deadline = time.monotonic() + IMPORT_SECONDS
        while process.is_alive() and not result.exists() and time.monotonic() < deadline:
            process.join(0.01)
        with suppress(psutil.Error):
            parent = psutil.Process(process.pid)
            return sum(sum(p.cpu_times()[:2]) for p in [parent, *parent.children(recursive=True)])
        return 0

    def _watch(self, process: BaseProcess, cpu_seconds: float, result: Path) -> str | None:
        """Wait for the process, or stop it and say why. Whatever it started ends with it."""
        family: list[psutil.Process] = []
        used: dict[int, float] = {}
        try:
            for_imports = self._wait_for_imports(process, result)
            deadline = time.monotonic() + WAIT_FACTOR * cpu_seconds
            while process.is_alive():
                memory = 0
                with suppress(psutil.Error):
                    parent = psutil.Process(process.pid)
                    family = [parent, *parent.children(recursive=True)]
                    for member in family:
                        used[member.pid] = sum(member.cpu_times()[:2])
                        memory += member.memory_info().rss
                if memory > self.memory_mib * 2**20:
                    return f"stopped at the memory limit of {self.memory_mib} MiB"
                if sum(used.values()) - for_imports > cpu_seconds or time.monotonic() > deadline:
                    return f"stopped at the time limit ({cpu_seconds:g} s of CPU): an endless loop?"
                process.join(0.1)
            return None
        finally:
            if sys.platform != "win32" and process.pid:
                with suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            for member in family:
                with suppress(psutil.Error):
                    member.kill()
            process.kill()
            process.join()


def _first_wrong(report: dict[str, Any], tests: list[str], exit_code: int | None) -> str | None:
    if not report["done"]:
        killed = ". It was killed: did the machine run out of memory?" if exit_code == -9 else ""
        return f"the process ended (exit code {exit_code}) before the tests did{killed}"
    if report["failure"]:
        return str(report["failure"])
    for test in tests:
        cases = [
            passed
            for name, passed in report["passed"].items()
            if name == test or name.startswith((f"{test}[", f"{test}::"))
        ]
        if not cases or not all(cases):
            return f"{test} did not run to its end"
    return None


def _short(name: str, tests: list[str]) -> str:
    """Without the parameters, which may differ in another run, unless they were asked for."""
    return (name if name in tests else name.partition("[")[0]).removeprefix("tests/")
