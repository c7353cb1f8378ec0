"""Modules that stand in for the model's own, and call the kernels.

A tensor on the CPU and a NumPy array can share their memory, so nothing is copied on the way.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..batch import Batch, indices
from ..embedding import Embedding
from ..kv_cache import KVCache
from ..llama import DecoderLayer
from ..loader import Model
from ..rope import Rotation
from .flash_attention import Layout
from .fused_kernels import attention_block, mlp_block, paged_attention
from .jit import Array, explain_the_wait, use_torch_threads
from .linear import Packed, linear, pack
from .simd import LANES
from .top_p import keep_top_p


class NumbaKVCache(KVCache):
    @cached_property
    def arrays(self) -> list[tuple[Array, Array]]:
        """Each layer's keys and values. Blocks only move whole, so the order within is ours."""
        *outer, block_size, num_kv_heads, head_dim = self.pool.shape
        pool = self.pool.numpy().reshape(*outer, num_kv_heads, block_size, head_dim)
        return [(keys, values) for keys, values in pool]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        qkv, slots = torch.cat([q, k, v], dim=1).numpy(), batch.slots.numpy()
        out = paged_attention(
            qkv, *self.arrays[layer], slots, layout_of(batch), use_torch_threads()
        )
        return torch.from_numpy(out).view(q.shape)


def layout_of(batch: Batch) -> Layout:
    return batch.query_starts.numpy(), batch.positions.numpy(), batch.block_tables.numpy()


def merge(*projections: nn.Linear) -> Packed:
    """Projections of the same input, as one."""
    biases = [projection.bias for projection in projections if projection.bias is not None]
    weight = torch.cat([projection.weight for projection in projections])
    return pack(weight, torch.cat(biases) if biases else None)


def floats(weight: Tensor) -> Array:
    return weight.float().numpy()


class PackedLinear(nn.Module):
    def __init__(self, packed: Packed) -> None:
        super().__init__()
        self.packed = packed

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(linear(x.numpy(), self.packed))


class PackedEmbedding(nn.Module):
    """Both directions read the packed table, so that there is only one copy of it."""

    def __init__(self, table: Embedding) -> None:
        super().__init__()
        self.packed = pack(table.weight)

    def forward(self, token_ids: Tensor) -> Tensor:
        use_torch_threads()  # every forward call begins here
        panel, lane = np.divmod(token_ids.numpy(), LANES)
        rows = self.packed[0][panel, :, lane]
        if rows.dtype == np.uint16:
            rows = (rows.astype(np.uint32) << 16).view(np.float32)
        return torch.from_numpy(rows)

    def logits(self, x: Tensor) -> Tensor:
        return torch.from_numpy(linear(x.numpy(), self.packed))


class FusedAttention(nn.Module):
    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        norm, old = layer.input_layernorm, layer.self_attn
        qk_norms = [floats(w) for w in (*old.q_norm.parameters(), *old.k_norm.parameters())]
        self.layer = old.layer
        self.weights = (
            floats(norm.weight),
            norm.eps,
            merge(old.q_proj, old.k_proj, old.v_proj),
            np.array(qk_norms, np.float32).reshape(-1, old.head_dim),
            merge(old.o_proj),
        )

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: NumbaKVCache) -> Tensor:
        cos, sin = rotation
        step = cos.numpy(), sin.numpy(), batch.slots.numpy(), layout_of(batch), use_torch_threads()
        return torch.from_numpy(
            attention_block(x.numpy(), self.weights, cache.arrays[self.layer], step)
        )


class FusedMLP(nn.Module):
    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        norm, old = layer.post_attention_layernorm, layer.mlp
        gate_up_proj = merge(old.gate_proj, old.up_proj)
        self.weights = floats(norm.weight), norm.eps, gate_up_proj, merge(old.down_proj)

    def forward(self, x: Tensor) -> Tensor:
        return torch.from_numpy(mlp_block(x.numpy(), self.weights))


class FusedLayer(nn.Module):
    """A decoder layer whose halves include their norms."""

    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        self.self_attn: nn.Module = FusedAttention(layer)
        self.mlp: nn.Module = FusedMLP(layer)

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: KVCache) -> Tensor:
        x += self.self_attn(x, rotation, batch, cache)
        x += self.mlp(x)
        return x


def fuse(model: Model) -> None:
    """Replace modules one at a time, so that the weights are never all held twice."""
    for index in range(len(model.layers)):
        layer = model.layers[index]
        if isinstance(layer, DecoderLayer):
            model.layers[index] = FusedLayer(layer)
            continue
        for name, module in list(layer.named_modules()):  # another architecture keeps its layers
            if isinstance(module, nn.Linear):
                layer.set_submodule(name, PackedLinear(merge(module)))
    table: Any = PackedEmbedding(model.embed_tokens)
    model.lm_head = table if model.config.tied_embeddings else PackedEmbedding(model.lm_head)  # type: ignore[assignment]
    model.embed_tokens = table
    model.float()  # what is left is small
    warm_up(model)


@torch.inference_mode()
def warm_up(model: Model) -> None:
    """Run one token now, so that no request waits for the compiler."""
    zero, table = indices([0]), torch.zeros(1, 1, dtype=torch.int32)
    batch = Batch(zero, zero, indices([0, 1]), zero, zero, indices([1]), table)
    with explain_the_wait():
        keep_top_p(model(batch, NumbaKVCache(model.config, 1, 1, 0)).softmax(dim=-1), [0.5])
