"""Wrappers that put the ranks' partial results together, whichever kernels computed them."""

from typing import Any

import torch
from torch import Tensor, nn

from ..model.embedding import Embedding
from .group import Group
from .split import share


class RowParallel(nn.Module):
    """Wraps a module that ends in a row-split projection: attention, or an MLP."""

    def __init__(self, part: nn.Module, group: Group) -> None:
        super().__init__()
        self.part, self.group = part, group

    def forward(self, *inputs: Any) -> Tensor:
        """What the whole module would return, on every rank: [tokens, hidden]."""
        return self.group.all_reduce(self.part(*inputs))


class VocabParallel(nn.Module):
    """Wraps a table that has only this rank's share of the vocabulary."""

    def __init__(self, part: Embedding, group: Group, vocab_size: int) -> None:
        super().__init__()
        self.part, self.group = part, group
        self.shares = [share(vocab_size, rank, group.size) for rank in range(group.size)]

    def forward(self, token_ids: Tensor) -> Tensor:
        """One rank has a token's vector. The others add zeros."""
        mine = self.shares[self.group.rank]
        foreign = (token_ids < mine.start) | (token_ids >= mine.stop)
        vectors = self.part((token_ids - mine.start).masked_fill(foreign, 0))
        return self.group.all_reduce(vectors.masked_fill(foreign[:, None], 0))

    def logits(self, x: Tensor) -> Tensor:
        """Each rank scores its own tokens. The pieces must travel at one width."""
        scores, width = self.part.logits(x), max(map(len, self.shares))
        pieces = self.group.all_gather(nn.functional.pad(scores, (0, width - scores.shape[1])))
        return torch.cat([p[:, : len(s)] for p, s in zip(pieces, self.shares, strict=True)], dim=1)


def parallelize(model: Any, group: Group, vocab_size: int) -> None:
    """Make one rank's narrow model give the whole model's logits."""
    for layer in model.layers:
        layer.self_attn = RowParallel(layer.self_attn, group)
        layer.mlp = RowParallel(layer.mlp, group)
    model.embed_tokens = VocabParallel(model.embed_tokens, group, vocab_size)
    model.lm_head = VocabParallel(model.lm_head, group, vocab_size)
