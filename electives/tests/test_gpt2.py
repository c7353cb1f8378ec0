"""A second architecture, on the same attention and the same cache."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoTokenizer

from ..stepllm import load_model
from ..stepllm.model.gpt2 import GPT2
from .helpers import assert_greedy, assert_logprobs, exactly, make_llm, random_ids, random_tensor
from .models import assert_same_model, edit_json, from_hub, load_reference, save_random


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_tensors_get_our_names_and_a_layers_matrices_are_transposed(prefix):
    names = {
        "wte.weight": "embed_tokens.weight",
        "wpe.weight": "embed_positions.weight",
        "ln_f.bias": "norm.bias",
        "h.11.ln_1.weight": "layers.11.input_layernorm.weight",
        "h.11.ln_2.bias": "layers.11.post_attention_layernorm.bias",
        "h.0.attn.c_proj.weight": "layers.0.self_attn.o_proj.weight",
        "h.0.mlp.c_fc.weight": "layers.0.mlp.up_proj.weight",
        "h.0.mlp.c_proj.weight": "layers.0.mlp.down_proj.weight",
        "h.0.mlp.c_proj.bias": "layers.0.mlp.down_proj.bias",
    }
    stored, expected = {}, {}
    for seed, (theirs, ours) in enumerate(names.items()):
        is_vector = "ln_" in theirs or "bias" in theirs
        stored[prefix + theirs] = weight = random_tensor(*[4] if is_vector else [4, 4], seed=seed)
        expected[ours] = weight.t() if theirs.startswith("h.") else weight
    assert_close(GPT2.rename(stored), expected)


def test_c_attn_is_split_into_queries_keys_and_values():
    weight, bias, x = random_tensor(4, 12), random_tensor(12, seed=1), random_tensor(4, seed=2)
    ours = GPT2.rename({"h.0.attn.c_attn.weight": weight, "h.0.attn.c_attn.bias": bias})
    names = [f"layers.0.self_attn.{letter}_proj" for letter in "qkv"]
    qkv = [ours[f"{name}.weight"] @ x + ours[f"{name}.bias"] for name in names]
    assert_close(torch.cat(qkv), x @ weight + bias)


@pytest.mark.parametrize(
    "settings", [{}, {"n_inner": 96, "layer_norm_epsilon": 0.1, "tie_word_embeddings": False}]
)
def test_random_checkpoint_equals_transformers(tmp_path, settings):
    assert_same_model(tmp_path, save_random(tmp_path, "gpt2", **settings))


def test_mlp_has_the_approximate_gelu_that_gpt2_was_trained_with(tmp_path):
    reference, x = save_random(tmp_path, "gpt2"), random_tensor(5, 64)
    expected = reference.transformer.h[0].mlp(x)
    assert_close(load_model(tmp_path).layers[0].mlp(x), expected, atol=5e-5, rtol=0)


def test_answer_ends_at_the_last_learned_position(tmp_path):
    reference = save_random(tmp_path, "gpt2")
    (result,) = make_llm(tmp_path).generate([random_ids(125)], exactly(10), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 3
    assert_greedy(result, reference)


def test_other_attention_scaling_is_refused_by_name(tmp_path):
    save_random(tmp_path, "gpt2")
    edit_json(tmp_path / "config.json", scale_attn_by_inverse_layer_idx=True)
    with pytest.raises(ValueError, match="scale_attn_by_inverse_layer_idx"):
        load_model(tmp_path)


def test_real_distilgpt2_continues_text_as_in_transformers():
    folder, prompts = from_hub("distilbert/distilgpt2"), ["The sky is blue because", " naïve 🐼"]
    llm = make_llm("distilbert/distilgpt2", max_kv_tokens=128)
    results = llm.generate(prompts, exactly(12, logprobs=5), use_tqdm=False)
    reference, theirs = load_reference(folder), AutoTokenizer.from_pretrained(folder)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.prompt_token_ids == theirs.encode(prompt)
        (output,) = result.outputs
        assert output.text == theirs.decode(output.token_ids, skip_special_tokens=True)
        assert_greedy(result, reference)
        assert_logprobs(result, reference)
