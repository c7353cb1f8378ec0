"""How much of the host's memory this process may still take.

In a container the machine's figures mislead: Linux kills a process when its control group, or any
group above that, goes over its own limit.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

MEMBERSHIPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # in versions 2 and 1


def spare_host_bytes() -> int:
    available: int = psutil.virtual_memory().available
    return min([available, *spare_in_groups()])


def spare_in_groups() -> Iterator[int]:
    """Each limit, less what programs hold. Cached files do not count, as Linux can drop them."""
    memberships = MEMBERSHIPS.read_text("utf-8") if MEMBERSHIPS.exists() else ""
    for kind, own in re.findall(r"^\d+:(|memory):/(.*)", memberships, re.MULTILINE):
        for group in PurePosixPath(own), *PurePosixPath(own).parents:
            folder, held = CGROUPS / kind / group, []
            with suppress(OSError):
                stats = (folder / "memory.stat").read_text("utf-8")
                held = re.findall(r"^(?:anon|total_rss) (\d+)", stats, re.MULTILINE)
            with suppress(OSError, ValueError):  # it is out of sight, or its limit is "max"
                yield int((folder / LIMIT_FILES[kind]).read_text("utf-8")) - sum(map(int, held))
