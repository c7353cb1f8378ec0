"""Results are saved whole, can be shown again, and never overwrite anything else."""

import json

import pytest

from ..stepllm.bench import (
    Load,
    Run,
    load_results,
    save_results,
)
from ..stepllm.cli import main
from .runs import SMALL, SMALL_FLAGS, known_timings


@pytest.fixture
def known_run():
    return Run(SMALL, Load(concurrency=4), 0, known_timings())


def test_the_command_saves_results_that_it_can_show_again(tmp_path, capsys):
    results = tmp_path / "results.json"
    flags = [*SMALL_FLAGS, "--concurrency", "1,3", "--attention-backend", "reference"]
    assert main(["bench", *flags, "--output", str(results)]) == 0
    printed = capsys.readouterr().out
    assert main(["bench", "--report", str(results)]) == 0
    assert capsys.readouterr().out == printed
    saved = json.loads(results.read_bytes())
    assert (saved["version"], saved["setup"]["model"]) == (1, "tiny")
    assert [run["summary"]["output_tokens"] for run in saved["runs"]] == [12, 12]


@pytest.mark.parametrize(
    "change, cause",
    [({"version": 2}, "version 2"), ({"format": "x"}, "not a result"), ({"runs": [{}]}, "damaged")],
)
def test_results_that_we_cannot_read_are_refused_and_kept(change, cause, known_run, tmp_path):
    path = tmp_path / "results.json"
    for _ in range(2):  # our own results may be replaced
        save_results(path, [known_run])
    assert load_results(path) == [known_run]
    changed = json.loads(path.read_bytes()) | change
    path.write_text(json.dumps(changed), encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        load_results(path)
    with pytest.raises(ValueError, match="not overwritten"):
        save_results(path, [known_run])
    assert json.loads(path.read_bytes()) == changed


def test_an_unrelated_file_stops_the_command_before_it_measures(tmp_path, capsys):
    path = tmp_path / "holiday.png"
    path.write_bytes(b"\x89PNG precious")
    assert main(["bench", "--attention-backend", "reference", "--output", str(path)]) == 1
    out, err = capsys.readouterr()
    assert out == "" and "not overwritten" in err and path.read_bytes() == b"\x89PNG precious"
