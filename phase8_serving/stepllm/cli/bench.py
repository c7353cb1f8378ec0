"""Measure throughput and latency."""

import argparse

from .. import bench
from .options import open_llm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", choices=bench.WORKLOADS, default="mixed", help="(default: mixed)")
    add(
        "--concurrency",
        type=integers,
        default=[None],
        metavar="N[,N...]",
        help="clients; a run for each value (default: every request at once)",
    )


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def run(args: argparse.Namespace) -> None:
    loads = [bench.Load(concurrency=n) for n in args.concurrency]
    with open_llm(args) as llm:
        runs = bench.benchmark(bench.EngineDriver(llm), bench.WORKLOADS[args.workload], loads)
    print(bench.table(runs))
