"""The way into the model and the way out: one table with a vector for every token.

Going in, a token id picks a row. Coming out, a vector is compared with every row, and the dot
products (the logits) say how well each token would fit next.
"""

import torch
from torch import Tensor, nn


class Embedding(nn.Module):
    def __init__(self, vocab_size: int, hidden_size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(vocab_size, hidden_size))

    def forward(self, token_ids: Tensor) -> Tensor:
        """Look up each token's vector: [...] -> [..., hidden]."""
        return self.weight[token_ids]

    def logits(self, x: Tensor) -> Tensor:
        """Score each vector against every token's: [..., hidden] -> [..., vocab]."""
        return x @ self.weight.T


def output_table(table: Embedding, tied: bool) -> Embedding:
    """Small models use the same table on the way out. Larger ones can afford a second."""
    return table if tied else Embedding(*table.weight.shape)
