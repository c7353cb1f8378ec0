"""Projections of the same input, as one. Every backend does this, to either kind of layer."""

import torch
from torch import Tensor, nn

from ..quantization.layers import QuantizedLinear

Linear = nn.Linear | QuantizedLinear


def merge(*projections: Linear) -> Linear:
    """All of a layer's tensors have one entry for each output, so they simply go end to end."""

    def joined(name: str) -> Tensor:
        return torch.cat([projection.get_parameter(name) for projection in projections])

    first = projections[0]
    bias = None if first.bias is None else nn.Parameter(joined("bias"), requires_grad=False)
    if isinstance(first, QuantizedLinear):
        return QuantizedLinear(joined("codes"), joined("scales"), first.in_features, bias)
    weight = nn.Parameter(joined("weight"), requires_grad=False)
    merged = nn.Linear(first.in_features, len(weight), device="meta")
    merged.weight, merged.bias = weight, bias  # type: ignore[assignment]
    return merged
