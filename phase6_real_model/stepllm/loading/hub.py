"""From a model's name to a folder on disk: bundled, local, or downloaded from Hugging Face."""

import re
from contextlib import suppress
from pathlib import Path

from ..model.model_config import read_config
from .checkpoint import INDEX, SINGLE, weight_files

TINY = Path(__file__).parents[1] / "tiny"
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "adapter_config.json"]
SMALL_FILES += ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
SMALL_FILES += ["chat_template.jinja", INDEX]


def find_model(name: str | Path, need_weights: bool = True, revision: str | None = None) -> Path:
    if name == "tiny":
        return TINY
    folder = Path(name).expanduser()
    if (folder / "config.json").is_file():
        return folder
    if folder.exists():
        raise ValueError(f"{folder} is not a model folder: it has no config.json")
    if isinstance(name, Path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ValueError(f"the model folder {str(folder)!r} does not exist")
    return download(name, need_weights, revision)


def download(name: str, need_weights: bool, revision: str | None = None) -> Path:
    """Fetch only the files that we read. A model that is already here needs no network."""
    import huggingface_hub as hub  # slow to import, and often not needed

    def fetch(files: list[str], revision: str | None, offline: bool = False) -> Path:
        try:
            return Path(
                hub.snapshot_download(
                    name, allow_patterns=files, revision=revision, local_files_only=offline
                )
            )
        except Exception as error:  # the hub's and its HTTP client's errors share no base class
            raise ValueError(
                f"{name!r} at the revision {revision or 'main'!r} could not be downloaded (check "
                f"the name, the network, and your access to it): {' '.join(str(error).split())}"
            ) from error

    with suppress(ValueError):
        folder = fetch(SMALL_FILES, revision, offline=True)
        weights = weight_files(folder) if need_weights else []
        if all(path.is_file() for path in [folder / "tokenizer.json", *weights]):
            return folder
    folder = fetch(SMALL_FILES, revision)  # named after its commit, from which the rest must come
    read_config(folder)  # refuse a model that we cannot run before fetching gigabytes of it
    if need_weights:
        fetch([SINGLE, *(path.name for path in weight_files(folder))], folder.name)
    return folder
