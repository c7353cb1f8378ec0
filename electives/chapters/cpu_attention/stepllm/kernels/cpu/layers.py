"""Modules that stand in for the model's own, and call the kernels.

A tensor on the CPU and a NumPy array can share their memory, so nothing is copied on the way.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...loading.loader import Model
from ...model.batch import Batch, dummy_batch
from ...model.embedding import Embedding
from ...model.kv_cache import KVCache
from .flash_attention import Layout, paged_attention
from .huge_pages import Arena
from .jit import explain_the_wait
from .linear import linear, pack, unpack_rows
from .top_p import keep_top_p


class NumbaKVCache(KVCache):
    def __init__(self, *settings: Any) -> None:
        super().__init__(*settings)
        # Blocks only ever move whole, so the order within one is ours to choose.
        *outer, block_size, num_kv_heads, head_dim = self.pool.shape
        pool = Arena().empty((*outer, num_kv_heads, block_size, head_dim), np.float32)
        self.pool = torch.from_numpy(pool).view(self.pool.shape)
        self.layers = [(keys, values) for keys, values in self.pool]
        self.arrays = [(keys, values) for keys, values in pool]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        qkv, slots = torch.cat([q, k, v], dim=1).numpy(), batch.slots.numpy()
        out = paged_attention(
            qkv, *self.arrays[layer], slots, layout_of(batch), torch.get_num_threads()
        )
        return torch.from_numpy(out).view(q.shape)


def layout_of(batch: Batch) -> Layout:
    return batch.query_starts.numpy(), batch.positions.numpy(), batch.block_tables.numpy()


class PackedLinear(nn.Module):
    def __init__(self, old: nn.Linear, arena: Arena) -> None:
        super().__init__()
        self.packed = pack(old.weight, old.bias, arena)

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(linear(x.numpy(), self.packed))


class PackedEmbedding(nn.Module):
    """Both directions read the packed table, so that there is only one copy of it."""

    def __init__(self, table: Embedding) -> None:
        super().__init__()
        self.packed = pack(table.weight)

    def forward(self, token_ids: Tensor) -> Tensor:
        return torch.from_numpy(unpack_rows(self.packed[0], token_ids.numpy()))

    def logits(self, x: Tensor) -> Tensor:
        return torch.from_numpy(linear(x.numpy(), self.packed))


def pack_linears(layer: nn.Module, arena: Arena) -> None:
    for name, module in list(layer.named_modules()):
        if isinstance(module, nn.Linear):
            layer.set_submodule(name, PackedLinear(module, arena))


def fuse(model: Model) -> None:
    """One layer at a time, so that the weights are never all held twice."""
    arena = Arena()
    for layer in model.layers:
        pack_linears(layer, arena)
    table, tied = PackedEmbedding(model.embed_tokens), model.config.tied_embeddings
    model.set_submodule("lm_head", table if tied else PackedEmbedding(model.lm_head))
    model.set_submodule("embed_tokens", table)
    model.float()  # what is left is small


@torch.inference_mode()
def warm_up(model: Model, scratch: KVCache) -> None:
    """Run one token now, so that no request waits for the compiler."""
    with explain_the_wait():
        logits = model(dummy_batch(), scratch)
        keep_top_p(logits.softmax(dim=-1), [0.5])
