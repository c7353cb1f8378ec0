"""Each token goes to a few experts, and the result is that of `transformers`."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from ..stepllm import TINY, load_model
from ..stepllm.model.batch import indices
from ..stepllm.model.kv_cache import KVCache
from ..stepllm.model.llama import MLP
from ..stepllm.model.model_config import read_config
from ..stepllm.model.moe import MoE, sort_by_expert
from .helpers import batch_of, random_ids, random_tensor
from .models import (
    GRANITE_MOE,
    assert_refused,
    assert_same_chat,
    assert_same_when_cramped,
    edit_json,
    save_biased,
    save_random,
    slow,
)

MULTIPLIERS = {"embedding_multiplier": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.1}


def small_moe(num_experts, k, renormalize=True):
    sizes = {"hidden_size": 10, "expert_size": 7, "num_experts": num_experts}
    config = replace(read_config(TINY), experts_per_token=k, **sizes)
    moe = MoE(replace(config, renormalize_shares=renormalize), MLP).requires_grad_(False)
    for seed, parameter in enumerate(moe.parameters()):
        parameter.copy_(random_tensor(*parameter.shape, seed=seed) / 2)
    return moe


def count_rows(moe):
    """Each call of an expert from now on: its index, and its number of rows."""
    calls = []
    for index, expert in enumerate(moe.experts):
        expert.register_forward_hook(lambda _, x, y, index=index: calls.append((index, len(y))))
    return calls


def test_tasks_are_grouped_by_expert_and_an_idle_expert_gets_none():
    tasks, starts = sort_by_expert(indices([[3, 1], [1, 0], [1, 3]]), 5)
    groups = [set(tasks[start:end].tolist()) for start, end in pairwise(starts.tolist())]
    assert groups == [{3}, {1, 2, 4}, set(), {0, 5}, set()]


@pytest.mark.parametrize(("k", "renormalize"), [(1, False), (2, True), (3, False), (5, True)])
def test_a_token_gets_the_weighted_sum_of_its_best_experts(k, renormalize):
    moe, x = small_moe(5, k, renormalize), random_tensor(9, 10, seed=99)
    for token, result in zip(x, moe(x), strict=True):
        shares = (moe.router.weight @ token).softmax(dim=0)
        best = shares.argsort(descending=True)[:k]
        expected = sum(shares[e] * moe.experts[e](token) for e in best)
        assert_close(result, expected / (shares[best].sum() if renormalize else 1))


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_chosen_expert_runs_once_on_its_own_tokens_and_the_others_never(tokens):
    moe, x = small_moe(7, 2), random_tensor(tokens, 10, seed=99)
    calls, chosen = count_rows(moe), (x @ moe.router.weight.T).topk(2).indices
    moe(x)
    assert sorted(calls) == sorted(Counter(chosen.flatten().tolist()).items())


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "head_dim": 24}),
        ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("granitemoe", MULTIPLIERS | {"logits_scaling": 0.5, "tie_word_embeddings": True}),
        ("granitemoe", {"num_local_experts": 1, "num_experts_per_tok": 1}),
    ],
)
def test_random_checkpoint_equals_transformers_in_both_layouts(tmp_path, model_type, settings):
    published, stacked = tmp_path / "published", tmp_path / "stacked"
    reference = save_random(published, model_type, **settings)
    reference.save_pretrained(stacked, save_original_format=False)
    names = [load_file(folder / "model.safetensors").keys() for folder in (published, stacked)]
    assert names[0] != names[1]
    assert_same_when_cramped(published, reference)
    assert_same_when_cramped(stacked, reference)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe"])
def test_one_expert_may_get_every_token_and_another_none(tmp_path, model_type):
    assert_same_when_cramped(tmp_path, save_biased(tmp_path, model_type))
    model = load_model(tmp_path)
    calls = count_rows(model.layers[0].mlp)
    model(batch_of([random_ids(30)], [0]), KVCache(model.config, 4, 8, 0))
    assert calls[0] == (1, 30)


def test_published_qwen3_configs_count_the_experts_under_another_key(tmp_path):
    save_random(tmp_path, "qwen3_moe")
    saved = read_config(tmp_path)
    edit_json(tmp_path / "config.json", drop=["num_local_experts"], num_experts=7)
    assert read_config(tmp_path) == saved


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_experts_per_tok": 8}, ": num_experts_per_tok .* from 1 to 7"),
        ({"num_local_experts": 6}, "router.weight .* implies floats .6, 64"),
        ({"moe_intermediate_size": 20}, "experts.0.gate_proj.weight"),
        ({"mlp_only_layers": [1]}, "no tensor for layers.1.mlp.gate_proj"),
        ({"use_sliding_window": True, "sliding_window": 8}, "a sliding window"),
    ],
)
def test_config_that_does_not_fit_is_refused_by_name(tmp_path, changes, cause):
    save_random(tmp_path, "qwen3_moe")
    edit_json(tmp_path / "config.json", **changes)
    assert_refused(tmp_path, cause)


def test_a_token_that_is_nan_spoils_no_other():
    moe, x = small_moe(5, 2), random_tensor(4, 10, seed=99)
    expected = moe(x)
    x[0] = torch.nan
    assert_close(moe(x)[1:], expected[1:])


@slow
@pytest.mark.xdist_group("large")
def test_real_granite_chats_as_in_transformers():
    assert_same_chat(GRANITE_MOE)
