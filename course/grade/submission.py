"""Read what a student handed in: a folder or a zip. It is only read, and a zip is not unpacked."""

import json
import os
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from .. import CourseError
from ..homework.starter import FORMAT_VERSION, MANIFEST

MAX_BYTES = 64 * 2**20
LITTER = {"__MACOSX", "__pycache__", "site-packages"}
Listing = dict[PurePosixPath, tuple[int, Callable[[], bytes]]]  # each file's size, and its reader


@dataclass(frozen=True)
class Submission:
    engine: dict[str, bytes]  # the files under stepllm/
    phase: int
    hunt: str | None
    tasks: dict[str, Any]  # as they were set: see `interface`
    handed_out: dict[str, str]  # see `fingerprints`


def read_submission(path: Path) -> Submission:
    if path.is_dir():
        return _read(_list_folder(path))
    if not path.exists():
        raise CourseError(f"{path} does not exist")
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(_list_zip(archive))
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CourseError(f"{path.name} is neither a folder nor a readable zip: {error}") from None


def _is_litter(name: str) -> bool:
    return name in LITTER or name.startswith(".")


def _list_folder(root: Path) -> Listing:
    listing: Listing = {}
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not _is_litter(name)]
        for path in (Path(folder, name) for name in names if not _is_litter(name)):
            # A link could point at the reference, or at somebody else's work.
            if path.is_file() and not path.is_symlink():
                name = PurePosixPath(path.relative_to(root).as_posix())
                listing[name] = path.stat().st_size, path.read_bytes
    return listing


def _list_zip(archive: zipfile.ZipFile) -> Listing:
    listing: Listing = {}
    for entry in archive.infolist():
        text = entry.filename.replace("\\", "/")
        name = PurePosixPath(text)
        if name.is_absolute() or ".." in name.parts or any(p[1:2] == ":" for p in name.parts):
            raise CourseError(f"the zip holds {text!r}, which points outside it")
        if not text.endswith("/") and not any(map(_is_litter, name.parts)):
            listing[name] = entry.file_size, partial(archive.read, entry)
    return listing


def _read(listing: Listing) -> Submission:
    manifests = [name for name in listing if name.name == MANIFEST]
    if not manifests:
        raise CourseError(f"{MANIFEST} is missing: copy it back from the folder that was set")
    depth = min(len(name.parts) for name in manifests)
    manifest, *others = sorted(name for name in manifests if len(name.parts) == depth)
    if others:
        raise CourseError(f"this holds several submissions ({manifest}, {others[0]}): name each")
    root = manifest.parent / "stepllm"
    names = [name for name in listing if root in name.parents]
    if not names:
        raise CourseError(f"there is no stepllm folder beside {MANIFEST}")
    if sum(listing[name][0] for name in [manifest, *names]) > MAX_BYTES:
        raise CourseError(f"the stepllm folder is larger than {MAX_BYTES // 2**20} MiB")
    engine = {str(name.relative_to(root)): listing[name][1]() for name in names}
    try:
        fields = json.loads(listing[manifest][1]())
    except (ValueError, RecursionError):
        fields = None
    match fields:
        case {"format_version": version} if version != FORMAT_VERSION:
            raise CourseError(
                f"{MANIFEST} has format version {version!r} and this grader reads "
                f"{FORMAT_VERSION}: grade it with the release that made it"
            )
        case {
            "phase": int(phase),
            "hunt": str() | None as hunt,
            "tasks": dict(tasks),
            "handed_out": dict(handed_out),
        }:
            return Submission(engine, phase, hunt, tasks, handed_out)
    raise CourseError(f"{MANIFEST} is damaged: copy it back from the folder that was set")
