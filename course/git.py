"""Ask git about the course's own history, which a copy of the course need not have."""

import subprocess

from .phases import ROOT


def git(*words: str) -> bytes | None:
    """What it prints, or None if it fails or is not installed."""
    try:
        done = subprocess.run(["git", *words], cwd=ROOT, capture_output=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout
