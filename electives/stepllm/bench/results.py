"""The result file: every timestamp of every run, so that any figure can be worked out again."""

import json
import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from .report import Run, Timing
from .workloads import Load, Workload

FORMAT = "stepllm-bench"
VERSION = 1


def save_results(
    path: str | Path, runs: Sequence[Run], setup: Mapping[str, Any] | None = None
) -> None:
    """Write the runs, and a `setup` that says what was measured. Only results are overwritten."""
    path = Path(path)
    check_results_path(path)
    content = {
        "format": FORMAT,
        "version": VERSION,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "machine": describe_machine(),
        "setup": dict(setup or {}),
        "runs": [{"summary": run.summary(), **asdict(run)} for run in runs],
    }
    write_whole(path, json.dumps(content, indent=1, default=str).encode() + b"\n")


def load_results(path: str | Path) -> list[Run]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError:
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a result file of stepllm bench")
    if (version := content.get("version")) != VERSION:
        raise ValueError(f"{path} has format version {version!r}; this stepllm reads {VERSION}")
    try:
        if not content["runs"]:
            raise ValueError("it has no runs")
        return [read_run(run) for run in content["runs"]]
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def read_run(raw: dict[str, Any]) -> Run:
    workload, load = Workload(**raw["workload"]), Load(**raw["load"])
    timings = [Timing(**timing) for timing in raw["timings"]]
    run = Run(workload, load, raw["seed"], timings, raw["kv_utilization"], raw["preemptions"])
    run.summary()  # damaged timings should fail here, where we can name the file
    return run


def check_results_path(path: Path) -> None:
    if is_taken(path):
        try:
            load_results(path)
        except ValueError as error:
            raise ValueError(f"{error}, so it is not overwritten: choose another name") from None


def is_taken(path: Path) -> bool:
    """Whether writing here would replace something. Refuses a path that cannot be written."""
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"cannot write {path}: {path.parent} is not a writable folder")
    return path.exists() and path.stat().st_size > 0


def write_whole(path: Path, data: bytes) -> None:
    """Write beside the file and then rename, so that a full disk cannot ruin the old one."""
    with TemporaryDirectory(prefix=".stepllm-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        partial.write_bytes(data)
        partial.replace(path)


def describe_machine() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "cpus": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,  # type: ignore[no-untyped-call]
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
