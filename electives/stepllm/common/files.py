"""Reading a model's small files, with errors that say which file and what is wrong with it."""

import json
from pathlib import Path
from typing import Any


def refuse_lfs_pointer(path: Path) -> None:
    """A clone made without Git LFS has a few lines of text where each large file should be."""
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise ValueError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull")


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file. Most of these files are optional, so a missing one is empty."""
    if not path.is_file():
        return {}
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} should hold a JSON object, not a {type(content).__name__}")
    return content
