"""The counted score, and the reference's figures that a practice run needs for it.

A student's folder has one engine. So a run of it that finds it still untouched is kept, as the
reference for later runs on the same requests.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from statistics import harmonic_mean

MANIFEST = "capstone.json"


def counted_score(theirs: Mapping[str, int], ours: Mapping[str, int]) -> float:
    """From the requests of each kind that were on time, for an engine and for the reference.

    A harmonic mean stays below three times the least ratio, so no kind can be given up.
    """
    return harmonic_mean([(theirs[kind] + 1) / (ours[kind] + 1) for kind in theirs])


def fingerprint(engine: Mapping[str, bytes]) -> str:
    """Of the code, however an editor or git has saved it."""
    names = sorted(name for name in engine if name.endswith(".py"))
    code = [(name, engine[name].decode("utf-8-sig", "replace").splitlines()) for name in names]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()[:12]


def is_untouched(folder: Path) -> bool:
    engine = folder / "stepllm"
    paths = [path.relative_to(engine) for path in engine.rglob("*.py")]
    hidden = {path for path in paths if any(part.startswith(".") for part in path.parts)}
    code = {path.as_posix(): (engine / path).read_bytes() for path in set(paths) - hidden}
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes())["handed_out"] == fingerprint(code))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def practice_score(on_time: Mapping[str, int], kept: Path, untouched: bool) -> str:
    """A line for the student. `kept` is the file for the reference's figures on these requests."""
    name = f"{kept.parent.name}/{kept.name}"
    if untouched:
        kept.write_text(json.dumps(on_time) + "\n", encoding="utf-8")
        return f"Counted score: 1.00. This engine is the reference, so its run is kept in {name}"
    try:
        ours = json.loads(kept.read_bytes())
        score = counted_score(on_time, ours)
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError):
        return (
            f"No counted score: {name} is missing or damaged. Run the same command in an "
            "untouched copy of the handout, and copy that file here."
        )
    each = ", ".join(f"{kind} {ours[kind]}" for kind in on_time)
    return f"Counted score: {score:.2f}, against the reference's {each}"
