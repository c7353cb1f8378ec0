"""Text and files that are out of the ordinary. See also test_folders.py and test_hub.py."""

from unittest.mock import Mock

import huggingface_hub
import pytest

from ..stepllm import TINY, Tokenizer
from ..stepllm.loading.hub import find_model
from ..stepllm.text.chat import ChatTemplate
from ..stepllm.text.detokenizer import Detokenizer
from .helpers import (
    tokenizer,
)
from .models import (
    SMOLLM2,
    from_hub,
)
from .test_text import stream


@pytest.mark.parametrize("run", [b"\xff", b"\xe7", b"\xf0\x9f\x90", "\ufffd".encode()])
def test_a_long_run_of_invalid_bytes_costs_no_more_for_each_than_a_short_one(run):
    counting = Tokenizer.load(TINY)
    lengths, decode = [], counting.decode
    counting.decode = lambda ids, *how: lengths.append(len(ids)) or decode(ids, *how)
    for count in range(200, 212):
        data = run * count + "熊".encode() + run * 40
        assert stream(data, using=counting)[-1] == data.decode(errors="replace")
    assert max(lengths) < 100


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("<|im_start|>", "ab"),
        ("b<|im_start|>c", "a"),
        ("<|im_start|>x", "abcd"),
        ("<|im_start|>c<|im_end|>", "ab"),
        ("start", "abcd"),  # a part of a token that is never shown
    ],
)
def test_stop_string_may_spell_out_special_tokens(stop, expected):
    token_ids = tokenizer().encode("ab<|im_start|>c<|im_end|>d")
    assert stream(token_ids, stop=[stop])[-1] == expected


def test_files_that_the_hub_cache_lacks_are_fetched_once(tmp_path, monkeypatch):
    from_hub(SMOLLM2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    try:
        huggingface_hub.snapshot_download(SMOLLM2, allow_patterns=["config.json", "tokenizer.json"])
    except OSError:
        pytest.skip("the hub is out of reach")
    folder = find_model(SMOLLM2, need_weights=False)
    assert ChatTemplate(folder, {}).source
    monkeypatch.setattr(huggingface_hub, "snapshot_download", again := Mock())
    assert find_model(SMOLLM2, need_weights=False) == folder and not again.called


def test_a_token_of_whole_characters_is_decoded_once_however_often_it_comes(monkeypatch):
    ours, calls = Tokenizer.load(TINY), []
    token_ids, decode = ours.encode("the fox and the panda ") * 20, ours.decode
    detokenizer = Detokenizer(ours, [], [])
    monkeypatch.setattr(ours, "decode", lambda ids: calls.append(ids) or decode(ids))
    for token_id in token_ids:
        detokenizer.add(token_id)
    assert detokenizer.text == "the fox and the panda " * 20
    assert len(calls) == len(set(token_ids))
