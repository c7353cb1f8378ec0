"""`MLP.forward` and `DecoderLayer.forward`."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from ...stepllm import TINY
from ...stepllm.model.llama import MLP, DecoderLayer
from ...stepllm.model.model_config import read_config
from ...stepllm.model.rope import frequencies, rotation_at
from .seeded import random_tensor

CONFIG = replace(read_config(TINY), hidden_size=16, intermediate_size=24, num_heads=2, head_dim=8)


def at(*positions):
    return rotation_at(torch.tensor(positions), frequencies(CONFIG))


@pytest.fixture
def layer():
    layer = DecoderLayer(CONFIG).requires_grad_(False)
    for number, weight in enumerate(layer.parameters(), start=1):
        weight.copy_(random_tensor(*weight.shape, seed=number) / weight.shape[-1] ** 0.5)
    layer.input_layernorm.weight += 1
    layer.post_attention_layernorm.weight += 1
    return layer


def test_gate_decides_how_much_of_the_other_projection_gets_through():
    mlp = MLP(replace(CONFIG, hidden_size=2, intermediate_size=1)).requires_grad_(False)
    mlp.gate_proj.weight.copy_(torch.tensor([[1, 0]]))
    mlp.up_proj.weight.copy_(torch.tensor([[0, 1]]))
    mlp.down_proj.weight.copy_(torch.tensor([[1], [-2]]))
    x = torch.tensor([[-50.0, 3], [-1, 1], [0, 3], [1, -1], [50, 3]])
    expected = [[0, 0], [-0.2689, 0.5379], [0, 0], [-0.7311, 1.4621], [150, -300]]
    assert_close(mlp(x), torch.tensor(expected), atol=1e-3, rtol=0)


def test_layer_with_nothing_to_add_passes_x_on_at_its_own_size(layer):
    layer.self_attn.o_proj.weight.zero_()
    layer.mlp.down_proj.weight.zero_()
    x = random_tensor(3, 16) * torch.tensor([[0.01], [1], [1000]])
    assert_close(layer(x.clone(), at(0, 1, 2)), x)


def test_attention_takes_the_rotation_that_the_layer_is_given(layer):
    x = random_tensor(4, 16)
    near, shifted, far = (
        layer(x.clone(), rotation) for rotation in (at(0, 1, 2, 3), at(5, 6, 7, 8), at(0, 3, 9, 30))
    )
    assert_close(shifted, near, atol=1e-3, rtol=0)
    assert not torch.allclose(far, near, atol=1e-3)


def test_each_sequence_of_a_batch_gets_what_it_would_alone(layer):
    x, rotation = random_tensor(3, 4, 16), at(0, 1, 2, 3)
    alone = [layer(sequence.clone(), rotation) for sequence in x]
    assert_close(layer(x, rotation), torch.stack(alone), atol=1e-3, rtol=0)
