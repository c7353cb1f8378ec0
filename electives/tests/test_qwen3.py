"""One decoder with a few switches runs Qwen3, Qwen2 and Llama, as `transformers` does."""

import os

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from ..stepllm.model.attention import grouped_matmul
from .helpers import assert_greedy, assert_logprobs, exactly, make_llm, random_tensor
from .models import (
    SMOLLM2,
    assert_refused,
    assert_same_model,
    copy_of_tiny,
    edit_json,
    from_hub,
    load_reference,
    save_random,
)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
QWEN3_0_6B = {
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("kv_heads", [1, 2, 6])
def test_consecutive_heads_share_one_kv_head(batch, kv_heads):
    a = random_tensor(*batch, 3, 6, 4).transpose(-3, -2)  # Not contiguous, as in attention.
    b = random_tensor(*batch, kv_heads, 4, 5, seed=1)
    assert_close(grouped_matmul(a, b), a @ b.repeat_interleave(6 // kv_heads, dim=-3))


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),  # not hidden size over heads
        ("qwen3", {"head_dim": 16, "attention_bias": True, "rms_norm_eps": 0.1}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 1}),
        ("llama", {"head_dim": 32, "attention_bias": True, "mlp_bias": True}),
    ],
)
def test_random_checkpoint_equals_transformers(tmp_path, model_type, settings):
    assert_same_model(tmp_path, save_random(tmp_path, model_type, **settings))


@pytest.mark.parametrize("scaling", [None, {"rope_type": "linear", "factor": 4.0}, LLAMA3])
def test_rope_settings_load_as_transformers_5_and_4_write_them(tmp_path, scaling):
    rope = {"rope_type": "default", "rope_theta": 500.0} | (scaling or {})
    reference = save_random(tmp_path, "llama", rope_parameters=rope)
    assert_same_model(tmp_path, reference)
    old_style = {"rope_theta": 500.0, "rope_scaling": scaling, "torch_dtype": "float32"}
    edit_json(tmp_path / "config.json", drop=["rope_parameters", "dtype"], **old_style)
    assert_same_model(tmp_path, reference)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"num_key_value_heads": 3}, ": num_key_value_heads"),
        ({"rope_scaling": {"type": "linear"}}, ": factor"),
        ({"rope_scaling": LLAMA3 | {"high_freq_factor": 1}}, ": high_freq_factor"),
        ({"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}, "sliding"),
        ({"sliding_window": 8, "layer_types": ["sliding_attention"] * 4}, "sliding"),
    ],
)
def test_switch_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings, cause):
    folder = copy_of_tiny(tmp_path)
    edit_json(folder / "config.json", **settings)
    assert_refused(folder, cause)


def test_window_that_no_layer_uses_does_no_harm(tmp_path):
    reference = save_random(tmp_path, "qwen2")
    edit_json(tmp_path / "config.json", sliding_window=8, use_sliding_window=False)
    assert_same_model(tmp_path, reference)


@pytest.mark.skipif(os.environ.get("STEPLLM_SLOW") != "1", reason="slow: set STEPLLM_SLOW=1")
def test_random_checkpoint_of_the_true_shape_of_qwen3_0_6b_equals_transformers(tmp_path):
    reference = save_random(tmp_path, "qwen3", dtype=torch.bfloat16, **QWEN3_0_6B)
    assert_same_model(tmp_path, reference)


def test_linear_scaling_lengthens_the_context(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    reference = save_random(tmp_path, "llama", max_position_embeddings=16, rope_parameters=rope)
    assert make_llm(tmp_path).engine.max_model_len == 64
    assert_same_model(tmp_path, reference)


def test_real_smollm2_continues_text_as_in_transformers():
    folder, prompts = from_hub(SMOLLM2), ["The capital of France is", " naïve 🐼"]
    llm = make_llm(SMOLLM2, max_kv_tokens=128)
    results = llm.generate(prompts, exactly(6, logprobs=5), use_tqdm=False)
    reference, theirs = load_reference(folder), AutoTokenizer.from_pretrained(folder)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.prompt_token_ids == theirs.encode(prompt)
        assert_greedy(result, reference)
        assert_logprobs(result, reference)
