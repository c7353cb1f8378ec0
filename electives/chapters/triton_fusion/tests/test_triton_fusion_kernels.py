"""The kernels of "triton_fused" beside float64 or the kernels that they replace, and its engine.

These run on a GPU, or under TRITON_INTERPRET=1. `test_triton_fusion.py` starts the latter.
"""

import json

import pytest
import torch

from ..stepllm.model.batch import indices
from ..stepllm.model.rope import rotation_at
from .test_triton_kernels import (
    CAN_RUN,
    DEVICE,
    FULL,
    HALF,
    MIXED,
    ON_GPU,
    assert_like_reference,
    assert_near,
    exact_attention,
    exact_norm,
    padded_case,
    paged_case,
    randn,
)

pytestmark = pytest.mark.skipif(not CAN_RUN, reason="needs Triton, on a GPU or interpreted")

if CAN_RUN:
    from ..stepllm.kernels.gpu import prefill_attention as prefill
    from ..stepllm.kernels.gpu.folded_kernels import add_and_norm, rotate_and_write
    from ..stepllm.kernels.gpu.fused_kernels import norm_and_rotate
    from ..stepllm.kernels.gpu.prefill_attention import prefill_attention


@pytest.mark.parametrize("dtype, scale", [(FULL, 0.1), (HALF, 1000)])
def test_the_update_is_added_in_place_and_the_sum_is_normalised(dtype, scale):
    (x, update), weight = randn(2, 3, 576, dtype=dtype) * scale, randn(576, dtype=dtype)
    total, kept = x + update, update.clone()
    assert_near(add_and_norm(x, update, weight, 0.01), exact_norm(total, weight))
    assert torch.equal(x, total) and torch.equal(update, kept)


@pytest.mark.parametrize(
    "heads, kv_heads, head_dim, norm, dtype", [(15, 3, 128, True, HALF), (4, 2, 24, False, FULL)]
)
def test_rotated_keys_and_plain_values_go_to_their_slots(heads, kv_heads, head_dim, norm, dtype):
    qkv = randn(3, heads + 2 * kv_heads, head_dim, dtype=dtype)
    weights = randn(2, head_dim, dtype=dtype) if norm else None
    rotation = rotation_at(indices([0, 5, 900]).to(DEVICE), randn(head_dim // 2))
    slots, pool = indices([7, 0, 13]).to(DEVICE), randn(2, 5, 3, kv_heads, head_dim, dtype=dtype)
    q, k, v = norm_and_rotate(qkv, kv_heads, weights, 0.01, rotation)
    expected = pool.double()
    expected.flatten(1, 2)[:, slots] = torch.stack([k, v]).double()
    assert_near(rotate_and_write(qkv, weights, 0.01, rotation, tuple(pool), slots), q.double())
    assert_near(pool, expected)


def test_an_overflowing_value_is_written_as_0_and_its_key_as_nan():
    qkv, pool = randn(1, 3, 16, dtype=HALF), randn(2, 1, 1, 1, 16, dtype=HALF)
    qkv[0, 2, [3, 12]] = torch.inf
    zero = indices([0]).to(DEVICE)
    rotate_and_write(qkv, None, 0.01, rotation_at(zero, randn(8)), tuple(pool), zero)
    key, value = pool.view(2, 16)
    assert torch.equal(key.isnan(), qkv[0, 2].isinf())
    assert torch.equal(value, qkv[0, 2].nan_to_num(posinf=0))


@pytest.mark.parametrize(
    "spans, heads, kv_heads, head_dim, block_size, splits, card",
    [
        (MIXED, 6, 2, 64, 16, 1, (8, 0)),
        ([(0, 200), (299, 300)], 2, 1, 128, 16, 1, (9, 0)),
        ([(50, 140), (3, 4)], 3, 1, 16, 3, 3, (8, 0)),
        ([(62, 80), (63, 81), (64, 128)], 1, 1, 32, 256, 1, (8, 0)),  # around a tile's edge
        ([(10, 40)], 1, 1, 24, 16, None, (8, 0)),  # a head that tall tiles cannot take
    ],
)
def test_attention_equals_float64(
    monkeypatch, spans, heads, kv_heads, head_dim, block_size, splits, card
):
    if not ON_GPU:
        monkeypatch.setattr(prefill, "capability", lambda device: card)
    q, pool, batch, exact = paged_case(spans, heads, kv_heads, head_dim, block_size, HALF)
    assert_near(prefill_attention(q, *pool, batch, splits), exact)


def test_scores_too_large_for_exp_do_no_harm():
    q, pool, batch, _ = paged_case([(80, 100)], 1, 1, 64, 16, HALF)
    k, v = pool[:, batch.block_tables[0]].flatten(1, 2)[:, :100]
    assert_near(prefill_attention(q * 1000, *pool, batch, 2), exact_attention(q * 1000, k, v))


@pytest.mark.parametrize("padding, empty", [(87, 2), (23, 2), (0, 4)])
def test_attention_allows_padding_and_requests_without_tokens(padding, empty):
    q, pool, batch, exact = padded_case(padding, empty)
    assert_near(prefill_attention(q, *pool, batch), exact)


@pytest.mark.parametrize(
    "model_type, dtype, tolerance",
    [("qwen3", "float32", 1e-4), ("qwen2", "float16", 0.02), ("gpt2", "float16", 0.02)],
)
def test_the_engine_gives_the_reference_tokens(model_type, dtype, tolerance, tmp_path):
    config = {"model_type": model_type, "vocab_size": 100, "head_dim": 16}
    if model_type == "gpt2":
        config |= {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
    else:
        config |= {"hidden_size": 40, "intermediate_size": 50, "num_hidden_layers": 2}
        config |= {"num_attention_heads": 3, "num_key_value_heads": 1}
        config |= {"max_position_embeddings": 32}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8")
    options = {"load_format": "dummy", "dtype": dtype, "max_num_batched_tokens": 17}
    assert_like_reference("triton_fused", tolerance, model=tmp_path, **options)
