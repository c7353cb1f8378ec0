"""Measure throughput and latency."""

import argparse
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from .. import bench
from ..bench.results import check_results_path
from ..common.checks import check_int
from .options import given, open_llm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_argument_group("what to send")
    what.add_argument(
        "--workload", choices=bench.WORKLOADS, default="mixed", help="(default: mixed)"
    )
    alter = partial(what.add_argument, default=argparse.SUPPRESS)
    alter("--num-requests", type=int, metavar="N", help="this and the next four alter the workload")
    alter("--prompt-len", type=length_range, metavar="N[-M]", help="tokens after the shared prefix")
    alter("--output-len", type=length_range, metavar="N[-M]", help="tokens in each answer")
    alter("--shared-len", type=int, metavar="N", help="tokens that every prompt begins with")
    alter("--temperature", type=float, metavar="X", help="0 is greedy")
    alter("--seed", type=int, metavar="N", help="of the token ids (default: 0)")

    when = parser.add_argument_group("when to send it (default: all at once)")
    when.add_argument(
        "--concurrency",
        type=integers,
        default=[],
        metavar="N[,N...]",
        help="clients; a run for each value",
    )
    when.add_argument("--repeats", type=int, default=1, metavar="N", help="runs at each load")

    add = parser.add_argument_group("results").add_argument
    add("--output", type=user_path, metavar="FILE", help="save every timestamp as JSON")
    add("--report", type=user_path, metavar="FILE", help="show saved results; measure nothing")


def length_range(text: str) -> tuple[int, int]:
    if match := re.fullmatch(r"(\d+)(?:[-:,](\d+))?", text):
        return int(match[1]), int(match[2] or match[1])
    raise argparse.ArgumentTypeError(f"expected a length such as 64 or 12-128, got {text!r}")


def integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def run(args: argparse.Namespace) -> None:
    # Find out now, not after the measurement, that its results have nowhere to go.
    if args.output and args.report:
        raise ValueError("--output cannot go with --report")
    if args.output:
        check_results_path(args.output)
    runs, setup = (bench.load_results(args.report), {}) if args.report else measure(args)
    try:
        print(bench.table(runs), flush=True)
    finally:
        if args.output:
            bench.save_results(args.output, runs, setup)
    if not args.report and (failed := sum(run.failures.total() for run in runs)):
        raise ValueError(f"{failed} of {sum(len(run.timings) for run in runs)} requests failed")


def measure(args: argparse.Namespace) -> tuple[list[bench.Run], dict[str, Any]]:
    """The runs, and a description of what they measured."""
    workload = bench.WORKLOADS[args.workload]
    if changes := given(args, bench.Workload):
        workload = replace(workload, name="custom", **changes)
    check_int("--repeats", args.repeats, 1)
    loads = [bench.Load(concurrency=n) for n in args.concurrency]
    loads = (loads or [bench.Load()]) * args.repeats
    seed = getattr(args, "seed", 0)
    check_int("--seed", seed, 0)
    with open_llm(args) as llm:
        engine = bench.EngineDriver(llm)
        setup = asdict(llm.engine.config) | {"vocab_size": engine.vocab_size}
        return bench.benchmark(engine, workload, loads, seed), setup
