"""`python -m course ladder`: one workload through every phase, and then the electives.

Every rung must give the same tokens. What changes is the work it takes to get them.
"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from ..hardware import describe_machine
from .rungs import Result, climb, make_workload, phase_rungs, score_in_phase_0, switch_rungs

FORMAT_VERSION = 1
HEADER = (
    f"{'':34}{'forward':>8}{'computed':>10}{'peak KV':>9}{'slowest':>9}{'tokens':>9}{'same':>8}\n"
    f"{'':34}{'calls':>8}{'tokens':>10}{'tokens':>9}{'step ms':>9}{'a second':>9}{'tokens':>8}"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="tiny", help="another model runs from phase 6 on")
    parser.add_argument("--requests", type=int, default=24)
    parser.add_argument("--max-tokens", type=int, default=160, help="the longest answer")
    parser.add_argument("--repeats", type=int, default=1, help="report the median of this many")
    parser.add_argument("--switches", action="store_true", help="each chapter's own step instead")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw them, as a PNG or SVG")


def run(args: argparse.Namespace) -> int:
    for name in "requests", "max_tokens", "repeats":
        if (value := getattr(args, name)) < 1:
            raise ValueError(f"--{name.replace('_', '-')} must be at least 1, got {value}")
    workload = make_workload(args.model, args.requests, args.max_tokens)
    rungs = switch_rungs(workload) if args.switches else phase_rungs()
    rungs = [rung for rung in rungs if args.model == "tiny" or rung.step.phase.number >= 6]
    print(f"{args.requests} requests for a story, after one shared example. Greedy, 8 at a time.\n")
    print(HEADER)
    results: list[Result] = []
    agree = True
    for rung in tqdm(rungs, unit="rung", leave=False, disable=None):
        results.append(climb(rung, workload, args.repeats))
        same = results[-1].agrees_with(results[0])
        agree &= same
        tqdm.write(row(results[-1], same))
    if args.model == "tiny":
        confirmed, total = score_in_phase_0(workload, results[0])
        agree &= confirmed == total
        print(f"\nPhase 0's bare model ranks {confirmed:,} of these {total:,} tokens first.")
    print(f"\nThe first answer: {workload.decode(results[0].answers[0]).strip()}")
    if args.json:
        saved = {"format_version": FORMAT_VERSION, "model": args.model}
        saved |= {"machine": describe_machine(), "rungs": [asdict(result) for result in results]}
        args.json.write_text(json.dumps(saved) + "\n", encoding="utf-8")
    if args.plot:
        from .chart import draw

        draw(results, args.plot)
    if not agree:
        print("\nerror: the rungs did not all give the same tokens")
    return 0 if agree else 1


def row(result: Result, same: bool) -> str:
    return (
        f"{result.label:34}{result.forward_calls:>8,}{result.computed_tokens:>10,}"
        f"{result.peak_kv_tokens:>9,}{result.slowest_step * 1000:>9,.1f}"
        f"{result.tokens_per_second:>9,.0f}{'yes' if same else 'NO':>8}"
    )
