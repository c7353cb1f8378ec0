"""Keep the marks on disk as they come, so that Ctrl-C, a crash or a locked file loses none."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path


class Output:
    """A file that is written again after each submission."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.spare: Path | None = None  # takes its place while it cannot be written
        self.is_saved = True

    def save(self, write: Callable[[Path], None], is_last: bool) -> None:
        try:
            is_file = self.path.is_file() and self.path.parent != Path("/dev")  # as stdout may be
            if is_file or not self.path.exists():
                _replace(self.path.resolve(), write)
            elif is_last:  # a pipe or a terminal cannot take back what it was given
                write(self.path)
            self.is_saved = True
        except OSError as error:  # as when a spreadsheet holds it open on Windows
            self.spare = self.spare or Path(tempfile.mkdtemp(prefix="marks-"), self.path.name)
            _replace(self.spare, write)
            if self.is_saved or is_last:
                problem = f"cannot write {self.path} ({error.strerror or error})"
                print(f"warning: {problem}, so the marks are in {self.spare}", file=sys.stderr)
            self.is_saved = False


def _replace(path: Path, write: Callable[[Path], None]) -> None:
    """A reader finds the old file or the new one, and never half of either."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        write(draft)
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
