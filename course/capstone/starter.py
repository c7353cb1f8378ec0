"""The files of a capstone folder: the finished engine, its tests, and the referee."""

import json
from pathlib import Path

from ..homework.handout import SET_UP
from ..homework.starter import IGNORED, INSTALLER, checks, read_sources
from ..phases import ROOT, all_phases
from ..requirements import used_by
from .referee.score import MANIFEST as MANIFEST
from .referee.score import fingerprint

FORMAT_VERSION = 1
HERE = Path(__file__).parent
PHASE = all_phases()[-1]  # the electives
TINY = PHASE.engine / "tiny"


def reference() -> dict[str, bytes]:
    """The engine that scores 1.0, by path under stepllm/."""
    service = read_sources(HERE)["service.py"].replace(b"from electives.stepllm", b"from ")
    return read_sources(PHASE.engine) | {"service.py": service}


def starter() -> dict[str, bytes]:
    referee = read_sources(HERE / "referee")
    referee["stories.py"] = (ROOT / "phase0_basics" / "stories.py").read_bytes()
    referee["scenario.py"] = referee["scenario.py"].replace(b"from phase0_basics ", b"from . ")
    files = {f"stepllm/{name}": content for name, content in reference().items()}
    files |= {f"referee/{name}": content for name, content in referee.items()} | checks(PHASE)
    code = [content.decode() for name, content in files.items() if name.endswith(".py")]
    handout = (HERE / "handout.md").read_text(encoding="utf-8")
    manifest = {"format_version": FORMAT_VERSION, "handed_out": fingerprint(reference())}
    texts = {
        MANIFEST: json.dumps(manifest) + "\n",
        "README.md": handout.replace("<!-- set-up -->\n", SET_UP),
        "requirements.txt": "".join(f"{line}\n" for line in used_by(code, ROOT)),
        INSTALLER: (ROOT / INSTALLER).read_text(encoding="utf-8"),
        ".gitignore": IGNORED,
    }
    return files | {name: text.encode() for name, text in texts.items()}
