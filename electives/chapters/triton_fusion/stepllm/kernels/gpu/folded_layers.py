"""The modules of `layers.py`, rewired for the folded kernels.

A layer's last addition belongs with the next layer's first norm. So a layer leaves it undone, and
hands on two tensors: x, and the update that is still to be added to it.
"""

from torch import Tensor, nn

from ...loading.loader import Model
from ...model.batch import Batch
from ...model.kv_cache import KVCache
from ...model.rope import Rotation
from . import layers
from .folded_kernels import add_and_norm, rotate_and_write
from .fused_kernels import write_kv
from .prefill_attention import prefill_attention

Stream = Tensor | tuple[Tensor, Tensor]  # x, or x and its update


class PrefillKVCache(KVCache):
    """For an architecture that keeps its own layers. Ours write to the pool themselves."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        write_kv(k, v, *self.layers[layer], batch.slots)
        return prefill_attention(q, *self.layers[layer], batch)


class FoldedAttention(nn.Module):
    def __init__(self, old: layers.FusedAttention) -> None:
        super().__init__()
        self.layer, self.head_dim, self.eps = old.layer, old.head_dim, old.norm.eps
        self.qkv_proj, self.qk_norms, self.o_proj = old.qkv_proj, old.qk_norms, old.o_proj

    def forward(self, x: Tensor, rotation: Rotation, batch: Batch, cache: KVCache) -> Tensor:
        qkv, pool = self.qkv_proj(x).view(len(x), -1, self.head_dim), cache.layers[self.layer]
        q = rotate_and_write(qkv, self.qk_norms, self.eps, rotation, pool, batch.slots)
        out: Tensor = self.o_proj(prefill_attention(q, *pool, batch).flatten(-2))
        return out


class FoldedLayer(nn.Module):
    """It takes the norms back from its halves, since here they also do the additions."""

    def __init__(self, old: layers.FusedLayer, is_last: bool) -> None:
        super().__init__()
        attention, mlp = old.self_attn, old.mlp
        assert isinstance(attention, layers.FusedAttention)
        assert isinstance(mlp, layers.FusedMLP | layers.NormedMoE)
        self.attention_norm, self.mlp_norm, self.is_last = attention.norm, mlp.norm, is_last
        mlp.set_submodule("norm", nn.Identity())
        self.self_attn: nn.Module = FoldedAttention(attention)
        self.mlp: nn.Module = mlp

    def forward(self, stream: Stream, rotation: Rotation, batch: Batch, cache: KVCache) -> Stream:
        if isinstance(stream, Tensor):  # the embeddings
            x, normed = stream, self.attention_norm(stream)
        else:
            x, update = stream
            normed = add_and_norm(x, update, self.attention_norm.weight, self.attention_norm.eps)
        update = self.self_attn(normed, rotation, batch, cache)
        update = self.mlp(add_and_norm(x, update, self.mlp_norm.weight, self.mlp_norm.eps))
        return x.add_(update) if self.is_last else (x, update)


def fuse(model: Model) -> None:
    layers.fuse(model)
    for index, layer in enumerate(list(model.layers)):
        if isinstance(layer, layers.FusedLayer):
            model.layers[index] = FoldedLayer(layer, is_last=index == len(model.layers) - 1)
