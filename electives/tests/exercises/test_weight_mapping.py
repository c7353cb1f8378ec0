"""GPT-2's tensors get the names and the shapes of our parameters."""

import pytest
import torch
from torch.testing import assert_close

from ...stepllm.model.gpt2 import GPT2
from ..helpers import random_tensor


def test_tables_and_the_head_are_not_transposed():
    tokens, positions, head = (random_tensor(5, 3, seed=seed) for seed in range(3))
    stored = {"transformer.wte.weight": tokens, "transformer.wpe.weight": positions}
    expected = {"embed_tokens.weight": tokens, "embed_positions.weight": positions}
    untied = {"lm_head.weight": head}
    assert_close(GPT2.rename(stored | untied), expected | untied)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("transformer.h.0.attn.c_proj.bias", "layers.0.self_attn.o_proj.bias"),
        ("h.3.mlp.c_fc.bias", "layers.3.mlp.up_proj.bias"),
        ("h.3.ln_10.weight", "layers.3.ln_10.weight"),
        ("branch.wte_scale", "branch.wte_scale"),
        ("extra.transformer.ln_f.bias", "extra.transformer.norm.bias"),
        ("transformer.score.bias", "score.bias"),
    ],
)
def test_only_whole_parts_are_translated_and_only_a_leading_prefix_is_dropped(theirs, ours):
    vector = random_tensor(3)
    assert_close(GPT2.rename({theirs: vector}), {ours: vector})


def test_each_layers_c_attn_gives_way_to_its_own_three_projections():
    weight, bias = torch.tensor([[1, 2, 3, 4, 5, 6], [7, 8, 9, 10, 11, 12.0]]), torch.arange(6.0)
    thirds = {
        "q_proj.weight": [[1, 7], [2, 8]],
        "k_proj.weight": [[3, 9], [4, 10]],
        "v_proj.weight": [[5, 11], [6, 12]],
        "q_proj.bias": [0, 1],
        "k_proj.bias": [2, 3],
        "v_proj.bias": [4, 5],
    }
    stored, expected = {}, {}
    for layer in 0, 1, 10:
        stored[f"transformer.h.{layer}.attn.c_attn.bias"] = bias + 100 * layer
        stored[f"transformer.h.{layer}.attn.c_attn.weight"] = weight + 100 * layer
        for name, third in thirds.items():
            expected[f"layers.{layer}.self_attn.{name}"] = torch.tensor(third) + 100.0 * layer
    assert_close(GPT2.rename(stored), expected)


def test_mask_that_old_checkpoints_store_does_no_harm():
    matrix, mask = random_tensor(3, 5), torch.ones(1, 1, 4, 4).tril()
    ours = GPT2.rename({"h.0.attn.bias": mask, "h.0.mlp.c_fc.weight": matrix})
    assert_close(ours["layers.0.mlp.up_proj.weight"], matrix.T)
    assert ours.keys() <= {"layers.0.self_attn.bias", "layers.0.mlp.up_proj.weight"}
