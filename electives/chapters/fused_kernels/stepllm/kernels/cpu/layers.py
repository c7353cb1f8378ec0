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
from ...model.llama import MLP, DecoderLayer
from ...model.rope import Rotation
from .flash_attention import Layout, paged_attention
from .fused_kernels import Step, attention_block, mlp_block
from .huge_pages import Arena
from .jit import Array, explain_the_wait
from .linear import Packed, linear, pack, unpack_rows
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
        self._step: tuple[Batch, Rotation, Step] | None = None

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        qkv, slots = torch.cat([q, k, v], dim=1).numpy(), batch.slots.numpy()
        out = paged_attention(
            qkv, *self.arrays[layer], slots, layout_of(batch), torch.get_num_threads()
        )
        return torch.from_numpy(out).view(q.shape)

    def step(self, rotation: Rotation, batch: Batch) -> Step:
        """What every layer needs to know of the batch. The first converts it for the rest."""
        if self._step is None or self._step[0] is not batch or self._step[1] is not rotation:
            cos, sin = rotation[0].numpy(), rotation[1].numpy()
            step = cos, sin, batch.slots.numpy(), layout_of(batch), torch.get_num_threads()
            self._step = batch, rotation, step
        return self._step[2]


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


def merge(arena: Arena, *projections: nn.Linear) -> Packed:
    """Projections of the same input, as one."""
    biases: list[Tensor] = [each.bias for each in projections if each.bias is not None]
    weight = torch.cat([each.weight for each in projections])
    return pack(weight, torch.cat(biases) if biases else None, arena)


def floats(weight: Tensor) -> Array:
    return weight.float().numpy()


class FusedAttention(nn.Module):
    def __init__(self, layer: DecoderLayer, arena: Arena) -> None:
        super().__init__()
        norm, old = layer.input_layernorm, layer.self_attn
        qk_norms = [floats(w) for w in (*old.q_norm.parameters(), *old.k_norm.parameters())]
        self.layer = old.layer
        self.weights = (
            floats(norm.weight),
            norm.eps,
            merge(arena, old.q_proj, old.k_proj, old.v_proj),
            np.array(qk_norms, np.float32).reshape(-1, old.head_dim),
            merge(arena, old.o_proj),
        )

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: NumbaKVCache) -> Tensor:
        arrays, step = cache.arrays[self.layer], cache.step(rotation, batch)
        return torch.from_numpy(attention_block(x.numpy(), self.weights, arrays, step))


class FusedMLP(nn.Module):
    def __init__(self, layer: DecoderLayer, arena: Arena) -> None:
        super().__init__()
        norm, old = layer.post_attention_layernorm, layer.mlp
        assert isinstance(old, MLP)
        gate_up_proj = merge(arena, old.gate_proj, old.up_proj)
        self.weights = floats(norm.weight), norm.eps, gate_up_proj, merge(arena, old.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(mlp_block(x.numpy(), self.weights))


class FusedLayer(nn.Module):
    """A decoder layer whose halves include their norms."""

    def __init__(self, layer: DecoderLayer, arena: Arena) -> None:
        super().__init__()
        self.self_attn: nn.Module = FusedAttention(layer, arena)
        self.mlp: nn.Module = FusedMLP(layer, arena)

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: NumbaKVCache) -> Tensor:
        attention, mlp = self.self_attn, self.mlp
        if not (isinstance(attention, FusedAttention) and isinstance(mlp, FusedMLP)):  # if wrapped
            x.add_(attention(x, rotation, batch, cache))
            return x.add_(mlp(x))
        # The weights have swept PyTorch's code out of the CPU's cache, which makes even adding two
        # tensors dear. NumPy has far less code to fetch.
        rows, arrays = x.numpy(), cache.arrays[attention.layer]
        rows += attention_block(rows, attention.weights, arrays, cache.step(rotation, batch))
        rows += mlp_block(rows, mlp.weights)
        return x


def pack_linears(layer: nn.Module, arena: Arena) -> None:
    for name, module in list(layer.named_modules()):
        if isinstance(module, nn.Linear):
            layer.set_submodule(name, PackedLinear(module, arena))


def fuse(model: Model) -> None:
    """One layer at a time, so that the weights are never all held twice."""
    arena = Arena()
    for index in range(len(model.layers)):
        layer = model.layers[index]
        if isinstance(layer, DecoderLayer) and isinstance(layer.mlp, MLP):
            model.layers[index] = FusedLayer(layer, arena)
        else:  # another kind of layer stays as it is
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
