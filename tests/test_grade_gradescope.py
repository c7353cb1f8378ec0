"""The Gradescope recipe's `run_autograder`, in a folder that stands in for /autograder."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from course.homework import write_homework
from course.phases import ROOT, find_phase

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Gradescope runs Linux")


def autograde(root, python):
    (root / "python/bin").mkdir(parents=True)
    (root / "python/bin/python").write_text(f"#!/bin/sh\n{python}\n", encoding="utf-8")
    (root / "python/bin/python").chmod(0o755)
    (root / "source").mkdir(exist_ok=True)
    (root / "source/stepllm").symlink_to(ROOT)
    command = [shutil.which("bash"), ROOT / "course/grade/gradescope/run_autograder"]
    subprocess.run(command, env=os.environ | {"AUTOGRADER": str(root)}, check=True)
    return json.loads((root / "results/results.json").read_bytes())


def test_submission_is_graded(tmp_path):
    write_homework(find_phase(4), tmp_path / "submission")
    result = autograde(tmp_path, f'exec {shlex.quote(sys.executable)} "$@"')
    assert result["extra_data"]["complete"] and result["extra_data"]["max_score"] == 100


def test_grader_that_is_killed_at_once_still_leaves_an_explanation(tmp_path):
    assert "not a mark" in autograde(tmp_path, "kill -9 $$")["output"]
