"""`python -m referee`: try the engine in this folder, with its work counted."""

import argparse
import sys
from contextlib import closing
from pathlib import Path

import torch

from . import Foul
from .contestant import Contestant
from .lateness import table, who_was_late, write_list
from .model import Model
from .run import Run
from .scenario import QUICK, Scenario
from .score import is_untouched, practice_score


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m referee", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="other requests, at other times")
    parser.add_argument("--quick", action="store_true", help="a short rush, counted but not timed")
    parser.add_argument("--late", action="store_true", help="show who was late, and why")
    args = parser.parse_args()
    folder = Path(__file__).resolve().parent.parent
    untouched = is_untouched(folder)  # now, since the student may edit while it runs
    try:
        run = play(folder, args.seed, args.quick)
    except Foul as foul:
        print(f"No score: {foul}")
        return 1
    print(run.summary())
    if not args.quick:
        print(f"Its steps took {run.seconds:.1f} seconds")
    requests = f"{'quick' if args.quick else 'full'}-{args.seed}"
    reference = folder / "runs" / f"{requests}-reference"
    try:
        reference.parent.mkdir(exist_ok=True)
        print(practice_score(run.on_time_by_kind(), reference.with_suffix(".json"), untouched))
        if args.late:
            explain(run, reference if untouched else reference.with_name(f"{requests}-mine"))
    except OSError as error:
        print(f"Could not save the run: {error}", file=sys.stderr)
        return 1
    return 0


def play(folder: Path, seed: int, quick: bool) -> Run:
    tiny = folder / "stepllm" / "tiny"
    torch.set_num_threads(1)
    print("Starting the engine. New kernels take half a minute to compile.", file=sys.stderr)
    with closing(Contestant(folder, quiet=False)) as engine:
        scenario = Scenario(tiny, seed, QUICK if quick else 1)
        run = Run(engine, scenario, Model(tiny, seed)).play(progress=True)
        run.check(progress=True)
    return run


def explain(run: Run, stem: Path) -> None:
    from .picture import draw  # matplotlib is slow to import

    late, picture, listing = who_was_late(run), stem.with_suffix(".png"), stem.with_suffix(".csv")
    print(f"\n{table(late)}\n")
    draw(run.scenario.requests, late).savefig(picture)
    write_list(late, listing)
    print(f"Wrote runs/{picture.name} and runs/{listing.name}")


if __name__ == "__main__":
    sys.exit(main())
