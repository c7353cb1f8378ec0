"""What needs neither a GPU nor Triton. The kernels' own tests are in `test_triton_kernels.py`."""

import math
import random
import sys
from types import SimpleNamespace

import pytest
import torch

from ..stepllm import LLM, load_model
from ..stepllm.kernels.gpu.grid import count_splits, count_tiles
from ..stepllm.model.batch import build_batch
from ..stepllm.model.kv_cache import KVCache
from ..stepllm.model.llama import Operations
from ..stepllm.scheduling.plan import Chunk
from ..stepllm.scheduling.request import Table
from .helpers import SEED


@pytest.mark.parametrize("rows", [16, 64])
def test_every_query_has_a_tile_and_each_request_wastes_at_most_one(rows):
    rng = random.Random(SEED)
    for _ in range(200):
        lengths = [1, rows - 1, rows, rows + 1, rng.randint(1, 300)]
        chunks = rng.choices(lengths, k=rng.randint(1, 9))
        tiles = count_tiles(sum(chunks), len(chunks), rows)
        first_of_last = sum(chunks[:-1]) // rows + len(chunks) - 1
        assert tiles >= first_of_last + math.ceil(chunks[-1] / rows)
        assert tiles <= sum(math.ceil(chunk / rows) for chunk in chunks) + len(chunks)


@pytest.mark.parametrize(
    ("programs", "longest", "splits"),
    [
        (8, 1, 1),
        (8, 256, 1),
        (8, 257, 2),
        (8, 2000, 8),
        (8, 9000, 16),
        (100, 9000, 5),
        (600, 9000, 1),
    ],
)
def test_keys_are_split_while_the_gpu_has_room_and_pieces_stay_long(programs, longest, splits):
    assert count_splits(programs, longest) == splits


def test_every_layer_calls_the_operations_that_were_installed_and_the_logits_stay():
    calls = []

    class Counted(Operations):
        def swiglu(self, gate_up):
            calls.append(len(gate_up))
            return super().swiglu(gate_up)

    plain, merged = load_model(), load_model()
    Counted().install(merged)
    batch = build_batch(
        [
            Chunk(
                SimpleNamespace(blocks=[0], table=Table([], b""), token_ids=[7, 8, 9]), 0, [7, 8, 9]
            )
        ],
        16,
    )
    logits = [m(batch, KVCache(m.config, 16, 1, 0)) for m in (plain, merged)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert calls == [3] * plain.config.num_layers
    sizes = [sum(p.numel() for p in m.parameters()) for m in (plain, merged)]
    assert sizes[0] == sizes[1]  # merging keeps no weight twice


def test_flash_attn_names_all_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(ValueError, match="256, not 16.*not float32.*a GPU.*flash-attn package"):
        LLM(attention_backend="flash_attn", device="cpu")


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ValueError, match="needs the triton package"):
        LLM(attention_backend="triton", device="cpu")
