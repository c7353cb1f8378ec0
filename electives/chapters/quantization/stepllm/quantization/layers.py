"""Modules that hold codes where the model's own hold weights.

These are the definition. They save memory but no time, as they rebuild the weights in every call.
"""

import torch
from torch import Tensor, nn

from .rounding import dequantize


class QuantizedLinear(nn.Module):
    def __init__(self, codes: Tensor, scales: Tensor, inputs: int, bias: Tensor | None) -> None:
        super().__init__()
        self.in_features = inputs
        self.codes = nn.Parameter(codes, requires_grad=False)
        self.scales = nn.Parameter(scales, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = dequantize(self.codes, self.scales, self.in_features)
        return nn.functional.linear(x, weight.to(x.dtype), self.bias)


class QuantizedEmbedding(nn.Module):
    """On the way out a table is a linear layer. On the way in, we rebuild a few of its rows."""

    def __init__(self, table: QuantizedLinear, dtype: torch.dtype) -> None:
        super().__init__()
        self.table, self.dtype = table, dtype

    def forward(self, token_ids: Tensor) -> Tensor:
        codes, scales = self.table.codes[token_ids], self.table.scales[token_ids]
        vectors = dequantize(codes, scales, self.table.in_features)
        return vectors.to(self.dtype).contiguous()  # kernels will add to them in place

    def logits(self, x: Tensor) -> Tensor:
        return self.table.forward(x)
