"""From a model's name to a folder on disk: bundled, local, or downloaded from Hugging Face."""

import re
from contextlib import suppress
from pathlib import Path

from .checkpoint import weight_files
from .model_config import read_config

TINY = Path(__file__).parent / "tiny"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
]


def find_model(name: str | Path, need_weights: bool = True) -> Path:
    if name in ("tiny", "tiny-draft"):
        return TINY.with_name(str(name))
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return folder
    if folder.exists():
        raise ValueError(f"{folder} is not a model folder: it has no config.json")
    if isinstance(name, Path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ValueError(f"the model folder {str(folder)!r} does not exist")
    return download(name, need_weights)


def download(name: str, need_weights: bool) -> Path:
    """Fetch only the files that we read. A model that is already here needs no network."""
    from huggingface_hub import snapshot_download  # slow to import, and often not needed

    def fetch(files: list[str], offline: bool = False) -> Path:
        try:
            return Path(snapshot_download(name, allow_patterns=files, local_files_only=offline))
        except Exception as error:  # the hub's and its HTTP client's errors share no base class
            cause = " ".join(str(error).split())[:200]
            raise ValueError(
                f"{name!r} is not a folder, and could not be downloaded from Hugging Face "
                f"(check the name, the network, and your access to it): {cause}"
            ) from error

    with suppress(ValueError):
        folder = fetch(["config.json", "tokenizer.json"], offline=True)
        needed = [folder / "config.json", folder / "tokenizer.json"]
        if all(path.is_file() for path in needed + (weight_files(folder) if need_weights else [])):
            return folder
    folder = fetch(SMALL_FILES)
    read_config(folder)  # refuse a model that we cannot run before fetching gigabytes of it
    return fetch([path.name for path in weight_files(folder)]) if need_weights else folder
