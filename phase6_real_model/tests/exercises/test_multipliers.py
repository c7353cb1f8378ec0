"""Each of Granite's multipliers moves to numbers that a plain Llama already has."""

import pytest

from ...stepllm.model.families import granite_fields

LLAMA = {"head_dim": 81, "norm_eps": 1e-6, "rope_length": 2.0}
# Granite's default for the scores is 1, so even with no multiplier it is not quite a Llama.
PLAIN = {"input_scale": 1, "norm_eps": 1e-6, "rope_length": 6, "output_scale": 1}
KEYS = ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"]


def assert_fields(raw, llama, expected):
    assert granite_fields(raw, dict(llama)) == pytest.approx(expected, rel=1e-6, abs=0)


def test_multiplier_that_is_left_out_is_one():
    assert_fields({}, LLAMA, PLAIN)
    assert_fields(dict.fromkeys(KEYS, 1), LLAMA, PLAIN)


@pytest.mark.parametrize(
    ("raw", "changes"),
    [
        ({"embedding_multiplier": 7}, {"input_scale": 7}),
        ({"residual_multiplier": 0.001}, {"input_scale": 1000, "norm_eps": 1}),
        ({"residual_multiplier": 10}, {"input_scale": 0.1, "norm_eps": 1e-8}),
        ({"attention_multiplier": 25}, {"rope_length": 30}),
        ({"attention_multiplier": 1 / 9}, {"rope_length": 2}),  # as in a Llama
        ({"logits_scaling": 0.2}, {"output_scale": 5}),
    ],
)
def test_each_multiplier_changes_only_its_own_fields(raw, changes):
    assert_fields(raw, LLAMA, PLAIN | changes)


def test_sizes_come_from_llama_and_its_eps_may_be_zero():
    raw = {"residual_multiplier": 0.5, "hidden_size": 64, "num_attention_heads": 4}
    llama = {"head_dim": 256, "norm_eps": 0.0, "rope_length": 1.25}
    assert_fields(raw, llama, PLAIN | {"input_scale": 2, "norm_eps": 0, "rope_length": 5})


@pytest.mark.parametrize("key", KEYS)
def test_multiplier_that_settings_refuses_is_refused_by_name(key):
    for value in 0, -1, "2":
        with pytest.raises(ValueError, match=key):
            granite_fields({key: value}, dict(LLAMA))
