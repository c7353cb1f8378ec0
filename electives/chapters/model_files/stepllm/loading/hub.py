"""From a model's name to a folder on disk: bundled, local, or downloaded from Hugging Face."""

import re
import warnings
from contextlib import suppress
from pathlib import Path

from ..common.files import read_json
from ..model.model_config import read_config
from .checkpoint import INDEX, SINGLE, refuse_adapter, weight_files

TINY = Path(__file__).parents[1] / "tiny"
SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json", "adapter_config.json"]
SMALL_FILES += ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
SMALL_FILES += ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
NO_GGUF = "GGUF is not supported, so name the safetensors model that it was made from"


def find_model(name: str | Path, need_weights: bool = True, revision: str | None = None) -> Path:
    if name == "tiny":
        return TINY
    folder = Path(name).expanduser()
    refuse_adapter(folder)
    if (folder / "config.json").is_file():
        return folder
    if folder.suffix.lower() == ".gguf" or any(folder.glob("*.gguf")):
        raise ValueError(f"{name}: {NO_GGUF}")
    if folder.exists():
        raise ValueError(f"{folder} is not a model folder: it has no config.json")
    if isinstance(name, Path) or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ValueError(f"the model folder {str(folder)!r} does not exist")
    return download(name, need_weights, revision)


def download(name: str, need_weights: bool, revision: str | None = None) -> Path:
    """Fetch only the files that we read. A model that is already here needs no network."""
    import huggingface_hub as hub  # slow to import, and often not needed

    try:
        cached = hub.hf_hub_download(name, "config.json", revision=revision, local_files_only=True)
        folder = Path(cached).parent  # named after its commit, from which the rest must come too
    except (OSError, ValueError):
        version = f" at the revision {revision!r}" if revision else ""
        folder = fetch(name, SMALL_FILES, revision, f"{name!r}{version} is not a folder")
    if not listing(name, folder) and (doubts := never_asked_for(name, folder)):
        try:
            fetch(name, SMALL_FILES, folder.name, f"{name!r} may lack {doubts}", seconds=2)
        except ValueError as error:  # many models have no such file, so this one may be whole
            warnings.warn(str(error), stacklevel=1)
    while True:
        refuse_adapter(folder)
        if not (folder / "config.json").is_file():
            raise ValueError(f"{name!r} has no config.json. If it holds .gguf files: {NO_GGUF}")
        read_config(folder)  # refuse a model that we cannot run before fetching gigabytes of it
        if not (missing := next_files(name, folder, need_weights)):
            return folder
        problem = f"{name!r} lacks {missing} in {folder}"
        fetch(name, missing, folder.name, problem)
        if next_files(name, folder, need_weights) == missing:  # offline, a fetch does nothing
            raise ValueError(f"{problem}, and could not be downloaded: Hugging Face is offline")


def next_files(name: str, folder: Path, need_weights: bool) -> list[str]:
    """What the model has, we read, and the cache lacks: the small files first, then the weights."""
    listed = listing(name, folder)
    weights = [path.name for path in weight_files(folder)]
    if SINGLE in listed or (folder / SINGLE).is_file():
        stages = [SMALL_FILES, [SINGLE]]
    else:
        stages = [SMALL_FILES, [INDEX], weights]
    for files in stages if need_weights else [SMALL_FILES]:
        if missing := [f for f in files if f in (listed or weights) and not (folder / f).is_file()]:
            return missing
    return []


def listing(name: str, folder: Path) -> list[str]:
    """All of the model's files, if known. Our downloads keep this list; `transformers`' may not."""
    import huggingface_hub as hub

    try:
        return [file.path for file in hub.get_cached_repo_tree(name, revision=folder.name)]
    except hub.errors.CachedRepoTreeNotFoundError:
        return []


def never_asked_for(name: str, folder: Path) -> list[str]:
    """The usual files of which the cache has neither a copy, nor a note that there is none."""
    import huggingface_hub as hub

    usual = ["generation_config.json", "tokenizer.json"]
    inline = read_json(folder / "tokenizer_config.json").get("chat_template")
    usual += [] if inline else ["tokenizer_config.json", "chat_template.jinja"]
    return [f for f in usual if hub.try_to_load_from_cache(name, f, revision=folder.name) is None]


def fetch(
    name: str, files: list[str], revision: str | None, problem: str, seconds: float | None = None
) -> Path:
    import huggingface_hub as hub

    try:
        # A download would wait for ever on a hub that is silent, so see first that it answers.
        with suppress(hub.errors.OfflineModeIsEnabled):
            timeout = seconds or hub.constants.HF_HUB_ETAG_TIMEOUT
            hub.model_info(name, revision=revision or "main", timeout=timeout)
        return Path(hub.snapshot_download(name, allow_patterns=files, revision=revision))
    except Exception as error:  # the hub's and its HTTP client's errors share no base class
        raise ValueError(f"{problem}, and {why_not(error)}") from error


def why_not(error: BaseException) -> str:
    for cause in error, error.__cause__:
        if getattr(getattr(cause, "response", None), "status_code", None) in (401, 403):
            return (
                "Hugging Face denies access to it. Check the name. If it is gated or private, "
                "accept its terms on its page and log in: hf auth login"
            )
    return (
        "could not be downloaded from Hugging Face (check the name, the network, and your access "
        f"to it): {' '.join(str(error).split())}"
    )
