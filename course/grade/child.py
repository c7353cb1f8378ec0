"""Inside the limited process: run pytest, and write down how each test ended."""

import importlib
import json
import os
import sys
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import pytest

from .explain import Explainer


class Recorder:
    """A pytest plugin. Only a test whose body ran to its end is recorded as passed."""

    def __init__(
        self,
        folder: Path,
        hidden: list[str],
        may_skip: bool = False,
        show_private: bool = False,
        result: Path = Path(os.devnull),
    ) -> None:
        self.explainer = Explainer(folder, hidden, show_private)
        self.explain = self.explainer.explain
        self.may_skip = may_skip
        self.result = result
        self.passed: dict[str, bool] = {}
        self.failure = ""
        self.test = ""  # the one that failed, or else the last to start

    def save(self, done: bool) -> None:
        report = {"passed": self.passed, "failure": self.failure, "test": self.test, "done": done}
        self.result.write_text(json.dumps(report), encoding="utf-8")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.passed[item.nodeid] = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed and not self.failure:
            lines = str(report.longrepr).splitlines()
            reason = "\n".join([line[1:] for line in lines if line.startswith("E ")] or lines[-1:])
            self.test, self.failure = report.nodeid, f"{report.nodeid} could not be imported"
            if not self.explainer.is_secret(report.nodeid):
                self.failure += f":\n{self.explainer.censor(reason)}"

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.test = self.test if self.failure else nodeid
        self.save(done=False)  # so that a crash or an endless loop can be traced to its test

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """This is where a `sys.exit` at the top level of a module ends up."""
        self.failure = self.failure or self.explain("importing the engine", excinfo.value)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if report.skipped and self.may_skip:
            self.passed[item.nodeid] = True
        elif call.excinfo is not None:
            self.passed[item.nodeid] = False
            self.failure = self.failure or self.explain(item.nodeid, call.excinfo.value)
        elif call.when == "call":
            self.passed[item.nodeid] = report.passed
        return report


def main(
    folder: Path,
    tests: list[str],
    hidden: list[str],
    seed: int,
    result: Path,
    may_skip: bool = False,
    interpreted: bool = False,
    show_private: bool = False,
) -> None:
    if sys.platform != "win32":
        os.setsid()  # so that any server the tests start can be stopped with them
    silence = os.open(os.devnull, os.O_RDWR)
    for descriptor in 0, 1, 2:
        os.dup2(silence, descriptor)
    if interpreted:
        os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module(".warm", __package__)
    result.touch()  # the clock starts
    os.chdir(folder)
    os.environ["STEPLLM_SEED"] = str(seed)
    # Every run has the same paths and file times, so bytecode would be stale.
    sys.dont_write_bytecode = True
    # Or Hypothesis would try the inputs on which one student failed on the next.
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = str(folder / ".hypothesis")
    recorder = Recorder(folder, hidden, may_skip, show_private, result)
    options = ["-x", "-s", "--tb=no", "-p", "no:cacheprovider", f"--basetemp={folder}-tmp"]
    pytest.main([*options, *tests], plugins=[recorder])
    recorder.save(done=True)
    for process in psutil.Process().children(recursive=True):  # even those in another group
        with suppress(psutil.Error):
            process.kill()
    os._exit(0)  # without waiting for threads that the tests left behind
