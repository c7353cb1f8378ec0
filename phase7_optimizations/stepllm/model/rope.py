"""Rotary position embedding (RoPE): how attention learns where tokens are.

A head's vector is read as pairs of numbers, and each pair is turned like a clock hand, by an angle
that grows with the token's position. The dot product of a turned query and a turned key then
depends on how far apart the two tokens are, and not on where they stand.
"""

from typing import Any

import torch
from torch import Tensor

from .model_config import ModelConfig

Rotation = tuple[Tensor, Tensor]  # cosines and sines, each [..., tokens, 1, head_dim / 2]


def frequencies(config: ModelConfig) -> Tensor:
    """Radians per position for each pair: fast hands tell neighbours apart, slow ones reach far."""
    exponents = torch.arange(0, config.head_dim, 2, device="cpu").float() / config.head_dim
    speeds = torch.pow(config.rope_theta, exponents).reciprocal()
    return speeds if config.rope_scaling is None else stretch(speeds, config.rope_scaling)


def stretch(speeds: Tensor, scaling: dict[str, Any]) -> Tensor:
    """Slow the hands down, so that a longer text turns them no further than training did."""
    slowed: Tensor = speeds / scaling["factor"]
    if scaling["rope_type"] == "linear":
        return slowed
    # Llama 3 spares the hands that went round many times in training, and blends those between.
    turns = speeds * scaling["original_max_position_embeddings"] / (2 * torch.pi)
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(slowed, speeds, ((turns - low) / (high - low)).clamp(0, 1))


def rotation_at(positions: Tensor, speeds: Tensor) -> Rotation:
    """The turn for each position. Every layer and head shares it."""
    angles = positions[..., None, None] * speeds
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Turn x [..., tokens, heads, head_dim]. Element i is paired with element i + head_dim / 2."""
    cos, sin = rotation
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)
