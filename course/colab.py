"""`python -m course.colab 4`: install what a lesson needs into a notebook that is running.

A lesson's first cell calls this in Colab. Colab has already imported NumPy and Matplotlib, which
therefore must stay as they are, and its torch and Triton match its GPU's driver.
"""

import json
import subprocess
import sys

from .chapters import units_of
from .phases import Phase, find_phase, read_files
from .requirements import name_of, used_by

KEPT = {"torch": "torch>=2.11", "triton": "triton", "numpy": "numpy", "matplotlib": "matplotlib"}


def packages(phase: Phase) -> list[str]:
    files = read_files(phase.path)
    cells = [c for unit in units_of(phase) for c in json.loads(unit.lesson.read_bytes())["cells"]]
    sources = ["".join(cell["source"]) for cell in cells]
    for name, content in files.items():
        if name.endswith(".py") and not name.startswith(("tests/", "chapters/")):
            sources.append(content.decode())
    return sorted({KEPT.get(name_of(line), line) for line in used_by(sources, phase.path.parent)})


if __name__ == "__main__":
    command = [sys.executable, "-m", "pip", "install", "--quiet"]
    sys.exit(subprocess.call([*command, *packages(find_phase(sys.argv[1]))]))
