"""`python -m course leaderboard DIR ...`: a class's capstones, ranked, as a page and a CSV."""

import argparse
import csv
import html
import json
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from string import Template
from typing import Any

from . import CourseError, grade
from .grade.report import CONTROL, FORMAT_VERSION, cell

CSV_VERSION = 1
PAGE = Template("""\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Capstone leaderboard</title>
<style>
  :root { color-scheme: light dark; }
  body { font: 1rem/1.5 system-ui, sans-serif; max-width: 48rem; margin: 2rem auto; padding: 1rem; }
  table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; }
  th, td { padding: .4rem .6rem; border-bottom: 1px solid #8884; text-align: right; }
  :is(th, td):nth-child(2) { text-align: left; overflow-wrap: anywhere; width: 55%; }
</style>
<h1>Capstone leaderboard</h1>
<p>Requests served on time, as multiples of the reference engine's. The rank goes by counted work.
The wall clock varies from run to run.</p>
<table>
<tr><th>Rank</th><th>Name</th><th>Counted</th><th>Wall clock</th></tr>
$rows
</table>
</html>
""")


@dataclass(frozen=True)
class Entry:
    submission: str
    counted: float
    wall_clock: float
    seed: int
    note: str  # why it has no score


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("sources", nargs="+", type=Path, metavar="DIR", help="submissions, or `grade --json` files")
    add("--out", type=Path, default=Path("leaderboard"), metavar="DIR", help="for the results")
    add("--seed", type=int, help="on which to grade submissions (default: a new one)")


def run(args: argparse.Namespace) -> int:
    out, status = args.out.expanduser(), 0
    saved = [path for path in args.sources if path.suffix.lower() == ".json" and not path.is_dir()]
    entries = [entry for path in saved for entry in read_entries(path)]
    if submissions := [path for path in args.sources if path not in saved]:
        marks = out / "marks.json"
        if marks.exists():
            raise CourseError(f"{marks} exists, and would be lost: name another folder with --out")
        seed = (
            next((e.seed for e in entries if e.counted), None) if args.seed is None else args.seed
        )
        words = ["--phase=capstone", f"--json={marks}", *[f"--seed={seed}"] * (seed is not None)]
        grade.add_arguments(parser := argparse.ArgumentParser())
        status = grade.run(parser.parse_args([*words, "--", *map(str, submissions)]))
        entries += read_entries(marks)
    if len(seeds := {entry.seed for entry in entries if entry.counted}) > 1:
        raise CourseError(f"these were graded on seeds {sorted(seeds)}: grade all with one --seed")
    out.mkdir(parents=True, exist_ok=True)
    rows = ranked(entries)
    write_page(out / "index.html", rows)
    write_csv(out / "leaderboard.csv", rows)
    print(f"Wrote {out / 'index.html'} and {out / 'leaderboard.csv'}")
    return status


def read_entries(path: Path) -> list[Entry]:
    try:
        whole = json.loads(path.read_bytes())
        if waiting := whole.get("waiting"):
            raise CourseError(f"{path} is unfinished: {waiting[0]} was still to be graded")
        return [_entry(path, result) for result in whole.get("submissions", [whole])]
    except CourseError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError):
        raise CourseError(f"{path} is not a file that `grade --json` wrote") from None


def _entry(path: Path, result: dict[str, Any]) -> Entry:
    extra = result["extra_data"]
    if extra["format_version"] != FORMAT_VERSION:
        raise CourseError(f"{path} has format version {extra['format_version']!r}: update")
    if extra["assignment"] not in ("capstone", ""):  # empty if it could not be read
        raise CourseError(f"{path} holds marks for {extra['assignment']}, not for the capstone")
    scores = {column["name"]: float(column["value"]) for column in result.get("leaderboard", [])}
    reasons = [result["output"], *(test["output"] for test in result["tests"])]
    counted, wall_clock = scores.get("counted", 0), scores.get("wall_clock", 0)
    note = "" if counted else " ".join(" ".join(reasons).split())
    return Entry(str(extra["submission"]), counted, wall_clock, int(extra["seed"]), note)


def ranked(entries: list[Entry]) -> list[tuple[int | None, str, Entry]]:
    """Equal scores share a rank. An entry without a score has none."""
    rows = []
    for name, entry in zip(names([entry.submission for entry in entries]), entries, strict=True):
        rank = 1 + sum(other.counted > entry.counted for other in entries)
        rows.append((rank if entry.counted else None, CONTROL.sub("?", name), entry))
    return sorted(rows, key=lambda row: (-row[2].counted, row[1]))


def names(submissions: list[str]) -> list[str]:
    """What tells the paths apart: of in/ada/capstone.zip and in/bo/capstone, "ada" and "bo"."""
    paths = [list(PureWindowsPath(s.removesuffix(".zip")).parts) or [s] for s in submissions]
    for end in 0, -1:
        while all(len(parts) > 1 and parts[end] == paths[0][end] for parts in paths):
            for parts in paths:
                del parts[end]
    return ["/".join(parts) for parts in paths]


def write_page(path: Path, rows: list[tuple[int | None, str, Entry]]) -> None:
    """For the whole class to see, so it gives away neither the seed nor anybody's errors."""
    lines = []
    for rank, name, entry in rows:
        scores = [f"{entry.counted:.3f}", f"{entry.wall_clock:.2f}"] if rank else ["no score", ""]
        cells = [rank or "", f"<bdi>{html.escape(name)}</bdi>", *scores]
        lines.append("<tr>" + "".join(f"<td>{text}</td>" for text in cells) + "</tr>")
    path.write_text(PAGE.substitute(rows="\n".join(lines)), encoding="utf-8")


def write_csv(path: Path, rows: list[tuple[int | None, str, Entry]]) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(["rank", "name", "counted", "wall_clock", "note", "seed", "format_version"])
        for rank, name, e in rows:
            scores = e.counted, e.wall_clock
            writer.writerow([rank or "", cell(name), *scores, cell(e.note), e.seed, CSV_VERSION])
