"""The decoder's parts, and then the whole, equal those of `transformers`."""

import pytest
import torch
from torch.testing import assert_close

from ..stepllm import load_model
from ..stepllm.model.llama import RMSNorm
from .helpers import PROMPTS, logits_of, model, oracle, oracle_greedy, random_tensor, tokenizer


def test_rms_norm_rescales_each_vector_and_applies_its_weight():
    norm = RMSNorm(2, eps=0.0).requires_grad_(False)
    norm.weight.copy_(torch.tensor([1.0, 10.0]))
    x = torch.tensor([[1.0, 7.0], [-3.0, 3.0]])  # The root mean squares are 5 and 3.
    assert_close(norm(x), torch.tensor([[0.2, 14.0], [-1.0, 10.0]]))


def test_rms_norm_adds_epsilon_under_the_root():
    norm = RMSNorm(2, eps=3.0).requires_grad_(False)
    assert_close(norm(torch.tensor([[1.0, 1.0], [0, 0]])), torch.tensor([[0.5, 0.5], [0, 0]]))


def test_mlp_equals_transformers():
    x = random_tensor(5, model().config.hidden_size)
    assert_close(model().layers[0].mlp(x), oracle().model.layers[0].mlp(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("length", [1, 30, 1024])
def test_logits_equal_transformers(length):
    token_ids = (tokenizer().encode(". ".join(PROMPTS)) * length)[:length]
    expected = oracle()(torch.tensor([token_ids])).logits[0]
    assert_close(logits_of(token_ids), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_greedy_tokens_equal_transformers(prompt):
    prompt_ids = tokenizer().encode(prompt)
    expected = oracle_greedy(prompt_ids, 32)
    # The model is causal, so one call shows what it would have chosen at every step.
    choices = logits_of(prompt_ids + expected[:-1]).argmax(dim=-1)
    assert choices[len(prompt_ids) - 1 :].tolist() == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_programs_default_dtype_does_not_reach_the_model(dtype):
    expected = [*model().parameters(), *model().buffers()]
    torch.set_default_dtype(dtype)
    try:
        loaded = load_model()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close([*loaded.parameters(), *loaded.buffers()], expected, atol=0, rtol=0)
