"""Modules that stand in for the model's own, and call the kernels."""

import torch
from torch import Tensor, nn

from ...loading.loader import Model
from ...model.batch import Batch, dummy_batch
from ...model.kv_cache import KVCache
from ...model.llama import DecoderLayer, Llama, RMSNorm
from ...model.rope import Rotation
from .flash_attention import flash_attention
from .fused_kernels import norm_and_rotate, rms_norm, swiglu, write_kv
from .grid import FEW_ROWS, SPLIT_TOKENS


class TritonKVCache(KVCache):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        write_kv(k, v, *self.layers[layer], batch.slots)
        return flash_attention(q, *self.layers[layer], batch)


def merge(*projections: nn.Linear) -> nn.Linear:
    """Projections of the same input, as one."""
    weight = torch.cat([projection.weight for projection in projections])
    biases: list[Tensor] = [p.bias for p in projections if p.bias is not None]
    merged = nn.Linear(weight.shape[1], len(weight), bias=bool(biases), device="meta")
    merged.weight = nn.Parameter(weight, requires_grad=False)
    if biases:
        merged.bias = nn.Parameter(torch.cat(biases), requires_grad=False)
    return merged


class FusedNorm(nn.Module):
    def __init__(self, norm: RMSNorm) -> None:
        super().__init__()
        self.weight, self.eps = norm.weight, norm.eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class FusedAttention(nn.Module):
    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        old = layer.self_attn
        self.layer, self.head_dim = old.layer, old.head_dim
        self.num_kv_heads = old.k_proj.out_features // old.head_dim
        self.norm = FusedNorm(layer.input_layernorm)
        self.qkv_proj, self.o_proj = merge(old.q_proj, old.k_proj, old.v_proj), old.o_proj
        qk_norms: list[Tensor] = [*old.q_norm.parameters(), *old.k_norm.parameters()]
        self.qk_norms = nn.Buffer(torch.stack(qk_norms)) if qk_norms else None

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: KVCache) -> Tensor:
        qkv = self.qkv_proj(self.norm(x)).view(len(x), -1, self.head_dim)
        q, k, v = norm_and_rotate(qkv, self.num_kv_heads, self.qk_norms, self.norm.eps, rotation)
        out: Tensor = self.o_proj(cache.attend(self.layer, q, k, v, batch).flatten(-2))
        return out


class FusedMLP(nn.Module):
    def __init__(self, layer: DecoderLayer) -> None:
        super().__init__()
        old = layer.mlp
        self.norm = FusedNorm(layer.post_attention_layernorm)
        self.gate_up_proj, self.down_proj = merge(old.gate_proj, old.up_proj), old.down_proj

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down_proj(swiglu(self.gate_up_proj(self.norm(x))))
        return out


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
    """Replace layers one at a time, so that the weights are never all held twice."""
    if isinstance(model, Llama):  # another architecture keeps its layers, and gains only `attend`
        for index in range(len(model.layers)):
            model.layers[index] = FusedLayer(model.layers[index])  # type: ignore[arg-type]
        model.set_submodule("norm", FusedNorm(model.norm))


@torch.inference_mode()
def warm_up(model: Model, scratch: KVCache) -> None:
    """Run both sizes of attention tile now, split, so that no request waits for the compiler."""
    for num_tokens in 1, FEW_ROWS + 1:
        batch = dummy_batch(num_tokens, table_width=SPLIT_TOKENS + 1)
        model(batch.to(scratch.pool.device), scratch)
