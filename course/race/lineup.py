"""Who takes part, read from the command line and checked before any work starts."""

import argparse
from dataclasses import dataclass
from pathlib import Path

from .entrants import OURS
from .openvino_driver import OpenVino, check_installed

CPU_WORKLOADS = ["single", "mixed", "shared_prefix"]


@dataclass(frozen=True)
class Entry:
    """Entries with different workloads may share a name, such as one engine's two best settings."""

    name: str
    kind: str
    workloads: list[str]
    url: str = ""
    openvino: OpenVino | None = None


def line_up(args: argparse.Namespace) -> list[Entry]:
    entries = [Entry(name, name, args.workloads) for name in dict.fromkeys([OURS, *args.entrants])]
    entries += [server_entry(option, args.workloads) for option in args.url]
    entries += [openvino_entry(option, args, float32=False) for option in args.openvino]
    entries += [openvino_entry(option, args, float32=True) for option in args.openvino_float32]
    for workload in args.workloads:
        names = [entry.name for entry in entries if workload in entry.workloads]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two entrants are called {name!r}")
    if args.openvino or args.openvino_float32:
        check_installed(args.openvino_python)
    return [entry for entry in entries if entry.workloads]


def server_entry(option: str, workloads: list[str]) -> Entry:
    """From `[NAME=]URL[#WORKLOAD,...]`."""
    name, url = ("", option) if option.startswith("http:") else option.partition("=")[::2]
    if not url:
        name, url = "", option
    url, _, only = url.partition("#")
    allowed = only.split(",") if only else CPU_WORKLOADS
    if not set(allowed) <= set(CPU_WORKLOADS):
        raise ValueError(f"--url {option}: the workloads are {', '.join(CPU_WORKLOADS)}")
    return Entry(name or url, "server", [w for w in workloads if w in allowed], url=url)


def openvino_entry(option: str, args: argparse.Namespace, float32: bool) -> Entry:
    """From `NAME=FILE.gguf`."""
    name, _, file = option.partition("=")
    if not name or not file:
        raise ValueError(f"an OpenVINO entrant must look like NAME=FILE.gguf, got {option!r}")
    path = Path(file).expanduser()  # a shell leaves a ~ alone after NAME=
    if not path.is_file():
        raise ValueError(f"the OpenVINO entrant {name!r} needs a GGUF file, and {path} is not one")
    peer = OpenVino(args.openvino_python, path, args.threads, float32)
    return Entry(name, "openvino", args.workloads, openvino=peer)
