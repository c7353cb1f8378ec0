"""`make gpu-check`, at a size that a CPU can run."""

import json
import time

import pytest

from .. import gpu_check
from .models import slow


@slow
def test_a_small_run_tests_measures_and_writes_its_report(tmp_path):
    out = tmp_path / "report.json"
    assert gpu_check.check(small=True, out=out), out.read_text(encoding="utf-8")
    report = json.loads(out.read_text(encoding="utf-8"))
    jobs = report["jobs"]
    assert report["format_version"] == 1 and " passed" in jobs["tests"]["log"]
    for name, (requests, _) in gpu_check.workloads(small=True).items():
        assert jobs["machine"]["limit_tokens_per_second"][name] > 0
        for job in ["reference eager"] + ["transformers"] * (name != "repeating"):
            assert jobs[job][name]["tokens"] == sum(count for _, count in requests)


def test_it_runs_the_tests_of_the_kernels_and_none_whose_helpers_need_more_than_pytest():
    sources = b"".join((gpu_check.HERE / "tests" / name).read_bytes() for name in gpu_check.TESTS)
    assert b"gpu.flash_attention import" in sources and b"from .helpers" not in sources


def test_a_job_is_stopped_at_its_deadline_and_the_last_is_within_8_minutes(tmp_path):
    assert gpu_check.run_job("machine", tmp_path, True, time.time())["status"] == "timed out"
    assert sum(gpu_check.SECONDS.values()) < 8 * 60


def test_a_run_that_was_cut_short_gives_no_ratio():
    def run(rate, complete=True):
        return {"tokens_per_second": rate, "complete": complete}

    jobs = {
        "triton graphs": {"single": run(10), "offline": run(90)},
        "triton eager": {"single": run(4)},
        "transformers": {"offline": run(9, complete=False)},
    }
    assert gpu_check.ratios(jobs) == {
        "graphs_over_eager": {"value": 2.5, "target": 3, "met": False},
        "engine_over_transformers": {"value": None, "target": 5, "met": None},
    }


@pytest.mark.parametrize("mode", gpu_check.MODES)
def test_the_options_of_every_mode_give_an_engine_that_finishes_the_workloads(mode, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(gpu_check.SMALL), encoding="utf-8")
    results = gpu_check.work(f"reference {mode}", tmp_path, True, time.time() + 60)
    complete = [run["complete"] for result in results for run in result.values()]
    assert complete == [True] * (2 if mode == "ngram" else 3)


def test_each_option_is_compared_with_a_job_that_lacks_only_it():
    rates = {"triton graphs": 10, "triton overlap": 15, "triton token_graphs": 18}
    jobs = {j: {"offline": {"tokens_per_second": r, "complete": True}} for j, r in rates.items()}
    gains = {
        name: found["offline"] for name, found in gpu_check.gains(jobs).items() if found["offline"]
    }
    assert gains == {"async_scheduling": 1.5, "max_cudagraph_capture_size": 1.2}
    assert {job for pair in gpu_check.OPTIONS.values() for job in pair} <= set(gpu_check.SECONDS)
