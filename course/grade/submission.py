"""Read what a student handed in: a folder or a zip. It is only read, and a zip is not unpacked."""

import ast
import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from .. import CourseError
from ..homework.source import Function, digest, members
from ..homework.starter import FORMAT_VERSION, MANIFEST
from .copies import Copy, choose, find_copies
from .verbatim import parse

MAX_BYTES = 64 * 2**20
LITTER = {"__MACOSX", "__pycache__", "site-packages"}
ARCHIVES = ".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar"
Files = dict[str, bytes]
IsUntouched = Callable[[dict[str, Any], Files], bool]  # given a manifest's fields, and an engine
Listing = dict[PurePosixPath, tuple[int, Callable[[], bytes]]]  # each file's size, and its reader


@dataclass(frozen=True)
class Submission:
    engine: dict[str, bytes]  # the files under stepllm/
    handed_out: dict[str, str]  # see `fingerprints`
    phase: str = ""
    track: str = ""
    hunt: str | None = None
    release: str = ""  # the commit that it claims to be from, if any
    notes: tuple[str, ...] = ()  # on how it was found


def read_submission(path: Path) -> Submission:
    fields, engine, notes = find_engine(path, MANIFEST, _is_unanswered)
    match {"track": "", "release": None} | fields:
        case {"format_version": version} if version not in (1, FORMAT_VERSION):
            raise CourseError(
                f"{MANIFEST} has format version {version!r} and this grader reads up to "
                f"{FORMAT_VERSION}: grade it with the release that made it"
            )
        case {
            "release": str() | None as release,
            "phase": int() | str() as phase,
            "track": str(track),
            "hunt": str() | None as hunt,
            "handed_out": dict(handed_out),
        }:
            return Submission(engine, handed_out, str(phase), track, hunt, release or "", (*notes,))
    raise CourseError(f"{MANIFEST} is damaged: copy it back from the folder that was set")


def find_engine(
    path: Path, manifest_name: str, is_untouched: IsUntouched
) -> tuple[dict[str, Any], Files, list[str]]:
    """The manifest's fields, the files of the stepllm/ that goes with it, and notes for a report.

    `is_untouched` chooses among several copies. If it raises, the copy counts as worked on.
    """
    with _opened(path) as listing:
        return _find(listing, manifest_name, is_untouched)


def file_names(path: Path) -> set[str]:
    """Of the files at any depth, without their folders."""
    with _opened(path) as listing:
        return {name.name for name in listing}


def checksum(path: Path) -> str:
    """Changes when the submission does. It is empty if that cannot be read."""
    with suppress(Exception), _opened(path) as listing:
        whole, is_small = hashlib.sha256(), sum(size for size, _ in listing.values()) <= MAX_BYTES
        for name, (size, read) in sorted(listing.items()):
            whole.update(f"{str(name)!a} {size}".encode() + (read() if is_small else b""))
        return whole.hexdigest()[:16]
    return ""


@contextmanager
def _opened(path: Path) -> Iterator[Listing]:
    if path.is_dir():
        yield _list_folder(path)
        return
    if not path.exists():
        raise CourseError(f"{path} does not exist")
    try:
        with zipfile.ZipFile(path) as archive:
            yield _list_zip(archive)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise CourseError(f"{path.name} is neither a folder nor a readable zip: {error}") from None


def edits(engine: Files, handed_out: dict[str, str]) -> list[str]:
    """The definitions that are new or changed since they were handed out, as "file.py::name"."""
    return [
        f"{file}::{name}"
        for file, source in engine.items()
        if file.endswith(".py")
        for name, node in members(parse(source).body).items()
        if handed_out.get(f"{file}::{name}") != digest(node)
    ]


def is_stub(function: Function) -> bool:
    match function.body[1:] if ast.get_docstring(function) else function.body:
        case [ast.Raise(exc=ast.Name(id=name) | ast.Call(func=ast.Name(id=name)))]:
            return name == "NotImplementedError"
    return False


def _is_unanswered(fields: dict[str, Any], engine: Files) -> bool:
    if fields["hunt"]:
        return not edits(engine, fields["handed_out"])
    for target in (target for task in fields["tasks"].values() for target in task):
        file, _, name = target.partition("::")
        function = members(ast.parse(engine.get(file, b"")).body).get(name)
        if isinstance(function, Function) and not is_stub(function):
            return False
    return True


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


def _find(
    listing: Listing, manifest_name: str, is_untouched: IsUntouched
) -> tuple[dict[str, Any], Files, list[str]]:
    archives = ", ".join(str(name) for name in listing if name.name.lower().endswith(ARCHIVES))
    packed = (
        f"this holds an archive ({archives}), which the grader does not open: "
        "if the work is in there, unpack it and hand in the folder, zipped at most once"
    )
    copies = find_copies(listing, manifest_name)
    if not copies:
        if archives:
            raise CourseError(packed)
        if any(name.name == manifest_name for name in listing):
            raise CourseError(f"there is no stepllm folder beside {manifest_name}")
        raise CourseError(f"{manifest_name} is missing: copy it back from the folder that was set")

    def read(copy: Copy) -> Files:
        inner = {other.folder for other in copies if copy.folder in other.folder.parents}
        names = [n for n in listing if copy.folder in n.parents and inner.isdisjoint(n.parents)]
        if sum(listing[name][0] for name in names) > MAX_BYTES:
            raise CourseError(f"the stepllm folder is larger than {MAX_BYTES // 2**20} MiB")
        return {str(name.relative_to(copy.folder)): listing[name][1]() for name in names}

    def has_work(copy: Copy) -> bool:
        try:
            return not is_untouched(_read_manifest(listing, copy.manifest), read(copy))
        except Exception:  # no starter has a syntax error, or a damaged manifest
            return True

    copy, notes = choose(copies, has_work, read)
    if archives and not has_work(copy):
        notes.append(packed)
    return _read_manifest(listing, copy.manifest), read(copy), notes


def _read_manifest(listing: Listing, name: PurePosixPath) -> dict[str, Any]:
    size, read = listing[name]
    with suppress(ValueError, RecursionError):
        if size <= MAX_BYTES and isinstance(fields := json.loads(read()), dict):
            return fields
    raise CourseError(f"{name.name} is damaged: copy it back from the folder that was set")
