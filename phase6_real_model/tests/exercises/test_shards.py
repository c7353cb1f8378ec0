"""The index says which tensors a checkpoint has, and which file each comes from."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from ...stepllm.loading import checkpoint
from ..helpers import random_tensor

A, B, C, D, E = (random_tensor(2, 3, seed=seed) for seed in range(5))
STRAY = torch.zeros(2, 3)


def write(folder, files, index=None):
    for name, tensors in files.items():
        save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / name)
    if index is not None:
        text = json.dumps({"weight_map": index})
        (folder / "model.safetensors.index.json").write_text(text, encoding="utf-8")


def assert_weights(folder, expected):
    assert_close(checkpoint.read_weights(folder), expected, atol=0, rtol=0)


@pytest.fixture
def reads(monkeypatch):
    """The name of the file in each call of `read_shard`."""
    names, read_shard = [], checkpoint.read_shard

    def counted(path):
        names.append(Path(path).name)
        return read_shard(path)

    monkeypatch.setattr(checkpoint, "read_shard", counted)
    return names


@pytest.mark.parametrize("index", [None, {}])
def test_without_an_index_everything_is_in_one_file(tmp_path, reads, index):
    weights = {"model.a": A, "b": B.bfloat16(), "c": C.half()}
    write(tmp_path, {"model.safetensors": weights, "other.safetensors": {"d": STRAY}}, index)
    assert_weights(tmp_path, weights)
    assert reads == ["model.safetensors"]


def test_each_shard_is_read_once_in_whatever_order_the_index_names_them(tmp_path, reads):
    files = {"one": {"b": B, "e": E}, "two": {"c": C}, "three": {"a": A, "d": D}}
    index = {"a": "three", "b": "one", "c": "two", "d": "three", "e": "one"}
    write(tmp_path, files | {"model.safetensors": {"a": STRAY}}, index)
    assert_weights(tmp_path, {"a": A, "b": B, "c": C, "d": D, "e": E})
    assert sorted(reads) == sorted(files)


def test_tensor_that_the_index_leaves_out_or_puts_elsewhere_is_ignored(tmp_path):
    strays = dict.fromkeys(["a", "b", "c", "unlisted"], STRAY)
    files = {"one": strays | {"a": A}, "two": strays | {"b": B}, "three": strays | {"c": C}}
    write(tmp_path, files, {"a": "one", "b": "two", "c": "three"})
    assert_weights(tmp_path, {"a": A, "b": B, "c": C})


def test_index_decides_even_if_its_only_shard_is_model_safetensors(tmp_path):
    write(tmp_path, {"model.safetensors": {"a": A, "b": STRAY}}, {"a": "model.safetensors"})
    assert_weights(tmp_path, {"a": A})


@pytest.mark.parametrize("elsewhere", [{}, {"lost.weight": STRAY}])
def test_tensor_that_is_not_in_its_shard_is_refused_with_both_names(tmp_path, elsewhere):
    files = {"part-1": {"a": A} | elsewhere, "part-2": {"b": B}, "part-3": {"c": C} | elsewhere}
    write(tmp_path, files, {"a": "part-1", "b": "part-2", "lost.weight": "part-2", "c": "part-3"})
    with pytest.raises(ValueError) as refusal:
        checkpoint.read_weights(tmp_path)
    assert "lost.weight" in str(refusal.value) and "part-2" in str(refusal.value)
