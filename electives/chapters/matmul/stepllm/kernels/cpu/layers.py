"""Modules that stand in for the model's own, and call the kernels.

A tensor on the CPU and a NumPy array can share their memory, so nothing is copied on the way.
"""

import torch
from torch import Tensor, nn

from ...loading.loader import Model
from ...model.batch import dummy_batch
from ...model.embedding import Embedding
from ...model.kv_cache import KVCache
from .huge_pages import Arena
from .jit import explain_the_wait
from .linear import linear, pack, unpack_rows
from .top_p import keep_top_p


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
