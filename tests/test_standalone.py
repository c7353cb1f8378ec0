"""A phase folder copied out of the repository still works."""

import os
import shutil
import subprocess
import sys

import pytest

from course.phases import all_phases

PHASES = [
    pytest.param(phase, id=phase.name, marks=() if phase.number == 1 else pytest.mark.slow)
    for phase in all_phases()
]


def run_module(folder, *words):
    # Nothing may lead back to the repository, or to the pytest run that this one is part of.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHONPATH", "PYTEST_"))}
    result = subprocess.run(
        [sys.executable, "-m", *words],
        cwd=folder,
        env=env | {"PYTHONUTF8": "1"},
        capture_output=True,
        encoding="utf-8",
        timeout=1200,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("phase", PHASES)
def test_a_copied_phase_passes_its_tests_and_runs_its_demo(phase, tmp_path):
    copy = tmp_path / phase.name
    shutil.copytree(phase.path, copy, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    assert " passed" in run_module(copy, "pytest", "-q", "--strict-markers")
    assert run_module(tmp_path, phase.name).strip()
