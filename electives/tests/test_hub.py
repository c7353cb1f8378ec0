"""Downloads, against a hub of our own: what is fetched, and what a silent hub can hold up."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from ..stepllm import TINY
from ..stepllm.loading.checkpoint import SINGLE
from ..stepllm.loading.hub import SMALL_FILES, find_model
from .helpers import oracle
from .models import assert_refused, assert_same_model, copy_of_tiny, save_random

NAME, COMMIT = "someone/stories", "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.asked.append(path)
        if hub.silent:
            hub.closing.wait()
            return
        if "/resolve/" in path:
            body = (hub.model / path.rpartition("/")[2]).read_bytes()
        elif "/tree/" in path:
            files = [
                {"path": file.name, "size": file.stat().st_size} for file in hub.model.iterdir()
            ]
            body = json.dumps([file | {"type": "file", "oid": COMMIT} for file in files]).encode()
        else:
            body = json.dumps({"id": NAME, "sha": COMMIT}).encode()
        self.send_response(403 if path.endswith(hub.denied) else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub.model`, which is cached in `hub.snapshot`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.model, hub.asked, hub.silent, hub.denied = copy_of_tiny(tmp_path), [], False, ()
        hub.snapshot = tmp_path / "hub" / "models--someone--stories" / "snapshots" / COMMIT
        hub.closing, url = threading.Event(), f"http://127.0.0.1:{hub.server_port}"
        settings = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": False}
        settings |= {"ENDPOINT": url, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()  # the next one reads the environment again
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.closing.set()
        hub.shutdown()
        huggingface_hub.close_session()


def cache_as_transformers_does(hub, *left_out):
    """The files and the branch's commit, with no list of what else the model has."""
    shutil.copytree(hub.model, hub.snapshot, ignore=shutil.ignore_patterns(*left_out))
    (hub.snapshot.parents[1] / "refs").mkdir()
    (hub.snapshot.parents[1] / "refs" / "main").write_text(COMMIT, encoding="utf-8")


def test_shards_are_downloaded_once_and_other_files_never(hub):
    (hub.model / "model.safetensors").unlink()
    reference = save_random(hub.model, "llama", max_shard_size="110KB")
    (hub.model / "consolidated.safetensors").write_bytes(b"another copy")
    assert_same_model(find_model(NAME), reference)
    assert not (hub.snapshot / "consolidated.safetensors").exists()
    hub.asked.clear()
    assert find_model(NAME) == hub.snapshot and not hub.asked


def test_one_file_beside_an_index_is_the_one_that_is_downloaded(hub):
    index = json.dumps({"weight_map": {"a": "old.safetensors"}})
    (hub.model / "model.safetensors.index.json").write_text(index, encoding="utf-8")
    (hub.model / "old.safetensors").write_bytes(b"old")
    assert_same_model(find_model(NAME), oracle())
    assert not (hub.snapshot / "old.safetensors").exists()


def test_model_that_is_cached_whole_asks_the_hub_nothing(hub):
    cache_as_transformers_does(hub)
    assert find_model(NAME) == hub.snapshot and not hub.asked


@pytest.mark.parametrize("file", [f for f in [*SMALL_FILES, SINGLE] if (TINY / f).exists()])
def test_file_that_another_program_left_out_is_fetched(hub, file):
    cache_as_transformers_does(hub, file)
    assert (find_model(NAME) / file).read_bytes() == (hub.model / file).read_bytes()


def test_model_that_may_be_whole_loads_after_one_question_to_a_silent_hub(hub):
    cache_as_transformers_does(hub, "generation_config.json")
    hub.silent = True
    with pytest.warns(UserWarning, match="may lack.*generation_config.json.*timed out"):
        assert find_model(NAME) == hub.snapshot
    assert len(hub.asked) == 1


def test_silent_hub_is_reported_when_something_must_be_downloaded(hub, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    hub.silent = True
    assert_refused(NAME, "could not be downloaded.*timed out")
    cache_as_transformers_does(hub, "model.safetensors")
    assert_refused(NAME, "lacks.*model.safetensors.*could not be downloaded.*timed out")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_refused(NAME, "lacks.*model.safetensors.*could not be downloaded.*offline")


@pytest.mark.parametrize("file", ["generation_config.json", "model.safetensors"])
def test_download_that_broke_off_is_never_taken_for_the_model(hub, file):
    hub.denied = file
    for _ in range(2):
        assert_refused(NAME, "denies access")
    hub.denied = ()
    assert (find_model(NAME) / file).is_file()


@pytest.mark.parametrize("cached", [[], ["config.json"], ["config.json", "tokenizer.json"]])
def test_adapter_on_the_hub_is_refused_before_any_weights_are_fetched(hub, cached):
    (hub.model / "adapter_config.json").write_text("{}", encoding="utf-8")
    huggingface_hub.snapshot_download(NAME, allow_patterns=cached)
    assert_refused(NAME, "PEFT adapter")
    assert not (hub.snapshot / "model.safetensors").exists()
